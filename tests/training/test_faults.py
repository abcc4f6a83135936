"""Whatever ends a run, the cause is named, and the last good checkpoint and the collected rows are intact."""

import errno
import multiprocessing
import os
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from builders import read_collected
from outcomes import SimulatedKill, serialize_run_state
from safetensors.torch import load_file
from torchrl.envs import GymWrapper, ParallelEnv
from toys import FaultInjectionWrapper, make_target

from torchrl_suf import decorate, finetune, load_dataset, load_policy, resume
from torchrl_suf.errors import InputError, TrainingError
from torchrl_suf.runs.directory import Run
from torchrl_suf.trainers.update import Update

FAULTS = {
    "raises": "step failed: ZeroDivisionError: sensor 3",
    "observation": "NaN or infinity in its observation",
    "reward": "NaN or infinity as its reward",
    "executed": "NaN or infinity as its executed_action",
}


@pytest.fixture
def online_settings(quick):
    return quick | {"steps": 40, "eval_episodes": 0, "pretrain_steps": 0, "critic_utd": 1}


@pytest.mark.parametrize(("fault", "message"), FAULTS.items())
def test_environment_failure_loses_no_transition(fault, message, online_settings):
    with pytest.raises(TrainingError, match=message):
        finetune(**online_settings | {"env": FaultInjectionWrapper(fault, 24)})
    before = load_dataset(online_settings["out"])
    assert len(before) == 23
    run = resume(online_settings["out"], env=make_target())
    assert (run.summary["env_steps"], run.summary["critic_updates"]) == (40, 40)
    assert (load_dataset(run)[:23] == before).all()


@pytest.mark.parametrize(("fault", "message"), FAULTS.items())
def test_failure_within_a_chunk_keeps_the_finished_decisions(fault, message, tmp_path):
    def base(observation):
        return np.zeros((2, 2))

    step = 36 if fault == "observation" else 35  # the first 10 steps try the base
    settings = {"decisions": 30, "warmup": 0, "reward": "env", "batch_size": 8, "eval_episodes": 0, "compile": False}
    with pytest.raises(TrainingError, match=message):
        decorate(base, method="policy-decorator", env=FaultInjectionWrapper(fault, step), out=tmp_path, **settings)
    assert len(read_collected(Run(tmp_path))) == 12
    assert resume(tmp_path, env=make_target(), base=base).summary["critic_updates"] == 7


def test_resume_repeats_a_failed_final_evaluation(quick, tmp_path):
    settings = quick | {"steps": 10, "eval_every": 99, "eval_episodes": 1, "pretrain_steps": 0}
    with pytest.raises(TrainingError, match="sensor 3"):
        finetune(**settings | {"env": FaultInjectionWrapper("raises", 35)})
    whole = finetune(**settings | {"env": make_target(), "out": tmp_path / "whole"})
    assert serialize_run_state(resume(quick["out"], env=make_target())) == serialize_run_state(whole)


@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.vector.AsyncVectorEnv([make_target, partial(FaultInjectionWrapper, "dies", 8)]),
        pytest.param(
            lambda: ParallelEnv(
                2,
                [lambda: GymWrapper(make_target()), lambda: GymWrapper(FaultInjectionWrapper("dies", 8))],
                mp_start_method="fork",
            ),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_dead_worker_is_named_and_leaves_no_process(make, online_settings):
    others = set(multiprocessing.active_children())
    with pytest.raises(TrainingError, match="worker"):
        finetune(**online_settings | {"env": make})
    assert set(multiprocessing.active_children()) <= others
    assert len(load_dataset(online_settings["out"])) == 14


def test_full_disk_leaves_a_resumable_run(online_settings, tmp_path, monkeypatch):
    whole, fsync, writes = finetune(**online_settings | {"out": tmp_path / "whole"}), os.fsync, []

    def fsync_until_full(descriptor):
        writes.append(descriptor)
        if len(writes) > 12:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space left on device.*run"):
        patch.setattr(os, "fsync", fsync_until_full)
        finetune(**online_settings | {"checkpoint_every": 5})
    assert len(load_dataset(online_settings["out"])) >= 10
    assert serialize_run_state(resume(online_settings["out"])) == serialize_run_state(whole)


@pytest.mark.parametrize("step", [24, 30])
def test_divergence_keeps_the_last_finite_checkpoint_and_later_rows(step, online_settings, tmp_path, monkeypatch):
    """The last update before a checkpoint may corrupt the weights, and yet have had a finite loss."""
    whole, apply_gradient_step, calls = (
        finetune(**online_settings | {"out": tmp_path / "whole"}),
        Update.apply_gradient_step,
        [],
    )

    def inject_nan(update, *args):
        outputs = apply_gradient_step(update, *args)
        if update.rate == 1:
            calls.append(0)
            if len(calls) == step:
                update.optimizer.param_groups[0]["params"][0].data.fill_(np.nan)
        return outputs

    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="diverged"):
        patch.setattr(Update, "apply_gradient_step", inject_nan)
        finetune(**online_settings | {"checkpoint_every": 10})
    assert np.isfinite(load_policy(online_settings["out"], "last")(np.zeros(2))).all()
    assert len(load_dataset(online_settings["out"])) == step
    assert serialize_run_state(resume(online_settings["out"])) == serialize_run_state(whole)
    assert len(list((online_settings["out"] / "collected").glob("unused-*"))) == 1


