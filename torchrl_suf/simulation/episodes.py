"""Runs complete episodes, each from its own seed, and summarizes them."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from torchrl_suf.core.arrays import Array, Batch, EnvIndices, map_leaves, take, to_numpy
from torchrl_suf.core.signals import raise_if_stop_requested
from torchrl_suf.core.spaces import get_single_spaces
from torchrl_suf.errors import EnvironmentFailure
from torchrl_suf.simulation.batched_env import BatchedEnv
from torchrl_suf.simulation.env_factory import EnvConfig

MAX_PARALLEL_EPISODES = 16  # the batch size of one policy call
MAX_EPISODE_STEPS = 100_000  # per episode, if the environment declares no time limit


class Agent(Protocol):
    """The interface that `EpisodeRunner` requires of a policy."""

    def reset(self) -> None:
        """Prepare for a new batch of episodes, which all start together."""

    def act(self, observations: Batch, env_indices: EnvIndices) -> Array:
        """Return the actions for the unfinished episodes at `env_indices`."""


@dataclass(frozen=True)
class StatelessAgent:
    """Adapts a function to the `Agent` protocol."""

    act: Callable[[Batch, EnvIndices], Array]

    def reset(self) -> None:
        """Do nothing, because there is no state."""


class EpisodeResult(NamedTuple):
    """The return and the success of one episode."""

    episode_return: float
    success: float  # 1, 0, or NaN if not reported
    is_assisted: bool = False  # an operator intervened

    @property
    def is_unassisted_success(self) -> bool:
        """Whether the episode succeeded without an intervention."""
        return self.success == 1 and not self.is_assisted


@dataclass
class Episode:
    """One episode. `observations`, `actions` and `step_successes` are filled only if it is recorded."""

    seed: int
    observations: list[Batch] = field(default_factory=list)
    actions: list[np.ndarray] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminated: bool = False
    truncated: bool = False
    success: bool | None = None  # `None` if not reported
    is_assisted: bool = False
    step_successes: list[bool] = field(default_factory=list)  # all false if the episode failed

    @property
    def result(self) -> EpisodeResult:
        return EpisodeResult(sum(self.rewards), np.nan if self.success is None else self.success, self.is_assisted)


class EpisodeRunner:
    """Runs episodes in parallel, reusing its environments across calls. The caller must close it."""

    def __init__(self, config: EnvConfig, episode_count: int = MAX_PARALLEL_EPISODES) -> None:
        self.batched_env = BatchedEnv.create(config, min(episode_count, MAX_PARALLEL_EPISODES))

    def close(self) -> None:
        self.batched_env.close()

    def run_episodes(self, agent: Agent, seeds: Sequence[int], record: bool = False) -> Iterator[Episode]:
        """Yield one episode per seed, in order. On an exception, yield the finished episodes and then re-raise."""
        group_size = getattr(agent, "max_parallel_episodes", None) or self.batched_env.count
        for start in range(0, len(seeds), group_size):
            episodes = [Episode(seed) for seed in seeds[start : start + group_size]]
            try:
                self._run_parallel_episodes(agent, episodes, record)
            except (Exception, KeyboardInterrupt):
                yield from (episode for episode in episodes if episode.terminated or episode.truncated)
                raise
            yield from episodes

    def _run_parallel_episodes(self, agent: Agent, episodes: list[Episode], record: bool) -> None:
        env, env_indices = self.batched_env, np.arange(len(episodes))
        raise_if_stop_requested()
        env.invalidate_episodes()
        observations = env.reset(env_indices, [episode.seed for episode in episodes])
        if record:
            for env_index, episode in enumerate(episodes):
                episode.observations.append(_copy_item(observations, env_index))
        agent.reset()
        while len(env_indices):
            actions = agent.act(observations, env_indices)
            raise_if_stop_requested()
            observations, rewards, terminated, truncated, success, actions = env.step(env_indices, actions)
            for i, episode in enumerate(episodes[index] for index in env_indices):
                episode.rewards.append(float(rewards[i]))
                if record:
                    episode.actions.append(_copy_item(actions, i))
                    episode.observations.append(_copy_item(observations, i))
                    episode.step_successes.append(bool(success[i] == 1))
            if (ended := terminated | truncated).any():
                for i in np.flatnonzero(ended).tolist():
                    self._finish_episode(episodes[env_indices[i]], int(env_indices[i]), terminated[i], truncated[i])
                env_indices, observations = env_indices[~ended], take(observations, ~ended)
            if len(env_indices) and not env.time_limit and len(episodes[env_indices[0]].rewards) >= MAX_EPISODE_STEPS:
                raise EnvironmentFailure(
                    f"an episode has not ended in {MAX_EPISODE_STEPS:,} steps, and the environment declares no "
                    """time limit: give one, of any size, with --env-kwargs '{"max_episode_steps": N}'"""
                )

    def _finish_episode(self, episode: Episode, env_index: int, terminated: bool, truncated: bool) -> None:
        success = self.batched_env.episode_success[env_index]
        episode.success = None if np.isnan(success) else bool(success)
        episode.is_assisted = bool(self.batched_env.is_assisted[env_index])
        if not episode.success:  # a goal that was reached and then lost must not be read as a success
            episode.step_successes = [False] * len(episode.step_successes)
        episode.terminated, episode.truncated = bool(terminated), bool(truncated)


def _copy_item(batch: Batch, index: int) -> Batch:
    return map_leaves(lambda leaf: to_numpy(leaf[index]).copy(), batch)


def create_random_policy(config: EnvConfig, seed: int) -> Agent:
    """Return an agent that samples from the action space."""
    with config.open() as env:
        space = deepcopy(get_single_spaces(env)[1])
    space.seed(seed)
    return StatelessAgent(lambda observations, env_indices: np.stack([space.sample() for _ in env_indices]))


def summarize_episodes(episodes: Sequence[Episode]) -> dict[str, float]:
    """Return the metrics of `summarize_results`, the standard deviation of the returns and the mean length."""
    if not episodes:
        return {}
    results, lengths = [episode.result for episode in episodes], [len(episode.rewards) for episode in episodes]
    scores, return_std = summarize_results(results), float(np.std([result.episode_return for result in results]))
    return {"return": scores["return"], "return_std": return_std, "episode_length": float(np.mean(lengths))} | scores


def summarize_results(results: Sequence[EpisodeResult]) -> dict[str, float]:
    """Return the mean return, the unassisted success rate if reported, and the intervention rate if nonzero."""
    returns, success, is_assisted = np.array(results, float).T
    scores = {"return": returns.mean()}
    if not np.isnan(success).all():
        scores["success"] = np.mean([result.is_unassisted_success for result in results])
    if is_assisted.any():
        scores["assisted"] = is_assisted.mean()
    return {name: float(value) for name, value in scores.items()}
