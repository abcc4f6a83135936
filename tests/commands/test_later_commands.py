"""Commands on an existing run: inherited settings, step counts, and the state after a failure."""

import json
import shutil
import signal
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch
from builders import read_collected
from paths import TESTS
from rigs import FAST_SETTINGS, Rig, compute_zero_action, make_dataset
from toys import collect_rollout

from torchrl_suf import collect, decorate, evaluate, finetune, inspect, load_dataset, resume, sweep
from torchrl_suf.errors import InputError, TrainingError
from torchrl_suf.runs.directory import Run
from torchrl_suf.trainers.update import Update

FINETUNE_SETTINGS = FAST_SETTINGS | {"pretrain_steps": 2, "steps": 10}


class CountedRig(Rig):
    tokens: ClassVar = []

    def __init__(self, token=None):
        super().__init__(token=token)
        self.tokens.append(token)


ENV_REFERENCE = f"{__name__}:CountedRig"


@pytest.mark.parametrize("first", [ENV_REFERENCE, CountedRig, None])
@pytest.mark.parametrize("later", [ENV_REFERENCE, "alias:CountedRig", "alias:make_rig", CountedRig])
def test_physical_and_env_kwargs_are_inherited_for_any_env_reference(first, later, tmp_path, monkeypatch):
    alias = type(sys)("alias")
    alias.CountedRig, alias.make_rig = CountedRig, partial(CountedRig)
    monkeypatch.setitem(sys.modules, "alias", alias)
    settings = FINETUNE_SETTINGS | {"env": first, "env_kwargs": {"token": 7}, "physical": True, "steps": 0}
    run = finetune(make_dataset(), out=tmp_path / "run", **settings)
    CountedRig.tokens.clear()
    evaluate(run, env=later, episodes=3)
    collect(run, env=later, episodes=3, out=tmp_path / "data")
    finetune(pretrained=run, env=later, out=tmp_path / "finetuned", **FINETUNE_SETTINGS)
    decorate(run, env=later, reward="env", steps=10, out=tmp_path / "decorated", **FAST_SETTINGS)
    assert CountedRig.tokens == [7] * 4


def test_incompatible_inherited_keyword_is_reported_and_removable(tmp_path):
    run = finetune(make_dataset(), env=Rig, env_kwargs={"length": 3}, out=tmp_path, **FINETUNE_SETTINGS)
    with pytest.raises(InputError, match="inherits length from the run"):
        evaluate(run, env="Constant-v0")
    assert evaluate(run, env="Constant-v0", env_kwargs={"length": None})["return"] == 2
    assert evaluate(run, env=lambda: Rig(5), episodes=1)["episode_length"] == 5
    with pytest.raises(InputError, match="unexpected keyword"):
        evaluate(run, env=lambda: Rig(5), env_kwargs={"length": 4})


class IgnoresSeed(Rig):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class NoisyDynamics(Rig):
    noise = np.random.default_rng(0)

    def step(self, action):
        self.position += self.noise.normal()
        return super().step(action)


@pytest.mark.parametrize("command", ["finetune", "decorate"])
@pytest.mark.parametrize("env_class", [Rig, IgnoresSeed, NoisyDynamics])
def test_episode_replay_preserves_boundaries_and_counts_every_step(env_class, command, tmp_path):
    env = env_class(length=50)
    settings = FAST_SETTINGS | {"env": env, "steps": 70, "eval_every": 20, "eval_episodes": 1, "out": tmp_path}
    if command == "finetune":
        finetune(make_dataset(), pretrain_steps=2, critic_utd=0.1, actor_utd=0.1, **settings)
        run = resume(tmp_path, env=env, steps=140)
        assert load_dataset(run)["next", "terminated"].sum() == 0
    else:
        decorate(compute_zero_action, reward="env", **settings)
        run = resume(tmp_path, env=env, base=compute_zero_action, steps=140)
    transitions = read_collected(run)
    episodes = transitions["collector", "traj_ids"]
    has_jump = (transitions["next", "observation"][:-1] != transitions["observation"][1:]).any(1)
    assert torch.equal(has_jump, episodes[:-1] != episodes[1:])
    assert (len(episodes.unique()) == 3) == (env_class is Rig)
    assert env.events.count("s") == run.summary["env_steps"] + run.summary["evaluation_steps"]


def test_wrong_observation_shape_fails_and_saves_earlier_transitions(tmp_path):
    class WrongShape(Rig):
        def step(self, action):
            observation, *rest = super().step(action)
            return np.zeros(3) if self.step_index == 5 else observation, *rest

    with pytest.raises(TrainingError, match=r"shape \(3,\), but its observation_space has \(1,\)"):
        finetune(make_dataset(), env=WrongShape, eval_episodes=0, out=tmp_path, **FINETUNE_SETTINGS)
    assert len(load_dataset(tmp_path)) == 4


