"""End-to-end tests of `finetune` through the Python API."""

import json
import sys
from unittest.mock import MagicMock

import gymnasium as gym
import numpy as np
import pytest
import torch
from builders import read_collected, read_metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from toys import collect_rollout, write_hdf5

from torchrl_suf import Networks, collect, evaluate, finetune, load_policy, resume
from torchrl_suf.core.storage import load_state
from torchrl_suf.errors import InputError, TrainingError

LEARNING_SETTINGS = {
    "actor_ramp_steps": 0,
    "hidden": (32, 32),
    "batch_size": 64,
    "critic_lr": 3e-3,
    "actor_lr": 3e-3,
    "compile": True,
    "eval_episodes": 10,
}


@pytest.mark.parametrize(
    ("backbone", "precision"),
    [*((name, "fp32") for name in ("iql", "td3bc", "cql")), pytest.param("iql", "bf16", marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_each_backbone_improves_offline_and_online(backbone, precision, quick, tmp_path, either_backend):
    generator, bounds = np.random.default_rng(0), {"low": [0, -6], "high": [2, 2]}

    def compute_biased_action(observation):  # the optimal action with a constant bias and noise
        unit = (observation + 0.5 + 0.2 * generator.normal(size=2)).clip(-1, 1)
        return (np.array([1, -2]) + unit * [1, 4]).astype(np.float32)

    columns = collect_rollout(steps=1000, act=compute_biased_action, **bounds)
    settings = {"env_kwargs": bounds, "backbone": backbone, "gamma": 0.5, "pretrain_steps": 250, "cql_samples": 2}
    online = {"precision": precision, "steps": 480, "envs": 8, "critic_utd": 2, "actor_utd": 0.5, "eval_every": 480}
    summary = finetune(
        **quick | LEARNING_SETTINGS | settings | online | {"dataset": write_hdf5(tmp_path / "d.h5", **columns)}
    ).summary
    data_return = 10 * columns["rewards"].mean()
    assert summary["initial_return"] > 1.1 * data_return > summary["random_return"]
    assert summary["final_return"] > max(summary["initial_return"], -0.6)  # optimum: 0; dataset: about -4


@pytest.mark.parametrize(("terminates", "expected"), [(False, 1 / (1 - 0.8)), (True, 1)])
def test_critic_bootstraps_at_truncation_but_not_at_termination(
    terminates, expected, quick, tmp_path, without_inductor
):
    data = write_hdf5(tmp_path / "d.h5", **collect_rollout("Constant-v0", 20, terminates=terminates))
    task = {"dataset": data, "env": "Constant-v0", "env_kwargs": {"terminates": terminates}, "backbone": "td3bc"}
    online = {
        "pretrain_steps": 0,
        "steps": 25,
        "critic_utd": 20,
        "gamma": 0.8,
        "tau": 0.2,
        "critic_lr": 0.02,
        "hidden": (8,),
    }
    weights = load_state(finetune(**quick | LEARNING_SETTINGS | task | online).checkpoint)["phase"]["loss"]
    _, first_bias, head, head_bias = (value[0] for key, value in weights.items() if key.startswith("qvalue"))
    assert (head @ first_bias.relu() + head_bias).item() == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"method": "suf", "critic_utd": None, "steps": 8}, (8, 160, 2)),
        ({"method": "unconstrained", "critic_utd": None, "envs": 3}, (12, 12, 12)),
        ({"method": "constrained", "critic_utd": 0.5, "actor_utd": 2, "envs": 8, "warmup_steps": 2}, (16, 7, 28)),
    ],
)
def test_method_determines_update_counts_and_networks(settings, expected, quick):
    run = finetune(**quick | settings)
    assert tuple(run.summary[name] for name in ("env_steps", "critic_updates", "actor_updates")) == expected
    assert len(read_collected(run)["action"]) == expected[0]
    networks = {key.split(".")[0] for key in load_state(run.checkpoint)["phase"]["loss"]}
    assert ("value_network_params" in networks, "log_alpha" in networks) == (
        (True, False) if settings["method"] == "constrained" else (False, True)
    )


