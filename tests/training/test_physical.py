"""One real system: a single instance that is reset and stepped only to collect."""

import errno
import os
import signal

import gymnasium as gym
import numpy as np
import pytest
import toys
from builders import read_collected
from toys import make_target

from torchrl_suf import decorate, evaluate, finetune, inspect, load_dataset, resume
from torchrl_suf.errors import InputError, TrainingError
from torchrl_suf.trainers.update import Update


@pytest.fixture
def events(monkeypatch):
    """A letter for each thing that happens: Made, Reset, step, Update, Closed."""
    log, apply_gradient_step = [], Update.apply_gradient_step
    monkeypatch.setattr(Update, "apply_gradient_step", lambda *args: log.append("U") or apply_gradient_step(*args))

    class Rig(gym.Wrapper):
        def __init__(self, fails_at=None, interrupts_at=None):
            super().__init__(make_target())
            self.fails_at, self.interrupts_at = fails_at, interrupts_at
            log.append("M")

        def reset(self, **kwargs):
            log.append("R")
            return super().reset(**kwargs)

        def step(self, action):
            if log.count("s") == self.fails_at:
                log.append("s")
                raise OSError("emergency stop")
            log.append("s")
            if log.count("s") == self.interrupts_at:
                signal.raise_signal(signal.SIGINT)
            return super().step(action)

        def close(self):
            log.append("C")

    monkeypatch.setattr("toys.Rig", Rig, raising=False)
    return log


@pytest.fixture
def physical(quick):
    return quick | {
        "env": "toys:Rig",
        "physical": True,
        "eval_episodes": None,
        "pretrain_steps": 0,
        "steps": 25,
        "actor_utd": 0.25,
    }


def format_episode_events(steps, updates):
    return "R" + "s" * steps + "U" * updates


def test_finetune_updates_only_between_episodes(events, physical):
    run = finetune(**physical)
    assert (
        "".join(events)
        == "M" + format_episode_events(10, 22) + format_episode_events(10, 23) + format_episode_events(5, 11) + "C"
    )
    summary, rows = run.summary, load_dataset(run)
    assert [summary[name] for name in ("env_steps", "critic_updates", "actor_updates", "evaluation_steps")] == [
        25,
        50,
        6,
        0,
    ]
    assert summary["initial_return"] == pytest.approx(rows["next", "reward"][:20].sum().item() / 2, rel=1e-5)
    assert rows["next", "truncated"].nonzero()[:, 0].tolist() == [9, 19, 24]
    events.clear()
    resume(run, steps=28)
    evaluate(run, episodes=2)
    inspect(run, env="toys:Rig", physical=True)
    assert (
        "".join(events) == "M" + format_episode_events(3, 7) + "C" + "M" + format_episode_events(10, 0) * 2 + "C" + "MC"
    )


def test_requested_evaluations_run_between_episodes(events, physical):
    run = finetune(**physical | {"eval_episodes": 1, "eval_every": 15, "steps": 20})
    assert (
        "".join(events)
        == "M"
        + format_episode_events(10, 0)
        + format_episode_events(10, 22)
        + format_episode_events(10, 23)
        + format_episode_events(10, 0) * 2
        + "C"
    )
    assert run.summary["evaluation_steps"] == 30  # the last is the best policy's fresh one


def test_decorate_does_not_probe(events, tmp_path):
    settings = {
        "env": "toys:Rig",
        "physical": True,
        "method": "policy-decorator",
        "steps": 22,
        "warmup": 2,
        "batch_size": 8,
        "compile": False,
        "out": tmp_path,
    }
    with pytest.raises(InputError, match="--reward"):
        decorate(lambda observation: np.zeros((2, 2)), **settings)
    events.clear()
    run = decorate(lambda observation: np.zeros((2, 2)), **settings, reward="env", utd=1)
    assert (
        "".join(events)
        == "M" + format_episode_events(10, 9) + format_episode_events(10, 15) + format_episode_events(2, 3) + "C"
    )
    assert run.summary["decisions"] == 11


def test_action_latency_excludes_the_environment_step(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(
        "torchrl_suf.collectors.step_collector.time", type("Clock", (), {"perf_counter": lambda: clock[0]})
    )

    def advance_clock(seconds, result):
        clock[0] += seconds
        return result

    delays = iter([0, 0.003] + [0.003] * 100 + [0.5] + [0.02] * 2 + [0.003] * 1000)
    env = gym.wrappers.TransformAction(make_target(), lambda action: advance_clock(7, action), None)
    settings = {"physical": True, "steps": 200, "reward": "env", "compile": False}
    run = decorate(lambda observation: advance_clock(next(delays), np.zeros(2)), env=env, out=tmp_path, **settings)
    assert 0.02 <= run.summary["seconds_to_act_p99"] <= 0.0204


@pytest.mark.parametrize(
    ("env_kwargs", "error", "ending"),
    [
        ({"fails_at": 13}, TrainingError, format_episode_events(4, 0)),
        ({"interrupts_at": 13}, KeyboardInterrupt, format_episode_events(3, 0)),
    ],
)
def test_stop_within_an_episode_keeps_its_steps(env_kwargs, error, ending, events, physical):
    with pytest.raises(error, match=r"emergency stop|stopped and saved"):
        finetune(**physical | {"env_kwargs": env_kwargs})
    assert "".join(events) == "M" + format_episode_events(10, 22) + ending + "C"
    assert len(load_dataset(physical["out"])) == 13
    run = resume(physical["out"], env="toys:Rig")
    assert (len(read_collected(run)), run.summary["critic_updates"]) == (25, 50)


def test_full_disk_during_an_episode_loses_no_step(events, physical, monkeypatch):
    capacity, fsync = [np.inf], os.fsync

    def get_used_bytes():
        return sum(path.stat().st_size for path in physical["out"].rglob("*") if path.is_file())

    def sync_within_capacity(descriptor):
        if get_used_bytes() > capacity[0]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    def fill_disk(action):
        if events.count("s") == 15:
            capacity[0] = get_used_bytes()
        return action

    monkeypatch.setattr(os, "fsync", sync_within_capacity)
    with pytest.raises(OSError, match="No space"):
        finetune(**physical | {"env": gym.wrappers.TransformAction(toys.Rig(), fill_disk, None)})
    assert len(load_dataset(physical["out"])) == events.count("s") == 20
    capacity[0] = np.inf
    assert resume(physical["out"], env=toys.Rig()).summary["env_steps"] == events.count("s") == 25
