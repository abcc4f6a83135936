import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from paths import ROOT

import torchrl_suf
from torchrl_suf import finetune
from torchrl_suf.cli import main
from torchrl_suf.core.storage import load_state
from torchrl_suf.errors import InputError, describe_error
from torchrl_suf.runs.directory import Run
from torchrl_suf.sweeps.grid import read_study
from torchrl_suf.sweeps.jobs import plan_jobs, run_job

TRUSTED = ("toys:Target-v0", "toys:FaultInjectionWrapper")
sweep = partial(torchrl_suf.sweep, trust=TRUSTED)
FAST_SETTINGS = {
    "env": "toys:Target-v0",
    "pretrain_steps": 8,
    "steps": 12,
    "critic_utd": 1,
    "hidden": [8],
    "batch_size": 8,
}
FAST_SETTINGS |= {"eval_episodes": 1, "compile": False, "device": "cpu", "precision": "fp32", "backbone": "iql"}


@pytest.fixture
def write_study(target_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)

    def write(grid, **settings):
        lines = [
            f"{key} = {json.dumps(value)}"
            for key, value in (FAST_SETTINGS | {"dataset": str(target_data)} | settings).items()
        ]
        Path("study.toml").write_text("\n".join(["[settings]", *lines, "[grid]", grid]))
        return "study.toml"

    return write


@pytest.fixture
def submitted_jobs(monkeypatch):
    """Run jobs synchronously in this process, to avoid subprocess startup, and return the list of their names."""
    names = []

    def submit(job):
        names.append(job.name)
        future = Future()
        try:
            future.set_result(run_job(job))
        except InputError as error:
            future.set_result(describe_error(error))
        return future

    monkeypatch.setattr("torchrl_suf.sweeps.sweep.open_local_pool", contextmanager(lambda workers: (yield submit)))
    return names


def assert_same_weights(*runs):
    torch.testing.assert_close(
        *(load_state(Path(run, "checkpoint.safetensors"))["phase"]["loss"] for run in runs), rtol=0, atol=0
    )


def test_shared_pretraining_gives_the_weights_of_a_standalone_run(write_study, submitted_jobs, target_data):
    result = sweep(write_study('method = ["suf", "pex"]\nseed = [1, 2]', warmup_steps=2))
    assert [name.split("/")[0] for name in submitted_jobs[:2]] == ["pretrainings"] * 2 and len(submitted_jobs) == 6
    assert len(result.finished) == 4
    standalone = finetune(
        target_data, **FAST_SETTINGS, method="pex", seed=2, warmup_steps=2, out="standalone", progress=False
    )
    assert_same_weights(standalone, "runs/study/method=pex,seed=2")


@pytest.mark.parametrize(
    ("grid", "pretraining_count"),
    [
        ("critic_utd = [1, 2]\noffline_ratio = [0, 0.5]", 1),
        ("gamma = [0.9, 0.99]", 2),
        ('a = {x = {method = "suf"}, y = {method = "suf", actor_lr = 3e-4, critics = 2}}', 1),
        ('a = {x = {method = "suf"}, y = {method = "wsrl", backbone = "cql"}, z = {backbone = "cql"}}', 3),
        ('a = {x = {method = "rlpd", backbone = "none"}}', 0),
    ],
)
def test_pretrainings_are_shared_when_offline_settings_match(grid, pretraining_count, write_study):
    study = read_study(Path(write_study(grid)))
    assert len(plan_jobs(study, Path())) - len(study.runs) == pretraining_count


def test_only_unfinished_runs_are_submitted(write_study, submitted_jobs):
    sweep(write_study("seed = [1]"))
    submitted_jobs.clear()
    assert len(sweep(write_study("seed = [1]")).finished) == 1 and not submitted_jobs
    sweep(write_study("seed = [1, 2]", steps=20))
    assert sorted(submitted_jobs)[1:] == ["seed=1", "seed=2"]
    assert json.loads(Path("runs/study/seed=1/summary.json").read_text())["env_steps"] == 20

    (cause,) = sweep(write_study("seed = [1]", steps=20, tau=0.5)).failed.values()
    assert "was run with tau = None, not 0.5" in cause


def test_run_killed_before_writing_its_config_restarts(write_study, submitted_jobs):
    (run,) = sweep(write_study("")).finished
    shutil.rmtree(run)
    with Run(run).create_directory():
        Run(run).pretraining.write_text("partial copy")
    assert sweep(write_study("")).finished == [run] and (run / "summary.json").exists()


def test_unrelated_directory_is_not_modified(write_study, submitted_jobs):
    (directory := Path("runs/study/run")).mkdir(parents=True)
    (directory / "notes.txt").write_text("mine")
    for _ in range(2):
        assert "never overwritten" in sweep(write_study("")).failed[directory]
    assert (directory / "notes.txt").read_text() == "mine"
    assert not Path("runs/study/jobs/run.json").exists()


