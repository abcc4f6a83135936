import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from builders import DEVICES
from outcomes import SimulatedKill, serialize_run_state
from paths import TESTS
from toys import collect_rollout, write_hdf5

from torchrl_suf import finetune, load_policy, resume
from torchrl_suf.core.storage import load_state, save_state, write_atomically
from torchrl_suf.errors import InputError
from torchrl_suf.runs.directory import Run
from torchrl_suf.training import checkpoints


def kill_after_every_checkpoint(monkeypatch):
    def save_and_raise(*args):
        save_state(*args)
        raise SimulatedKill

    monkeypatch.setattr(checkpoints, "save_state", save_and_raise)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "settings",
    [
        {"backbone": "iql", "envs": 3},
        {"backbone": "td3bc", "pretrain_keep": "best", "pretrain_eval_every": 32, "actor_lr": 0.3},
        {"backbone": "cql", "method": "constrained"},
        {"backbone": "reach", "method": "auto", "envs": 2, "steps": 60, "actor_ramp_steps": 10, "actor_lr": 0.1},
    ],
    ids=lambda settings: settings["backbone"],
)
def test_run_killed_at_every_checkpoint_is_bitwise_identical(settings, device, quick, tmp_path, monkeypatch):
    kwargs = {"pretrain_steps": 40, "steps": 27, "env_kwargs": {"ends_at_random": True}, "actor_ramp_steps": 20}
    settings = quick | kwargs | settings | {"device": device}
    whole = finetune(**settings | {"out": tmp_path / "whole"})
    kill_after_every_checkpoint(monkeypatch)
    with pytest.raises(SimulatedKill):
        finetune(**settings | {"checkpoint_every": 7})
    for attempt in range(20):
        torch.manual_seed(attempt)  # the process's own random state must not matter
        try:
            resume(quick["out"])
            break
        except SimulatedKill:
            continue
    assert 4 < attempt < 19
    assert serialize_run_state(quick["out"]) == serialize_run_state(whole)
    assert (quick["out"] / "metrics.csv").read_text() == (whole.path / "metrics.csv").read_text()


def test_extended_compiled_run_equals_the_longer_run(quick, tmp_path, either_backend):
    settings = quick | {"compile": True, "pretrain_steps": 0}
    longer = finetune(**settings | {"out": tmp_path / "longer", "steps": 18})
    assert serialize_run_state(resume(finetune(**settings | {"steps": 6}), steps=18)) == serialize_run_state(longer)
    assert set(longer.summary["update_modes"].values()) == {"compiled"}


def test_seed_determines_the_run(quick, tmp_path):
    first, same, other = (
        finetune(**quick | {"out": tmp_path / str(i), "seed": seed}) for i, seed in enumerate([1, 1, 2])
    )
    assert serialize_run_state(first) == serialize_run_state(same) != serialize_run_state(other)
    assert serialize_run_state(resume(first)) == serialize_run_state(same), "resuming a finished run changes nothing"


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.slow
def test_signaled_process_resumes_to_the_same_result(signal_number, quick, tmp_path):
    settings = quick | {"env": "toys:Target-v0", "steps": 120, "eval_every": 10, "checkpoint_every": 5, "threads": 1}
    script = "import json, sys, torchrl_suf; torchrl_suf.finetune(**json.loads(sys.argv[1]))"
    command = [sys.executable, "-c", script, json.dumps(settings, default=str)]
    metrics_file = quick["out"] / "metrics.csv"
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(TESTS)}) as process:
        while process.poll() is None and not (metrics_file.exists() and "online,20" in metrics_file.read_text()):
            time.sleep(0.01)
        process.send_signal(signal_number)
    assert 15 <= load_state(Run(quick["out"]).checkpoint)["phase"]["hook"]["env_steps"] < 120
    assert serialize_run_state(resume(quick["out"])) == serialize_run_state(
        finetune(**settings | {"out": tmp_path / "whole"})
    )


def test_resume_refuses_locked_damaged_or_changed_runs(quick, tmp_path):
    data = write_hdf5(tmp_path / "data.h5", **collect_rollout(steps=50))
    run = finetune(**quick | {"dataset": data})
    with run.lock_directory(), pytest.raises(InputError, match="another process"):
        resume(run)
    with pytest.raises(InputError, match="only extend"):
        resume(run, steps=3)
    run.checkpoint.write_bytes(run.checkpoint.read_bytes()[:-10])
    for call in (resume, load_policy):
        with pytest.raises(InputError, match="damaged"):
            call(run)
    write_hdf5(data, **collect_rollout(steps=51))
    with pytest.raises(InputError, match="has changed"):
        resume(run)
    run.config.write_text(json.dumps(json.loads(run.config.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        resume(run)


def test_resume_refuses_a_run_whose_pretraining_is_missing(quick):
    run = finetune(**quick)
    run.pretraining.unlink()
    checkpoint = run.checkpoint.read_bytes()
    with pytest.raises(InputError, match=r"pretrained\.safetensors is missing"):
        resume(run, steps=20)
    assert run.checkpoint.read_bytes() == checkpoint and not run.pretraining.exists()


def test_stored_state_keeps_its_types(tmp_path):
    state = {"part": {0: (0.9, None), "tensor": [True, "text", float("inf"), 2**70], "dict": {}}}
    save_state(tmp_path / "state", state | {"weights": torch.arange(6).view(2, 3).T})
    assert load_state(tmp_path / "state", only="part") == state
    assert load_state(tmp_path / "state")["weights"].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    write_atomically(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "file", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}
