"""Installs the package outside the checkout, reusing the installed dependencies, and runs it."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from paths import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet"]
DEMO_AND_REPORT_SCRIPT = """
import dataclasses, sys, torchrl_suf
from torchrl_suf.commands import demo
from torchrl_suf.cli import main
assert torchrl_suf.__file__.startswith(sys.argv[1])
overrides = dict(pretrain_steps=4, steps=20, compile=False, eval_episodes=1)
start = demo.start_finetuning
demo.start_finetuning = lambda run, settings, objects: start(run, dataclasses.replace(settings, **overrides), objects)
sys.exit(main(["demo"]) or main(["report", "runs"]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("install_source", ["wheel", "git"])
def test_installed_package_runs_demo(install_source, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    if install_source == "git":
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
            subprocess.run(["git", *command.split()], cwd=source, check=True)
        requirement = f"git+{source.as_uri()}"
    else:
        subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
        (requirement,) = tmp_path.glob("*.whl")
        top_level_names = {name.split("/")[0] for name in zipfile.ZipFile(requirement).namelist()}
        assert {name for name in top_level_names if not name.endswith(".dist-info")} == {"torchrl_suf"}
    subprocess.run([*PIP, "install", "--no-deps", "--target", site, requirement], check=True)
    env = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", DEMO_AND_REPORT_SCRIPT, site], cwd=tmp_path, env=env, check=True)
    assert (tmp_path / "report/curves.png").exists()