def test_failed_runs_do_not_stop_other_runs(write_study, submitted_jobs, capsys):
    grid = 'case = {good = {}, lost = {dataset = "absent.h5"}, odd = {method = "pex", backbone = "cql"}}'
    assert main(["sweep", write_study(grid), "--trust", *TRUSTED]) == 1
    errors = capsys.readouterr().err
    assert "case=lost: its pre-training failed: the dataset absent.h5 does not exist" in errors
    assert "case=odd: the backbone of pex" in errors and "2 failed and 1 finished" in errors


@pytest.mark.slow
def test_killed_worker_is_reported_as_failed(write_study):
    grid = (
        'case = {dies = {env = "toys:FaultInjectionWrapper", env_kwargs = {fault = "dies", at_step = 3}}, lives = {}}'
    )
    result = sweep(write_study(grid, method="sac", backbone="none"))
    assert [run.name for run in result.finished] == ["case=lives"]
    assert list(result.failed.values()) == ["its process ended with status -9"]


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_sweep_stops_its_workers_and_resumes(signal_number, write_study, target_data):
    study_path, run = write_study("", method="sac", backbone="none", warmup_steps=2, steps=600), Path("runs/study/run")
    with subprocess.Popen(
        [sys.executable, "-m", "torchrl_suf", "sweep", study_path, "--trust", *TRUSTED],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_until((run / "checkpoint.safetensors").exists)
        process.send_signal(signal_number)
    with FileLock("runs/study/jobs/run.lock"):
        assert not (run / "summary.json").exists()
    assert sweep(study_path).finished == [run]
    settings = FAST_SETTINGS | {"method": "sac", "backbone": "none", "warmup_steps": 2, "steps": 600}
    assert_same_weights(run, finetune(target_data, **settings, out="standalone", progress=False))


@pytest.mark.slow
def test_ray_sweep_with_node_failure_matches_local_sweep(write_study, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_worker_niceness", "0")  # otherwise a busy machine starves the workers
    from ray.cluster_utils import Cluster

    # Even with no dashboard and no statistics, that server queries the cloud metadata addresses.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *args, **kwargs: None)
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8, "include_dashboard": False}
    study_path, cluster = write_study("seed = [1, 2]", method="suf", steps=1500, checkpoint_every=50), Cluster()
    try:
        cluster.add_node(**node)
        second_node = cluster.add_node(**node)

        def remove_second_node():
            wait_until(lambda: len(list(Path("cluster").glob("seed=*/collected"))) == 2)
            cluster.remove_node(second_node, allow_graceful=False)

        (remover := threading.Thread(target=remove_second_node)).start()
        result = sweep(study_path, ray=cluster.address, out="cluster")
        remover.join()
    finally:
        cluster.shutdown()
    assert len(result.finished) == 2
    assert sum("resuming" in log.read_text() for log in Path("cluster/jobs").glob("seed=*.log")) == 1
    for run in sweep(study_path, out="local").finished:
        assert_same_weights(run, Path("cluster", run.name))


def test_run_names_are_unique_and_cannot_escape_the_study_directory(write_study):
    grid = 'dataset = ["a/data.h5", "b/DATA.h5", "../../up", ["x.h5", "y.h5"]]\n"../up" = {"/" = {seed = 3}}'
    names = list(read_study(Path(write_study(grid))).runs)
    assert len({name.casefold() for name in names}) == 4 and names[2:] == ["_up=_,dataset=up", "_up=_,dataset=x+y"]


def test_crlf_and_byte_order_mark_are_accepted(write_study):
    path = Path(write_study("critic-utd = [1, 2]"))
    expected = read_study(path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_study(path) == expected and [run["critic_utd"] for run in expected.runs.values()] == [1, 2]


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("seeds = [1]", "seeds is not a setting.*did you mean seed?"),
        ("seed = 1", "grid.seed must be a list"),
        ("seed = []", "not empty"),
        ("seed = [1, 1]", "a duplicate value"),
        ("seed = [-1]", "seed must be"),
        ('method = ["sufi"]', "method must be one of"),
        ("seed = [1]\ncase = {a = {seed = 2}}", "both set seed"),
        ("env = [2027-01-01]", "a date"),
        ("seed = [1", "study.toml: Unclosed array"),
        (f"seed = {list(range(101))}\nsteps = {list(range(100))}", "10,100 runs"),
        ("seed = " + "[" * 5000 + "]" * 5000, "nested"),
        ("[other]", "belongs under"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_study_is_rejected_before_any_run_starts(grid, message, write_study):
    with pytest.raises(InputError, match=message):
        sweep(write_study(grid))
    assert not Path("runs").exists()
