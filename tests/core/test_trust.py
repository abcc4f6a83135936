"""A `module:name` in a run or a study is imported only if this user has given it for that run or study."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from rigs import FAST_SETTINGS, make_dataset

from torchrl_suf import collect, decorate, evaluate, export, finetune, resume, sweep
from torchrl_suf.errors import InputError

SOURCE = """
import gymnasium
from rigs import Rig, compute_zero_action

if "ForeignRig-v0" not in gymnasium.registry:
    gymnasium.register("ForeignRig-v0", Rig)
"""
SMALL = FAST_SETTINGS | {"steps": 10, "eval_episodes": 1}


@pytest.fixture(autouse=True)
def module_directory(tmp_path, monkeypatch):
    (tmp_path / "foreign.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("foreign", None)


@pytest.fixture
def switch_user(tmp_path, monkeypatch):
    def switch():
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "other_user"))
        sys.modules.pop("foreign", None)

    return switch


def edit_config(run, **changes):
    run.config.write_text(json.dumps(json.loads(run.config.read_text()) | changes))


@pytest.mark.parametrize("name", ["foreign:Rig", "foreign:ForeignRig-v0"])
def test_untrusted_env_is_imported_only_after_explicit_argument(name, switch_user):
    run = finetune(make_dataset(), env=name, out="run", pretrain_steps=2, **SMALL)
    other_run = finetune(make_dataset(), env=name, out="other", pretrain_steps=2, **SMALL)
    moved = shutil.move(run, "moved")
    expected = evaluate(moved, episodes=1)
    switch_user()
    for command in (
        resume,
        evaluate,
        lambda run: collect(run, out="data"),
        lambda run: finetune(pretrained=run, out="finetuned", **SMALL),
        lambda run: decorate(run, out="decorated", **SMALL),
    ):
        with pytest.raises(InputError, match=f"give --env {name}"):
            command(moved)
    assert "foreign" not in sys.modules
    assert evaluate(moved, env=name, episodes=1) == evaluate(moved, episodes=1) == expected
    with pytest.raises(InputError, match="give --env"):
        evaluate(other_run)


def test_id_without_module_does_not_import_recorded_module(switch_user):
    run = finetune(make_dataset(), env="rigs:Rig", out="run", pretrain_steps=2, **SMALL)
    edit_config(run, env="foreign:Constant-v0")
    assert evaluate(run, env="Constant-v0", episodes=1)["return"] == 2
    assert "foreign" not in sys.modules


@pytest.mark.parametrize("changes", [{"env": "foreign:Rig"}, {"env_kwargs": {"length": 3}}])
def test_modified_run_config_is_untrusted(changes):
    run = finetune(make_dataset(), env="rigs:Rig", out="run", pretrain_steps=2, **SMALL)
    edit_config(run, **changes)
    with pytest.raises(InputError, match="give --env"):
        evaluate(run)
    assert "foreign" not in sys.modules


def test_untrusted_base_is_imported_only_after_explicit_argument(switch_user):
    name = "foreign:compute_zero_action"
    run = decorate(name, env="Constant-v0", reward="env", envs=1, out="run", **SMALL)
    expected = evaluate(run, episodes=1)
    switch_user()
    for command in (resume, evaluate, export, lambda run: collect(run, out="data")):
        with pytest.raises(InputError, match=f"give --base {name}"):
            command(run)
    assert "foreign" not in sys.modules
    assert evaluate(run, base=name, episodes=1) == evaluate(run, episodes=1) == expected


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ('env = "foreign:Rig"', "foreign:Rig"),
        ('env = "Constant-v0"\nbase = "foreign:compute_zero_action"', "foreign:compute_zero_action"),
    ],
)
def test_study_reference_requires_trust_once(settings, name, monkeypatch):
    job_counts = []
    monkeypatch.setattr("torchrl_suf.sweeps.sweep._run_jobs", lambda jobs, submit: job_counts.append(len(jobs)) or [])
    Path("study.toml").write_text(f'command = "decorate"\n[grid.task.only]\n{settings}\n')
    with pytest.raises(InputError, match=f"give --trust {name}"):
        sweep("study.toml", trust=["rigs:Rig"])
    assert not job_counts and not Path("runs").exists()
    sweep("study.toml", trust=[name])
    sweep("study.toml")
    sweep(shutil.move("study.toml", "moved.toml"))
    assert job_counts == [1, 1, 1]
    Path("other.toml").write_text(Path("moved.toml").read_text() + "seed = 3")
    with pytest.raises(InputError, match="give --trust"):
        sweep("other.toml")


def test_study_trust_covers_env_of_pretrained_run(switch_user, monkeypatch):
    run = finetune(make_dataset(), env="foreign:Rig", out="run", pretrain_steps=2, **SMALL)
    monkeypatch.setattr("torchrl_suf.sweeps.sweep._run_jobs", lambda jobs, submit: [])
    Path("study.toml").write_text('[settings]\npretrained = "run"')
    switch_user()
    with pytest.raises(InputError, match="give --trust foreign:Rig"):
        sweep("study.toml")
    sweep("study.toml", trust=["foreign:Rig"])
    assert evaluate(run, episodes=1)["episode_length"] == 10
