"""Tests that vector environments and their wrappers preserve the episodes and time limits of sub-environments."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import vector
from rigs import Rig

from torchrl_suf import collect, inspect
from torchrl_suf.collectors.step_collector import StepCollector
from torchrl_suf.core.spaces import Spaces
from torchrl_suf.errors import TrainingError
from torchrl_suf.simulation.batched_env import BatchedEnv
from torchrl_suf.simulation.env_factory import EnvConfig
from torchrl_suf.simulation.episodes import EpisodeRunner, StatelessAgent

ZERO_AGENT = StatelessAgent(lambda observations, env_indices: np.zeros((len(env_indices), 1), np.float32))
WRAPPERS = [
    vector.RecordEpisodeStatistics,
    vector.NormalizeObservation,
    vector.DictInfoToList,
    vector.ClipAction,
    vector.FlattenObservation,
    vector.NumpyToTorch,
    lambda env: vector.DictInfoToList(vector.RecordEpisodeStatistics(vector.NormalizeObservation(env))),
]


def collect_results(env):
    collector = StepCollector(BatchedEnv.create(EnvConfig("vector", env_object=env), 2), 0, Spaces.from_env(env))
    for _ in range(10):
        collector.collect_step(lambda observations: np.ones((2, 1), np.float32))
    return [result[:2] for result in collector.finished]


@pytest.mark.parametrize(
    ("mode", "wrapper"),
    [(AutoresetMode.NEXT_STEP, wrapper) for wrapper in WRAPPERS]
    + [(mode, wrapper) for mode in (AutoresetMode.SAME_STEP, AutoresetMode.DISABLED) for wrapper in WRAPPERS[2:4]],
)
def test_gymnasium_vector_wrappers_preserve_returns_and_success(mode, wrapper):
    factories = [partial(Rig, length, get_info=lambda env: {"success": env.step_index == 5}) for length in (3, 5)]
    results = collect_results(wrapper(SyncVectorEnv(factories, autoreset_mode=mode)))
    assert results == [(3, 0), (5, 1), (3, 0), (3, 0), (5, 1)]


class ManiSkillStyleEnv(VectorEnv):
    """Sub-environment 0 succeeds at step 3, and 1 at step 5. Each is reset within that step."""

    num_envs = 2
    single_observation_space, single_action_space = Rig.observation_space, Rig.action_space

    def __init__(self):
        self.metadata, self.step_counts = {"autoreset_mode": AutoresetMode.SAME_STEP}, torch.zeros(2)

    def reset(self, *, seed=None, options=None):
        self.step_counts[(options or {}).get("env_idx", slice(None))] = 0
        return self.step_counts[:, None].clone(), {"success": torch.zeros(2, dtype=torch.bool)}

    def step(self, actions):
        self.step_counts += 1
        success = self.step_counts == torch.tensor([3, 5])
        observations, infos = self.step_counts[:, None].clone(), {"success": success}
        if success.any():
            final = {"final_observation": observations, "final_info": infos, "_final_info": success}
            observations, infos = self.reset(options={"env_idx": success.nonzero()[:, 0]})
            infos |= final
        return observations, torch.ones(2), success, torch.zeros(2, dtype=torch.bool), infos


def test_maniskill_style_autoreset_preserves_final_observation_and_success():
    with closing(EpisodeRunner(EnvConfig("vector", env_object=ManiSkillStyleEnv()))) as runner:
        episodes = runner.run_episodes(ZERO_AGENT, [0, 1], record=True)
        assert [(episode.success, episode.observations[-1].item()) for episode in episodes] == [(True, 3), (True, 5)]
    assert collect_results(ManiSkillStyleEnv()) == [(3, 1), (5, 1), (3, 1), (3, 1), (5, 1)]


@pytest.mark.parametrize("limit", [7, 260])
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_vector_env_time_limit_overrides_registered_limit(mode, limit, tmp_path):
    with closing(gym.make_vec("Pendulum-v1", 2, mode, max_episode_steps=limit)) as env:
        assert EnvConfig("vector", env_object=env).read_metadata().time_limit == limit
        assert inspect(collect("random", env=env, episodes=2, out=tmp_path))["min_length"] == limit


@pytest.mark.parametrize(
    ("env", "env_kwargs", "expected"),
    [
        (Rig(length=10_400), {}, 10_400),
        (Rig(), {"max_episode_steps": 4}, 4),
        (Rig, {"max_episode_steps": 4}, 4),
        (gym.wrappers.TimeLimit(gym.wrappers.TimeLimit(Rig(), 3), 6), {}, 3),
    ],
)
def test_episode_ends_at_configured_time_limit(env, env_kwargs, expected, tmp_path):
    directory = collect("random", env=env, env_kwargs=env_kwargs, episodes=1, out=tmp_path)
    assert inspect(directory)["max_length"] == expected


def test_nonterminating_episode_raises_without_time_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("torchrl_suf.simulation.episodes.MAX_EPISODE_STEPS", 50)
    with pytest.raises(TrainingError, match="max_episode_steps"):
        collect("random", env="Endless-v0", episodes=1, out=tmp_path)
    directory = collect("random", env="Endless-v0", env_kwargs={"max_episode_steps": 60}, episodes=1, out=tmp_path)
    assert inspect(directory)["max_length"] == 60


@pytest.mark.parametrize("env_id", ["FetchPush-v4", "FrankaKitchen-v1", "HandReach-v3"])
def test_gymnasium_robotics_tasks_run(env_id, tmp_path):
    directory = collect("random", env=env_id, env_kwargs={"max_episode_steps": 3}, episodes=1, out=tmp_path)
    assert inspect(directory)["transitions"] == 3