def test_failed_extension_leaves_the_run_unchanged(tmp_path):
    class Disconnected(Rig):
        def step(self, action):
            raise ConnectionError

    run = finetune(make_dataset(), env=Rig, eval_episodes=1, out=tmp_path, **FINETUNE_SETTINGS)
    original_files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(TrainingError, match="ConnectionError"):
        resume(run, env=Disconnected, steps=10_000)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == original_files
    assert resume(run, env=Rig, steps=20).summary["env_steps"] == 20


def test_out_of_memory_names_the_settings_and_frees_the_output_directory(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TrainingError, match=r"out of memory.*--batch-size \(8\)"):
        patch.setattr(Update, "apply_gradient_step", lambda *args: torch.empty(2**60, dtype=torch.uint8))
        finetune(make_dataset(), env=Rig, out=tmp_path, **FINETUNE_SETTINGS)
    assert finetune(make_dataset(), env=Rig, out=tmp_path, **FINETUNE_SETTINGS).summary["env_steps"] == 10


def test_physical_dataset_prevents_probing_and_copying_the_env(tmp_path):
    gym.register("RecordedRig-v0", CountedRig)
    data = collect("random", env="RecordedRig-v0", physical=True, episodes=2, out=tmp_path / "data")
    CountedRig.tokens.clear()
    run = finetune(data, out=tmp_path / "run", **FINETUNE_SETTINGS)
    assert len(CountedRig.tokens) == 1
    for dataset in (data, run):
        inspect(dataset, env=(env := Rig()))
        assert env.events == ["M"]


@pytest.mark.parametrize("command", ["finetune", "decorate"])
def test_a_later_dataset_is_read_in_the_column_order_of_the_run(command, tmp_path):
    log = collect_rollout(steps=40)
    columns = dict(zip(("obs_x", "obs_y", "act_u", "act_v"), [*log["observations"].T, *log["actions"].T], strict=True))
    other_columns = {"reward": log["rewards"], "episode": np.arange(40) // 10}
    offline_settings = FINETUNE_SETTINGS | {"steps": 0, "eval_episodes": 0}
    first = finetune(columns | other_columns, env="Target-v0", out=tmp_path / "first", **offline_settings)
    np.savez(tmp_path / "reversed.npz", **dict(reversed(columns.items())), **other_columns)
    checksums = []
    for index, dataset in enumerate([columns | other_columns, tmp_path / "reversed.npz"]):
        settings = FAST_SETTINGS | {"steps": 2, "envs": 1, "eval_episodes": 0, "out": tmp_path / str(index)}
        if command == "finetune":
            run = finetune(dataset, pretrained=first, **settings)
        else:
            run = decorate(first, dataset, reward="env", **settings)
        checksums.append(resume(run, steps=4).read_config().dataset_checksum)
    assert checksums[0] == checksums[1]


def test_a_format_1_run_whose_dataset_now_reads_differently_resumes(tmp_path, caplog):
    run = Run(shutil.copytree(TESTS / "format_1/finetune", tmp_path / "run"))
    run.config.write_text(json.dumps(json.loads(run.config.read_text()) | {"dataset_checksum": 1}))
    assert resume(run, steps=20).summary["env_steps"] == 20
    assert "was misread" in caplog.text


@pytest.mark.parametrize("command", [finetune, partial(decorate, compute_zero_action, reward="env")])
def test_source_env_of_a_physical_dataset_is_physical(command, tmp_path):
    data = collect("random", env=ENV_REFERENCE, physical=True, episodes=2, out=tmp_path / "data")
    CountedRig.tokens.clear()
    assert command(data, env=ENV_REFERENCE, out=tmp_path / "run", **FINETUNE_SETTINGS).summary["evaluation_steps"] == 0
    assert len(CountedRig.tokens) == 1
    simulated_run = command(data, env="rigs:Rig", out=tmp_path / "simulated", **FINETUNE_SETTINGS)
    assert not simulated_run.read_config().settings.physical


@pytest.mark.parametrize("settings", ["physical = true", 'pretrained = "run"'])
def test_sweep_runs_physical_jobs_sequentially(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finetune(make_dataset(), env=ENV_REFERENCE, physical=True, out="run", **FINETUNE_SETTINGS)
    Path("study.toml").write_text(f"[settings]\n{settings}\n[grid]\nseed = [1, 2]")
    worker_counts = []
    monkeypatch.setattr(
        "torchrl_suf.sweeps.sweep.open_local_pool", lambda count: nullcontext(worker_counts.append(count))
    )
    monkeypatch.setattr("torchrl_suf.sweeps.sweep._run_jobs", lambda jobs, submit: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt, match="SIGTERM"):
        sweep("study.toml")
    assert worker_counts == [1]
    with pytest.raises(InputError, match="one at a time"):
        sweep("study.toml", workers=2)


def test_an_error_does_not_quote_env_kwargs(tmp_path):
    with pytest.raises(InputError, match="token") as raised:
        collect("random", env="Pendulum-v1", env_kwargs={"token": "SECRET"}, out=tmp_path)
    assert "SECRET" not in str(raised.value)
