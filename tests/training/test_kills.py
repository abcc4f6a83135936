"""`kill -9` at random generator, again and again."""

import multiprocessing
import random
import time
from itertools import count

import pytest
from outcomes import serialize_run_state
from toys import collect_rollout, write_hdf5

import torchrl_suf

COMMON = {"compile": False, "progress": False, "threads": 1, "device": "cpu", "eval_episodes": 2, "batch_size": 16}
TARGET = {"env": "toys:Target-v0", "env_kwargs": {"ends_at_random": True}}
FINETUNE = TARGET | {
    "hidden": (16,),
    "pretrain_steps": 128,
    "pretrain_eval_every": 64,
    "steps": 120,
    "critic_utd": 1,
    "eval_every": 25,
    "checkpoint_every": 7,
}
JOBS = [
    ("finetune", FINETUNE | {"envs": 3, "steps": 240, "actor_ramp_steps": 30}, 15),
    ("finetune", FINETUNE | {"physical": True, "eval_episodes": 0, "method": "suf", "backbone": "td3bc"}, 10),
    ("imitate", TARGET | {"steps": 1000, "width": 16, "checkpoint_every": 64}, 10),
    (
        "decorate",
        {
            "method": "policy-decorator",
            "env": "residual_toys:Drift-v0",
            "history": 2,
            "decisions": 640,
            "envs": 4,
            "warmup": 100,
            "horizon": 300,
            "hidden": (16,),
            "eval_every": 200,
            "checkpoint_every": 64,
        },
        10,
    ),
    ("decorate", {"env": "residual_toys:Reach-v0", "steps": 640, "envs": 4, "warmup": 100, "checkpoint_every": 64}, 5),
]


def start_or_resume(command, source, settings, started):
    started.set()
    if (settings["out"] / "config.json").exists():
        torchrl_suf.resume(settings["out"])
    else:
        getattr(torchrl_suf, command)(source, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "settings", "kill_count"), JOBS)
def test_every_killed_run_resumes_to_the_uninterrupted_result(command, settings, kill_count, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchrl_suf.commands.resume", "torch._dynamo", "matplotlib.backends.backend_agg"])
    base = "residual_toys:chunked" if "history" in settings else "residual_toys:biased_reach"
    source = base if command == "decorate" else write_hdf5(tmp_path / "data.h5", **collect_rollout())

    def run_attempt(out, seconds):
        """Whether the run ended by itself."""
        started = context.Event()
        process = context.Process(
            target=start_or_resume, args=(command, source, COMMON | settings | {"out": out}, started)
        )
        process.start()
        assert started.wait(120)
        start_time = time.monotonic()
        process.join(seconds)
        process.kill()
        process.join()
        assert process.exitcode in (0, -9)
        return process.exitcode == 0 and time.monotonic() - start_time

    duration, generator = run_attempt(tmp_path / "whole", 300), random.Random(0)
    for number in count():
        out = tmp_path / str(number)
        while not run_attempt(out, generator.uniform(0, 0.7 * duration) if kill_count > 0 else 300):
            kill_count -= 1
        assert serialize_run_state(out) == serialize_run_state(tmp_path / "whole")
        assert (out / "metrics.csv").read_text() == (tmp_path / "whole/metrics.csv").read_text()
        if kill_count <= 0:
            break
