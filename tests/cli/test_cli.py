import json
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from paths import ROOT

from torchrl_suf import load_dataset
from torchrl_suf.cli import main
from torchrl_suf.cli.main import COMMANDS, parse_arguments

FAST_FLAGS = "--hidden 8 8 --batch-size 8 --pretrain-steps 4 --steps 4 --eval-episodes 1 --no-compile --no-progress"
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def test_commands_chain_from_collect_to_evaluate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["collect", "random", "--env", "Target-v0", "--episodes", "3", "--out", "data"]) == 0
    kwargs = '{"max_episode_steps": 5}'
    assert main(["finetune", "--dataset", "data", "--env-kwargs", kwargs, "--out", "run", *FAST_FLAGS.split()]) == 0
    assert main(["resume", "run", "--steps", "8"]) == 0
    assert json.loads(Path("run/summary.json").read_text())["critic_updates"] == 16
    assert main(["collect", "run", "--episodes", "4", "--out", "again"]) == 0
    capsys.readouterr()
    assert main(["evaluate", "run", "--episodes", "4", "--json"]) == 0
    returns = load_dataset("again")["next", "reward"].view(4, 5).sum(1).numpy()
    expected = {
        "episodes": 4,
        "return": np.mean(returns),
        "return_std": np.std(returns),
        "episode_length": 5,
        "success": 0,
    }
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("finetune --dataset absent.h5 --out run", "absent.h5 does not exist"),
        ("finetune --dataset absent.h5 --out run --critic-utd 0", "critic_utd must be"),
        ("evaluate nowhere", "not a run directory"),
        ("resume nowhere", "not a run directory"),
        ("collect random --out data", "needs --env"),
        ("collect random --env CartPole-v1 --out data", "Discrete"),
    ],
)
def test_invalid_input_prints_one_error_line(command, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and cause in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("finetune --help", "--critic-utd"), ("--help", "--version"), ("--version", f"torchrl-suf {VERSION}\n")],
)
def test_help_and_version_do_not_import_torch(flags, expected):
    command = [sys.executable, "-X", "importtime", "-m", "torchrl_suf", *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert expected in result.stdout
    assert "torch" not in {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_no_none_or_empty_default(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    text = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert " ".join(COMMANDS[command][-1].__doc__.split()[:3]) in text
    assert not re.search(r"default: (None)?\)|[{,]None[},]", text)


def test_optional_flags_parse_their_values_and_default_to_none():
    settings = parse_arguments(
        ["decorate", "--out", "run", "--layer-norm", "False", "--bound", "0.1", "0.2", "--logger", "wandb"]
    )
    assert (settings.layer_norm, settings.bound, settings.logger) == (False, (0.1, 0.2), "wandb")
    assert (settings.base_batched, settings.steps, settings.dataset) == (None, None, ())


def test_trainer_script_compiles_both_updates(target_data, capsys, either_backend):
    script = runpy.run_path(str(ROOT / "trainers" / "iql_then_suf.py"))
    script["main"](str(target_data), "Target-v0", pretrain_steps=3, steps=8)
    assert "{'critic': 160, 'actor': 2} {'critic': 'compiled', 'actor': 'compiled'}" in capsys.readouterr().out


@pytest.mark.slow
def test_demo_improves_return(tmp_path):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["final_return"] > summary["initial_return"] + 200
    assert set(summary["update_modes"].values()) == {"compiled"}
    assert (tmp_path / "curve.png").exists()
