"""Tests each way to specify an environment, and training without one."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from builders import DEVICES, read_collected
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformObservation
from outcomes import serialize_run_state
from residual_toys import biased_reach
from torchrl.envs import GymWrapper, SerialEnv, StepCounter, TransformedEnv
from toys import Filtered, Target, collect_rollout, make_target

from torchrl_suf import collect, decorate, evaluate, finetune, imitate, load_dataset, load_policy, resume
from torchrl_suf.core.storage import load_state
from torchrl_suf.envs import ResidualAction, ResidualActionWrapper, VectorResidualActionWrapper
from torchrl_suf.errors import InputError, TrainingError

ENV_KWARGS = {"ends_at_random": True}
make_env = partial(make_target, **ENV_KWARGS)


def make_copying_env():
    return TransformObservation(make_env(), np.copy, None)


def make_vector_env(mode=AutoresetMode.NEXT_STEP, factory=make_env):
    return SyncVectorEnv([factory] * 3, autoreset_mode=mode, copy=False)


def load_results(run):
    return read_collected(run).to_dict(), load_policy(run, "last").module.state_dict()


@pytest.mark.parametrize(
    ("envs", "env"),
    [
        (1, lambda: {"env": "toys:make_target", "env_kwargs": ENV_KWARGS}),
        (3, lambda: {"env": make_env, "envs": 3}),
        (1, lambda: {"env": make_env()}),
        (3, lambda: {"env": make_vector_env(AutoresetMode.NEXT_STEP)}),
        (3, lambda: {"env": make_vector_env(AutoresetMode.DISABLED)}),
        (3, lambda: {"env": make_vector_env(AutoresetMode.SAME_STEP)}),
        (3, lambda: {"env": gym.vector.AsyncVectorEnv([make_copying_env] * 3, autoreset_mode=AutoresetMode.SAME_STEP)}),
        (3, lambda: {"env": make_vector_env}),
        (3, lambda: {"env": gym.vector.AsyncVectorEnv([make_env] * 3)}),
    ],
)
@pytest.mark.slow
def test_env_instances_and_factories_train_identically_to_id(envs, env, quick, tmp_path):
    """A single instance also runs the evaluations, which interrupt its training episodes."""
    settings = quick | {"steps": 45, "critic_utd": 0.2, "eval_every": 12}
    by_id = finetune(**settings | {"env_kwargs": ENV_KWARGS, "envs": envs, "out": tmp_path / "by id"})
    run = finetune(**settings | env())
    torch.testing.assert_close(load_results(run), load_results(by_id), rtol=0, atol=0)
    assert run.summary["final_return"] == pytest.approx(by_id.summary["final_return"], rel=1e-5)


def test_overwritten_final_observation_raises(quick):
    env = gym.vector.AsyncVectorEnv([make_target] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    with pytest.raises(TrainingError, match="overwrote final_obs"):
        finetune(**quick | {"env": env})


@pytest.mark.parametrize("env_count", [1, 3])
def test_torchrl_env_yields_consistent_transitions(env_count, quick):
    env = GymWrapper(make_env()) if env_count == 1 else SerialEnv(3, lambda: GymWrapper(make_env()))
    env = TransformedEnv(env, StepCounter(4))
    run = finetune(**quick | {"env": env, "steps": 60, "critic_utd": 0.2, "eval_every": 99})
    data = read_collected(run).reshape(-1, env_count)
    torch.testing.assert_close(data["next", "reward"], -(data["action"] - data["observation"]).square().sum(-1, True))
    done = data["next", "done"][..., 0]
    assert torch.equal((data["next", "observation"][:-1] != data["observation"][1:]).any(-1), done[:-1])
    assert data["collector", "traj_ids"].unique(return_counts=True)[1].max() == 4
    assert 0 < data["next", "terminated"].sum() < done.sum()
    assert not env.is_closed


@pytest.mark.parametrize("env", [lambda: gym.make("Reach-v0"), lambda: gym.make_vec("Reach-v0", 2, "sync")])
def test_decorate_with_instance_matches_id(env, tmp_path):
    settings = {
        "steps": 200,
        "warmup": 64,
        "horizon": 100,
        "eval_every": 64,
        "eval_episodes": 2,
        "hidden": (8,),
        "batch_size": 8,
        "compile": False,
    }
    run = decorate(biased_reach, env=(instance := env()), out=tmp_path / "a", **settings)
    by_id = decorate(
        biased_reach, env="Reach-v0", envs=getattr(instance, "num_envs", 1), out=tmp_path / "b", **settings
    )
    assert (read_collected(run) == read_collected(by_id)).all()


def test_python_env_must_be_passed_again_to_later_commands(quick, tmp_path):
    run = finetune(**quick | {"env": make_env(), "dataset": collect_rollout(), "steps": 6})
    for call in (resume, evaluate):
        with pytest.raises(InputError, match="pass it again"):
            call(run)
    longer = finetune(**quick | {"env": make_env(), "out": tmp_path / "longer"})
    assert serialize_run_state(resume(run, steps=12, env=make_env())) == serialize_run_state(longer)
    assert evaluate(run, env=make_vector_env(), episodes=5) == pytest.approx(
        evaluate(run, env=make_env, episodes=5), rel=1e-5
    )
    assert (
        load_dataset(collect(run, env=make_vector_env(), episodes=4, out=tmp_path / "data"))["next", "done"].sum() == 4
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": Target(), "envs": 4}, "conflicts with the environment.s fixed num_envs"),
        ({"env": Target(), "env_kwargs": ENV_KWARGS}, "cannot be applied to an environment instance"),
        ({"env": make_vector_env(), "physical": True}, "one environment, but this one has 3"),
        ({"env": lambda env=Target(): env}, "the same environment every time"),  # noqa: B008
        ({"env": 7}, "env must be"),
        ({"env": "builtins:dict"}, "gave a dict"),
        ({"env": "toys:absent"}, "module:factory"),
        ({"env": "absent:make"}, "No module named 'absent'"),
        ({"action_low": [-1]}, "has its own bounds"),
    ],
)
def test_invalid_env_raises_before_creating_output(settings, message, quick):
    with pytest.raises(InputError, match=message):
        finetune(**quick | settings)
    assert not quick["out"].exists()


def test_vector_env_that_ignores_reset_mask_is_rejected(quick):
    class MaskIgnoringEnv(gym.vector.VectorEnv):
        def __init__(self):
            self.inner = make_vector_env()
            self.step, self.num_envs = self.inner.step, 3
            self.single_observation_space, self.single_action_space = Target().observation_space, Target().action_space

        def reset(self, *, seed=None, options=None):
            return self.inner.reset(seed=seed)

    with pytest.raises(InputError, match=r"MaskIgnoringEnv ignores.*reset_mask"):
        finetune(**quick | {"env": MaskIgnoringEnv()})
    assert not quick["out"].exists()


def test_run_config_cannot_call_untrusted_function(quick, tmp_path):
    run, directory = finetune(**quick), tmp_path / "made"
    config = json.loads(run.config.read_text()) | {"env": "os:mkdir", "env_kwargs": {"path": str(directory)}}
    run.config.write_text(json.dumps(config))
    for call in (
        resume,
        evaluate,
        lambda run: finetune(pretrained=run, out=tmp_path / "b"),
        lambda run: decorate(run, out=tmp_path / "c"),
    ):
        with pytest.raises(InputError, match="give --env os:mkdir"):
            call(run)
    assert not directory.exists()


@pytest.mark.parametrize(
    "env",
    [lambda: Filtered(make_env()), lambda: make_vector_env(AutoresetMode.SAME_STEP, lambda: Filtered(make_env()))],
)
def test_executed_action_is_stored_by_finetune_and_collect(env, quick, tmp_path):
    run = finetune(**quick | {"env": env(), "steps": 90, "critic_utd": 0.1})
    for data in (
        load_dataset(run),
        load_dataset(collect(run, env=env(), episodes=9, explore=True, out=tmp_path / "data")),
    ):
        assert data["action"][:, 0].max() == Filtered.LIMIT > data["action"][:, 0].min()
        error = (data["action"] - data["observation"]).square().sum(1, keepdim=True)
        torch.testing.assert_close(data["next", "reward"], -error)


def test_stored_residual_reproduces_executed_action(tmp_path):
    def base(observation):
        return np.float32([0.5, 0.0])

    settings = {"steps": 40, "bound": 0.25, "reward": "env", "horizon": 0, "eval_episodes": 0, "compile": False}
    data = read_collected(decorate(base, method="policy-decorator", env=Filtered(make_env()), out=tmp_path, **settings))
    error = (data["base_action"] + 0.25 * data["action"] - data["observation"]).square().sum(1, keepdim=True)
    torch.testing.assert_close(data["next", "reward"], -error)

    residual, expected = np.float32([1, -1]), [(Filtered.LIMIT - 0.5) / 0.25, -1]
    (single := ResidualActionWrapper(Filtered(make_env()), base, 0.25)).reset()
    assert single.step(residual)[-1]["residual"].tolist() == expected
    (
        vectorized := VectorResidualActionWrapper(make_vector_env(factory=lambda: Filtered(make_env())), base, 0.25)
    ).reset()
    assert vectorized.step(np.float32([residual] * 3))[-1]["residual"].tolist() == [expected] * 3
    env = TransformedEnv(
        GymWrapper(Filtered(make_env(), always_reports=True)).auto_register_info_dict(), ResidualAction(base, 0.25)
    )
    assert env.step(env.reset().set("action", torch.tensor(residual)))["next", "residual"].tolist() == expected


def test_pretraining_without_env_continues_online(quick, tmp_path):
    bounds = {"action_low": [-1], "action_high": [1, 1]}
    offline = finetune(
        **quick | bounds | {"env": None, "steps": None, "eval_episodes": None, "out": tmp_path / "offline"}
    )
    assert (offline.summary["critic_updates"], offline.summary["evaluation_steps"]) == (8, 0)
    continued = finetune(**quick | {"dataset": (), "pretrained": offline})
    torch.testing.assert_close(
        load_results(continued), load_results(finetune(**quick | {"out": tmp_path / "whole"})), rtol=0, atol=0
    )
    assert load_policy(resume(offline))(np.ones(2)) == pytest.approx(
        load_policy(continued, "last")(np.ones(2)), abs=0.01
    )
    with pytest.raises(InputError, match="--pretrained"):
        resume(offline, steps=5)


def test_actions_are_bounded_by_dataset_offline_and_by_env_online(quick, tmp_path):
    log = collect_rollout(act=lambda observation: np.float32(observation / 2))
    clone = imitate(log, out=tmp_path / "clone", steps=200, width=32, compile=False, progress=False)
    assert load_policy(clone)(np.float32([0.4, -0.6])) == pytest.approx([0.2, -0.3], abs=0.05)
    assert np.abs(load_policy(clone)(np.float32([90, -90]))).max() <= np.abs(log["actions"]).max()
    narrow_env = {"env": "Target-v0", "env_kwargs": {"low": [-0.4] * 2, "high": [0.4] * 2}}  # it asserts the bounds
    assert evaluate(clone, episodes=5, **narrow_env)["episode_length"] == 10
    decorated = decorate(clone, out=tmp_path / "decorated", steps=16, eval_episodes=1, compile=False, **narrow_env)
    assert decorated.summary["env_steps"] == 16
    offline = finetune(log, out=tmp_path / "offline", hidden=(16,), pretrain_steps=300, actor_lr=0.01, compile=False)
    online = finetune(**quick | narrow_env | {"dataset": (), "pretrained": offline, "steps": 60, "critic_utd": 0.1})
    assert read_collected(online)["action"].max() == pytest.approx(0.4)


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("shape", [(1,), (6,), (4, 7)])
def test_target_entropy_is_negative_action_size(shape, envs, quick):
    def make_shaped_env():
        return gym.wrappers.TransformAction(
            make_env(), lambda action: np.zeros(2, np.float32), gym.spaces.Box(-1, 1, shape)
        )

    log = collect_rollout(steps=20) | {"actions": np.zeros((20, *shape))}
    run = finetune(**quick | {"dataset": log, "env": make_shaped_env, "envs": envs, "steps": 3, "pretrain_steps": 0})
    assert load_state(run.checkpoint)["phase"]["loss"]["_target_entropy"] == -np.prod(shape)


def test_noiseless_collected_actions_match_loaded_policy(quick, monkeypatch):
    """Also checks that the normalization is unchanged since pretraining."""
    monkeypatch.setattr(torch, "randn", torch.zeros)
    bounds = {"low": [0, -3], "high": [1, 5]}
    run = finetune(
        **quick | {"dataset": collect_rollout(**bounds), "env_kwargs": bounds, "backbone": "td3bc", "actor_utd": 0.01}
    )
    data = load_dataset(run)
    torch.testing.assert_close(load_policy(run, "last")(data["observation"]), data["action"])
    torch.testing.assert_close(
        load_policy(run, "last").module.scaling.state_dict(), load_state(run.pretraining)["scaling"]
    )


class _TorchSeedingWrapper(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        torch.manual_seed(0)
        return super().reset(seed=seed, options=options)


@pytest.mark.parametrize("device", DEVICES)
def test_env_that_seeds_torch_does_not_repeat_exploration_noise(device, quick):
    warmup_only = {"steps": 30, "warmup_steps": 1000, "device": device, "eval_every": 1000}
    env = lambda: _TorchSeedingWrapper(make_target())  # noqa: E731
    run = finetune(**quick | warmup_only | {"env": env})
    assert len(read_collected(run)["action"].unique(dim=0)) == 30