def count_tensor_bytes(path):
    return sum(tensor.nbytes for tensor in load_file(path).values())


def test_checkpoint_writes_only_new_rows(online_settings):
    run = finetune(**online_settings | {"checkpoint_every": 10})
    size, files = (
        count_tensor_bytes(run.checkpoint),
        {path: path.stat().st_mtime_ns for path in run.collected.iterdir()},
    )
    resume(run, steps=80)
    assert files.items() < {path: path.stat().st_mtime_ns for path in run.collected.iterdir()}.items()
    assert len({path.stat().st_size for path in run.collected.iterdir()}) == 1
    assert count_tensor_bytes(run.checkpoint) == size
    min(files).unlink()
    with pytest.raises(InputError, match="is missing the rows from index 0"):
        resume(run, steps=90)


def test_sigint_during_compilation_does_not_change_the_result(online_settings, tmp_path, monkeypatch, without_inductor):
    whole = finetune(**online_settings | {"compile": True, "out": tmp_path / "whole"})

    def interrupt_compiler(*args, **kwargs):
        signal.raise_signal(signal.SIGINT)
        raise RuntimeError("the compiler was interrupted")

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("torch._inductor.standalone_compile", interrupt_compiler)
        finetune(**online_settings | {"compile": True})
    assert serialize_run_state(resume(online_settings["out"])) == serialize_run_state(whole)


def test_directory_with_only_a_lock_can_be_used(quick):
    quick["out"].mkdir()
    (quick["out"] / ".lock").touch()
    assert finetune(**quick).summary["env_steps"] == 12


@pytest.mark.parametrize("command", ["finetune", "decorate"])
def test_directory_of_a_run_killed_during_initialization_can_be_reused(command, quick, tmp_path, monkeypatch):
    earlier, out = finetune(**quick | {"out": tmp_path / "earlier"}), quick["out"]
    machine = {name: quick[name] for name in ("out", "compile", "progress", "device")}
    start = {
        "finetune": partial(finetune, **quick | {"pretrained": earlier}),
        "decorate": partial(decorate, earlier, steps=12, envs=1, eval_episodes=1, **machine),
    }[command]

    def raise_kill(*args):
        raise SimulatedKill

    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        patch.setattr(Run, "write_config", raise_kill)
        start()
    (out / "notes.txt").write_text("mine")
    left = sorted(out.rglob("*"))
    assert {"pretrained.safetensors", "base"} & {path.name for path in left}
    with pytest.raises(InputError, match="never overwritten"):
        start()
    assert sorted(out.rglob("*")) == left
    (out / "notes.txt").unlink()
    assert start().summary["env_steps"] == 12
    with pytest.raises(InputError, match="never overwritten"):
        start()


def test_user_file_is_not_deleted_as_a_leftover(quick):
    quick["out"].mkdir()
    (quick["out"] / "dataset.hdf5").write_text("mine")
    with pytest.raises(InputError, match="never overwritten"):
        finetune(**quick)