def test_run_directory_contains_metrics_summary_and_curve(quick, capsys):
    rng_state = torch.get_rng_state()
    run = finetune(**quick | {"progress": True, "pretrain_eval_every": 8})
    assert torch.equal(torch.get_rng_state(), rng_state), "the global RNG state must be unchanged"
    rows, summary = read_metrics(run), run.summary
    assert [(row["phase"], row["step"]) for row in rows] == [
        ("pretrain", "8"),
        ("online", "0"),
        ("online", "6"),
        ("online", "12"),
    ]
    returns = [float(row["return"]) for row in rows]
    assert returns[0] == returns[1] == summary["initial_return"], "fine-tuning starts from the pre-trained policy"
    assert summary["final_return"] == returns[-1]
    # Four evaluations and the random policy's, the trials of two policies each, and the best policy's final evaluation.
    trial_count = load_state(run.checkpoint)["selection"]["trials"]["held"]
    assert summary["evaluation_steps"] == 10 * (5 * 2 + trial_count * 2 * 20 + 20)
    assert min(float(rows[-1][name]) for name in ("anb", "snb", "action_distance")) > 0
    assert (run.path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads(run.config.read_text())["actor_utd"] == 0.25
    assert f"return={returns[-1]:.1f}" in capsys.readouterr().err


def test_early_eval_every_adds_evaluations(quick):
    run = finetune(**quick | {"pretrain_steps": 0, "steps": 20, "early_eval_every": 4, "critic_utd": 0.1})
    assert [int(row["step"]) for row in read_metrics(run)] == [0, 4, 8, 12, 18, 20]


def test_best_and_last_policies_reproduce_their_evaluations(quick):
    from torchrl_suf.core.seeds import Stream, derive_seed

    kwargs = {"as_dict": True, "low": [0, -6], "high": [2, 2]}
    data = collect("random", env="Target-v0", env_kwargs=kwargs, episodes=5, out=quick["out"].parent / "data")
    run = finetune(**quick | {"dataset": data, "env": None, "actor_lr": 0.3, "eval_episodes": 1, "pretrain_steps": 0})
    assert run.summary["initial_return"] > run.summary["final_return"]
    env = gym.make("Target-v0", **kwargs)
    for which, name in {"best": "initial_return", "last": "final_return"}.items():
        policy, total = load_policy(run, which), 0
        observation, _ = env.reset(seed=derive_seed(0, Stream.EVALUATION, 0))
        policy.reset()
        for _ in range(10):
            observation, reward, *_ = env.step(policy(observation))
            total += reward
        assert total == pytest.approx(run.summary[name], rel=1e-5)
    batch = {"y": np.array([[0.1], [0.2]]), "inner": {"x": np.array([[0.3], [0.4]])}}
    np.testing.assert_allclose(policy(batch)[1], policy({"inner": {"x": [0.4]}, "y": [0.2]}), atol=1e-5)
    with pytest.raises(InputError, match="must be a dict"):
        policy(np.zeros(2))


def test_collected_transitions_respect_episode_boundaries(quick):
    rows = read_collected(
        finetune(**quick | {"envs": 3, "steps": 75, "critic_utd": 0.1, "env_kwargs": {"ends_at_random": True}})
    )
    observation, next_observation, done = (
        rows["observation"].view(25, 3, 2),
        rows["next"]["observation"].view(25, 3, 2),
        rows["next"]["done"].view(25, 3),
    )
    assert torch.equal((next_observation[:-1] != observation[1:]).any(-1), done[:-1])
    assert len(rows["observation"].unique(dim=0)) == 75
    assert 0 < rows["next"]["terminated"].sum() < done.sum()


def test_a_reused_pretraining_gives_the_same_run(quick, tmp_path):
    original = finetune(**quick | {"backbone": "td3bc"})
    reused = finetune(**quick | {"out": tmp_path / "again", "pretrained": original, "env": None, "hidden": None})
    assert read_metrics(reused) == read_metrics(original)[1:]
    with pytest.raises(InputError, match="backbone td3bc, not cql"):
        finetune(**quick | {"out": tmp_path / "other", "pretrained": original, "backbone": "cql"})


@pytest.mark.parametrize("keep", ["last", "best"])
def test_pretrain_keep_selects_the_initial_weights(keep, quick, tmp_path):
    inverted = collect_rollout()
    inverted["rewards"] *= -1  # so that pre-training makes the policy worse
    quick["dataset"] = write_hdf5(tmp_path / "misleading.hdf5", **inverted)
    settings = {
        "backbone": "td3bc",
        "actor_lr": 3e-3,
        "critic_lr": 1e-2,
        "pretrain_steps": 150,
        "pretrain_eval_every": 32,
    }
    run = finetune(**quick | settings | {"steps": 0}, pretrain_keep=keep)
    *offline, start = (float(row["return"]) for row in read_metrics(run))
    assert len(offline) == 5 and max(offline) > offline[-1]
    assert start == (max(offline) if keep == "best" else offline[-1])


def test_custom_networks_train_and_are_required_to_load(quick):
    def build_network(inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, 5), nn.LayerNorm(5), nn.Dropout(0.1), nn.Linear(5, outputs))

    networks = Networks(actor=build_network, critic=build_network)
    run = finetune(**quick, networks=networks)
    policy = load_policy(run, "last", networks=networks)
    assert (policy(np.zeros(2)) == policy(np.zeros(2))).all(), "dropout is off when acting"
    assert resume(run, steps=18, networks=networks).summary["env_steps"] == 18
    for call in (load_policy, resume, evaluate):
        with pytest.raises(InputError, match="your own actor network"):
            call(run)


