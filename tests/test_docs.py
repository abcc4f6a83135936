"""The manual: its Python examples run, its commands parse, and its links resolve."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
from paths import ROOT

from torchrl_suf.cli.main import COMMANDS, parse_arguments
from torchrl_suf.methods import registry

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
MAIN_GUARD = 'if __name__ == "__main__":'

# The pages whose examples end by stepping an environment once, and those that have a test of their own.
SINGLE_STEP_PAGES = ["guides/fine-tuning.md", "guides/residual-rl.md", "guides/wrappers.md", "guides/deployment.md"]
OTHER_EXAMPLE_PAGES = ["quickstart.md", "guides/custom-methods.md", "guides/sweeps.md", "guides/torchrl.md"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_code_blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def run_examples(page):
    """Execute the page's Python blocks in one namespace, and return it."""
    namespace = {}
    for block in read_code_blocks(page):
        assert MAIN_GUARD not in block, "exec would skip this block's main function"
        exec(block, namespace)
    return namespace


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def test_every_page_with_python_examples_is_tested():
    expected_pages = {DOCS / page for page in SINGLE_STEP_PAGES + OTHER_EXAMPLE_PAGES}
    assert {page for page in PAGES if read_code_blocks(page)} == expected_pages
    assert len(read_code_blocks("guides/torchrl.md")) == 2  # each has its own test


@pytest.mark.parametrize("page", SINGLE_STEP_PAGES)
def test_guide_examples_run(page):
    assert run_examples(page)["env"].get_wrapper_attr("_elapsed_steps") == 1


@pytest.mark.slow
def test_quickstart_policy_outperforms_its_dataset(either_backend):
    namespace = run_examples("quickstart.md")
    report, summary = namespace["report"], namespace["run"].summary
    assert report["agrees"]
    assert namespace["policy_return"] > max(report["mean_return"], summary["initial_return"]) / 2


def test_custom_method_example_trains_under_both_commands(monkeypatch):
    monkeypatch.setattr(registry, "_finetune_methods", dict(registry.FINETUNE))
    monkeypatch.setattr(registry, "_decorate_methods", dict(registry.DECORATE))
    namespace = run_examples("guides/custom-methods.md")
    for name, advantage_scale in [("run", 3), ("residual_run", 1)]:
        assert namespace[name].summary["critic_updates"] == 8
        assert namespace[name].read_config().resolved_hyperparameters["online"]["advantage_scale"] == advantage_scale


@pytest.mark.slow
def test_sweep_example_writes_a_report():
    Path("pendulum.toml").write_text(read_code_blocks("guides/sweeps.md", "toml")[0])
    assert "Report on 4 runs" in run_examples("guides/sweeps.md")["page"].read_text()


def test_trainer_example_runs_the_documented_update_counts():
    example, namespace = read_code_blocks("guides/torchrl.md")[0], {}
    exec(example, namespace)
    assert f"print(hook.counts)  # {namespace['hook'].counts}" in example


@pytest.mark.slow
def test_multiprocess_example_runs_the_documented_update_counts():
    example = read_code_blocks("guides/torchrl.md")[1]
    Path("example.py").write_text(example)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output([sys.executable, "example.py"], env=environment, text=True, timeout=600)
    (counts,) = re.findall(r"^\{'critic'.*", output, re.MULTILINE)
    assert f"print(hook.counts)  # {counts}" in example


def test_commands_parse():
    pattern = re.compile(r"^(?:\S*/)?torchrl-suf ([^#\n]*)", re.MULTILINE)
    commands = [command for page in PAGES for command in pattern.findall(page.read_text())]
    assert len([parse_arguments(shlex.split(command)) for command in commands]) > 5


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_cli_reference_has_every_command():
    hooks = runpy.run_path(str(DOCS / "hooks.py"))
    assert sorted(hooks["FLAGS_COMMENT"].findall((DOCS / "reference/cli.md").read_text())) == sorted(COMMANDS)


def test_cli_hook_renders_flags_from_help():
    table = runpy.run_path(str(DOCS / "hooks.py"))["on_page_markdown"]("<!-- flags: evaluate -->")
    assert re.search(r"^\| `--episodes INT` \| .+ \(default: 100\) \|$", table, re.MULTILINE)
    assert re.search(r"^\| `--which \{best,last\}` \| .+ \(default: best\) \|$", table, re.MULTILINE)


def test_api_overview_names_are_importable():
    rows = re.findall(r"^\| `(torchrl_suf\S*)` \|(.*?)\|", (DOCS / "reference/api.md").read_text(), re.MULTILINE)
    assert rows
    for module_name, contents in rows:
        for name in re.findall(r"`(\w+)`", contents):
            assert hasattr(import_module(module_name), name), f"{module_name}.{name}"
