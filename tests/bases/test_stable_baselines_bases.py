"""A Stable-Baselines3 base gets observations that its `VecNormalize` has normalized."""

from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torchrl.envs import GymWrapper, TransformedEnv

from torchrl_suf import decorate, load_policy
from torchrl_suf.envs import ResidualAction, ResidualActionWrapper, VectorResidualActionWrapper


class OffsetEnv(gym.Env):
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, is_dict=False):
        box = gym.spaces.Box(290, 310, (2,), np.float32)
        self.observation_space = gym.spaces.Dict(force=box, angle=gym.spaces.Box(-1, 1, (3,))) if is_dict else box

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed or 0)
        self.step_count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.step_count += 1
        return self.observation_space.sample(), 0.0, False, self.step_count == 5, {}


def build_model(seed, is_dict=False, algorithm=SAC):
    """Returns the model, and a function that computes its action without `VecNormalize`."""
    keys = {"norm_obs_keys": ["force"]} if is_dict else {}
    normalizer = VecNormalize(DummyVecEnv([partial(OffsetEnv, is_dict)]), clip_obs=1.5, **keys)
    statistics, rng = normalizer.obs_rms["force"] if is_dict else normalizer.obs_rms, np.random.default_rng(seed)
    mean, deviation = rng.uniform(295, 305, 2), rng.uniform(2, 8, 2)
    statistics.mean, statistics.var = mean.copy(), deviation**2
    options = {"seed": seed, "device": "cpu", "policy_kwargs": {"net_arch": [8]}}
    options |= {"buffer_size": 1} if algorithm is SAC else {}
    model = algorithm("MultiInputPolicy" if is_dict else "MlpPolicy", normalizer, **options)

    def compute_expected(observation):
        force = ((np.asarray(observation["force" if is_dict else "observation"]) - mean) / deviation).clip(-1.5, 1.5)
        inputs = {"force": force, "angle": np.asarray(observation["angle"])} if is_dict else force
        return model.policy.predict(inputs, deterministic=True)[0]

    return model, compute_expected


@pytest.mark.parametrize(("seed", "algorithm"), [(0, SAC), (1, PPO)])
@pytest.mark.parametrize("is_dict", [False, True])
@pytest.mark.parametrize("is_method", [False, True])
def test_wrappers_normalize_without_updating_statistics(seed, algorithm, is_dict, is_method):
    model, compute_expected = build_model(seed, is_dict, algorithm)
    base, make_env = model.predict if is_method else model, partial(OffsetEnv, is_dict)
    statistics = model.env.obs_rms["force"] if is_dict else model.env.obs_rms
    initial_statistics = deepcopy(vars(statistics))
    observations = [
        ResidualActionWrapper(make_env(), base).reset(seed=seed)[0],
        VectorResidualActionWrapper(SyncVectorEnv([make_env] * 3), base).reset(seed=seed)[0],
        TransformedEnv(GymWrapper(make_env()), ResidualAction(base)).rollout(3),
    ]
    for observation in observations:
        assert np.asarray(observation["base_action"]) == pytest.approx(compute_expected(observation), abs=1e-6)
    np.testing.assert_equal(vars(statistics), initial_statistics)
    assert model.env.training


def test_loaded_policy_normalizes_observations(tmp_path):
    model, compute_expected = build_model(0)
    run = decorate(model, env=OffsetEnv, steps=8, envs=2, eval_episodes=2, out=tmp_path, compile=False, progress=False)
    observation = np.float32([295, 305])
    for base in (model, model.predict):
        action = load_policy(run, base=base)(observation)
        assert action == pytest.approx(compute_expected({"observation": observation}), abs=1e-5)


def test_model_receives_batches(monkeypatch):
    model, shapes = build_model(0)[0], []
    predict = model.policy.predict
    monkeypatch.setattr(model.policy, "predict", lambda x, *rest: shapes.append(x.shape) or predict(x, *rest))
    env = VectorResidualActionWrapper(SyncVectorEnv([OffsetEnv] * 3), model.predict)
    env.reset(seed=0)
    shapes.clear()
    env.step(np.zeros((3, 1)))
    assert shapes == [(3, 2)]