def test_unbounded_actions_and_undeclared_time_limit_are_supported(quick, tmp_path):
    assert (
        finetune(**quick | {"env_kwargs": {"low": [-np.inf] * 2, "high": [np.inf] * 2}}).summary["final_return"] > -50
    )
    data = write_hdf5(tmp_path / "d.h5", **collect_rollout("Constant-v0", 20))
    endless_settings = {"dataset": data, "env": "Endless-v0", "env_kwargs": {"max_episode_steps": 30}}
    assert finetune(**quick | endless_settings | {"out": tmp_path / "endless"}).summary["final_return"] == 30


def test_tensorboard_logs_evaluation_returns(quick):
    run = finetune(**quick | {"logger": "tensorboard", "pretrain_steps": 0})
    (events,) = run.path.glob("logs/*/events*")
    logged = EventAccumulator(str(events)).Reload().Scalars("online/return")
    assert {event.step: event.value for event in logged} == pytest.approx(
        {int(row["step"]): float(row["return"]) for row in read_metrics(run)}
    )


def test_wandb_logs_evaluation_returns_and_no_config(quick, monkeypatch):
    wandb = MagicMock(__spec__=MagicMock())
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr("torchrl.record.loggers.wandb._has_wandb", True)
    run = finetune(**quick | {"logger": "wandb", "pretrain_steps": 0})
    payloads = [call.args[0] for call in wandb.init().log.call_args_list]
    assert [payload["online/return"] for payload in payloads if "online/return" in payload] == [
        float(row["return"]) for row in read_metrics(run)
    ]
    wandb.init().config.update.assert_not_called()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset": "absent.hdf5"}, "absent.hdf5 does not exist"),
        ({"env": None}, "--env"),
        ({"env": "Nowhere-v0"}, "Nowhere"),
        ({"env": "Pendulum-v1"}, r"actions have shape \[2\], but the environment's have \[1\]"),
        ({"env_kwargs": {"as_dict": True}}, "observations have shape"),
        ({"env_kwargs": {"color": "red"}}, "color"),
        ({"env": "CartPole-v1"}, "Discrete"),
        ({"critic_utd": 0}, "critic_utd must be a finite number above zero"),
        ({"actor_utd": -1}, "actor_utd"),
        ({"actor_utd": float("nan")}, "actor_utd"),
        ({"offline_ratio": 2}, "offline_ratio must be between 0 and 1"),
        ({"steps": 1e3}, "steps must be of type int"),
        ({"method": "magic"}, "method must be one of"),
        ({"device": "cuda:99"}, "device cuda:99"),
        ({"pretrained": "."}, "not a run directory"),
        ({"networks": Networks(critic=lambda inputs, outputs: nn.Linear(inputs, 3))}, "critic network must give 1"),
    ],
)
def test_invalid_input_is_rejected_before_any_write(settings, message, quick):
    with pytest.raises(InputError, match=message):
        finetune(**quick | settings)
    assert not quick["out"].exists()


def test_existing_directory_is_never_overwritten(quick):
    quick["out"].mkdir()
    (quick["out"] / "notes.txt").write_text("mine")
    for start in (lambda: finetune(**quick), lambda: collect("random", env="Target-v0", out=quick["out"])):
        with pytest.raises(InputError, match="never overwritten"):
            start()
    assert [path.name for path in quick["out"].iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_kwargs": {"nan_at": 25}, "eval_every": 50}, "environment returned NaN"),
        ({"critic_lr": 1e30, "pretrain_steps": 0}, "diverged"),
    ],
)
def test_nan_ends_the_run_with_its_checkpoint_intact(settings, message, quick):
    with pytest.raises(TrainingError, match=message):
        finetune(**quick | {"steps": 40, "checkpoint_every": 1} | settings)
    assert np.isfinite(load_policy(quick["out"], "last")(np.zeros(2))).all()


@pytest.mark.parametrize("method", ["suf", "rlpd"])
@pytest.mark.parametrize("last_reward", [0, 1e-12])
def test_all_zero_rewards_are_reported_before_training(method, last_reward, quick, caplog, monkeypatch):
    log = collect_rollout(steps=20) | {"rewards": np.append(np.zeros(19), last_reward)}
    messages = []
    monkeypatch.setattr("torchrl_suf.training.loop.run_training", lambda *args: messages.append(caplog.text))
    finetune(**quick | {"dataset": log, "method": method})
    assert ("all 20 rewards in <arrays> are 0" in messages[0]) == (last_reward == 0)
