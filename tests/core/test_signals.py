"""After a signal, a physical system takes no further step, is closed, and loses no finished episode."""

import signal
from functools import partial

import numpy as np
import pytest
from builders import read_collected
from rigs import FAST_SETTINGS, Rig, compute_zero_action, make_dataset

from torchrl_suf import collect, decorate, evaluate, finetune, imitate, load_dataset, resume
from torchrl_suf.core.signals import handle_signals
from torchrl_suf.runs.directory import Run
from torchrl_suf.trainers.update import Update

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


@pytest.fixture(autouse=True)
def default_hangup_handler():
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under `nohup`
    yield
    signal.signal(signal.SIGHUP, previous)


@pytest.fixture(scope="module")
def offline_run(tmp_path_factory):
    bounds = {"action_low": [-1], "action_high": [1]}
    return finetune(make_dataset(), out=tmp_path_factory.mktemp("offline"), pretrain_steps=2, **bounds, **FAST_SETTINGS)


def run_command(name, env, out, offline_run):
    common = {"env": env, "physical": True}
    training = common | FAST_SETTINGS | {"out": out, "eval_episodes": 2}
    match name:
        case "finetune":
            finetune(make_dataset(), pretrain_steps=2, steps=20, critic_utd=0.2, actor_utd=0.1, **training)
        case "decorate":
            decorate(compute_zero_action, reward="env", steps=20, warmup=10, utd=0.2, **training)
        case "imitate":
            imitate(make_dataset(), **common, out=out, steps=2, width=8, eval_episodes=2, compile=False, progress=False)
        case "evaluate":
            evaluate(offline_run, episodes=3, **common)
        case "collect":
            collect(offline_run, episodes=3, out=out, **common)


@pytest.mark.parametrize("name", ["finetune", "decorate", "imitate", "evaluate", "collect"])
def test_signal_is_followed_only_by_close(name, offline_run, tmp_path):
    complete, generator = [], np.random.default_rng(0)
    run_command(name, partial(Rig, events=complete), tmp_path / "complete", offline_run)
    for attempt, event_count in enumerate([1, *generator.integers(2, len(complete), 3), len(complete) - 1]):
        events = []
        env = partial(Rig, events=events, signal_at=event_count, signal_number=SIGNALS[attempt % 3])
        with pytest.raises(KeyboardInterrupt):
            run_command(name, env, tmp_path / str(attempt), offline_run)
        assert events == [*complete[:event_count], "C"]


def test_physical_env_instance_is_closed_only_after_signal(offline_run):
    evaluate(offline_run, env=(env := Rig()), physical=True, episodes=1)
    assert "C" not in env.events
    with pytest.raises(KeyboardInterrupt):
        evaluate(offline_run, env=(env := Rig(signal_at=4, signal_number=signal.SIGTERM)), physical=True)
    assert "".join(env.events) == "MRssC"


def test_signal_within_chunk_skips_remaining_actions(tmp_path):
    events = []
    env = partial(Rig, events=events, signal_at=7)
    with pytest.raises(KeyboardInterrupt, match="resume"):
        decorate(
            lambda _: np.zeros((4, 1)),
            env=env,
            method="policy-decorator",
            physical=True,
            reward="env",
            out=tmp_path,
            **FAST_SETTINGS,
        )
    assert "".join(events) == "MRsssssC"


def test_resume_repeats_updates_interrupted_by_signal(offline_run, tmp_path, monkeypatch):
    settings = FAST_SETTINGS | {"pretrained": offline_run, "physical": True, "steps": 30, "actor_ramp_steps": 0}
    complete, events, apply_step = (
        finetune(env=Rig, out=tmp_path / "complete", **settings),
        [],
        Update.apply_gradient_step,
    )

    def apply_step_and_signal(*args):
        events.append("U")
        if events.count("U") == 30:
            signal.raise_signal(signal.SIGTERM)
        return apply_step(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="resume"):
        patch.setattr(Update, "apply_gradient_step", apply_step_and_signal)
        finetune(env=partial(Rig, events=events), out=tmp_path / "run", **settings)
    assert events.count("U") == 30 and events[-1] == "C"
    assert len(read_collected(Run(tmp_path / "run"))) == 20
    run = resume(tmp_path / "run", env=Rig)
    assert (read_collected(run) == read_collected(complete)).all()
    assert run.metrics_file.read_text() == complete.metrics_file.read_text()


def test_collect_saves_finished_episodes_on_signal(tmp_path):
    with pytest.raises(KeyboardInterrupt, match="2 finished episodes"):
        collect("random", env=partial(Rig, signal_at=27), physical=True, out=tmp_path / "data")
    assert len(load_dataset(tmp_path / "data")) == 20


def test_simultaneous_signals_do_not_interrupt_close(offline_run):
    class SignalOnCloseRig(Rig):
        def close(self):
            signal.raise_signal(signal.SIGHUP)
            super().close()

    with pytest.raises(KeyboardInterrupt):
        evaluate(offline_run, env=partial(SignalOnCloseRig, events=(events := []), signal_at=3), physical=True)
    assert "".join(events) == "MRsC"


def test_handle_signals_keeps_sighup_ignored_and_restores_handlers():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    before = list(map(signal.getsignal, SIGNALS))
    with handle_signals():
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    assert list(map(signal.getsignal, SIGNALS)) == before
