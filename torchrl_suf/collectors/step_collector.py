"""Collects training transitions from parallel episodes.

Each episode has its own seed and its actions are recorded, so that it can be checkpointed and restored by replay.
"""

import math
import time
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchrl_suf.core import arrays
from torchrl_suf.core.arrays import Array, Batch, EnvIndices
from torchrl_suf.core.seeds import Stream, derive_seed, preserve_rng_state
from torchrl_suf.core.spaces import Spaces
from torchrl_suf.core.storage import StateDict
from torchrl_suf.errors import EnvironmentFailure
from torchrl_suf.simulation.batched_env import BatchedEnv, StepResult
from torchrl_suf.simulation.episodes import EpisodeResult

Columns = dict[Any, Array]  # by TorchRL's nested keys, with one row per active sub-environment
ActionFunction = Callable[[Array], Array]


class Collector(ABC):
    """Steps a `BatchedEnv` with a policy. An episode is reset only when its first action is needed.

    Attributes:
        env_steps: The number of sub-environment steps, excluding replayed ones.
        replayed_steps: The number of replayed steps since the caller last set it to 0.
        finished: The results of the episodes that ended since the caller last cleared it.
        action_latencies: A histogram of the latency from observation to action, in seconds, with bins 2% wide.
        ended: Whether each sub-environment is waiting for a reset.
        active_indices: The indices of the sub-environments in the latest transitions.
        needs_replay: Set this after other code has used the environments, to restore the unfinished episodes.
    """

    def __init__(self, env: BatchedEnv, seed: int) -> None:
        self.env_steps = 0
        self.replayed_steps = 0
        self.finished: list[EpisodeResult] = []
        self.action_latencies: Counter[float] = Counter()
        self.ended = np.ones(env.count, bool)
        self.needs_replay = False
        self.batched_env, self._seed = env, seed
        self.active_indices = self._env_indices = np.arange(env.count)
        self._episode_indices = np.full(env.count, -1)
        self._returns = np.zeros(env.count)
        self._first_checksums: list[int | None] = [None] * env.count  # of initial observations
        self._saved_checksums: list[int | None] | None = None  # of the latest observations, from a checkpoint
        self._actions: list[list[Array]] = [[] for _ in self._env_indices]
        self._observations: Batch = None
        self._observed_at = 0.0

    def collect_step(self, act: ActionFunction) -> Columns:
        """Collect one transition from each sub-environment that is not waiting for a reset."""
        if self.needs_replay:
            with preserve_rng_state():
                self._replay_episodes()
        if self.ended.any() and self._can_reset():
            self._episode_indices += self.ended
            self._start_episodes(self._env_indices[self.ended])
        self.active_indices = env_indices = self._env_indices[~self.ended]
        columns = self._collect_transitions(act)
        ended = self.ended[env_indices]
        for env_index in env_indices[ended]:
            success, is_assisted = self.batched_env.episode_success[env_index], self.batched_env.is_assisted[env_index]
            self.finished.append(EpisodeResult(float(self._returns[env_index]), float(success), bool(is_assisted)))
        columns["next", "done"] = ended[:, None]
        columns["collector", "traj_ids"] = self._episode_indices[env_indices] * len(self._env_indices) + env_indices
        return columns

    def discard_episodes(self) -> None:
        """Drop the unfinished episodes, so that the next `collect_step` starts new ones."""
        self.ended[:] = True

    def state_dict(self) -> StateDict:
        unfinished = ([] if ended else actions for ended, actions in zip(self.ended, self._actions, strict=True))
        return {
            "env_steps": self.env_steps,
            "finished": list(map(tuple, self.finished)),
            "episodes": self._episode_indices.tolist(),
            "first_checksums": list(self._first_checksums),
            "latest_checksums": self._get_latest_checksums(),
            "actions": [torch.as_tensor(arrays.stack(actions)) if actions else [] for actions in unfinished],
        }

    def load_state_dict(self, state: StateDict) -> None:
        self.env_steps, self._episode_indices[:] = state["env_steps"], state["episodes"]
        self.finished = [EpisodeResult(*result) for result in state["finished"]]
        unknown = [None] * len(self._env_indices)  # format 1 has no checksums
        self._first_checksums = list(state.get("first_checksums", unknown))
        self._saved_checksums = state.get("latest_checksums", unknown)
        self._actions = [[action.numpy() for action in actions] for actions in state["actions"]]
        self.ended[:] = [not actions for actions in self._actions]
        self.needs_replay = True

    @abstractmethod
    def _collect_transitions(self, act: ActionFunction) -> Columns: ...

    def _can_reset(self) -> bool:
        return True

    def _start_episodes(self, env_indices: EnvIndices) -> None:
        seeds = [derive_seed(self._seed, Stream.COLLECTION, i, int(self._episode_indices[i])) for i in env_indices]
        observations = self.batched_env.reset(env_indices, seeds)
        self._observed_at = time.perf_counter()
        if self._observations is None:
            self._observations = arrays.take(observations, np.zeros_like(self._env_indices))
        arrays.put(self._observations, env_indices, observations)
        self._returns[env_indices], self.ended[env_indices] = 0, False
        for env_index in env_indices:
            self._actions[env_index], self._first_checksums[env_index] = [], self._compute_checksum(env_index)

    def _step(self, env_indices: EnvIndices, actions: Array) -> StepResult:
        self.action_latencies[1.02 ** math.ceil(math.log(time.perf_counter() - self._observed_at + 1e-9, 1.02))] += 1
        result = self._advance(env_indices, actions)
        self.env_steps += len(env_indices)
        return result

    def _advance(self, env_indices: EnvIndices, actions: Array) -> StepResult:
        result = self.batched_env.step(env_indices, actions)
        self._observed_at = time.perf_counter()
        self._returns[env_indices] += result.rewards
        self.ended[env_indices] = result.terminated | result.truncated
        arrays.put(self._observations, env_indices, result.observations)
        for env_index, action in zip(env_indices, actions, strict=True):
            self._actions[env_index].append(action)
        return result

    def _replay_episodes(self) -> None:
        """Restore the unfinished episodes by replaying their actions, aligned to finish on the same step.

        An episode whose observations differ from the recorded checksums stays truncated at its last stored transition.
        """
        recorded, first_checksums = list(self._actions), list(self._first_checksums)
        latest_checksums = self._get_latest_checksums()
        self.needs_replay, self._saved_checksums = False, None
        self.batched_env.invalidate_episodes()
        lengths = np.where(self.ended, 0, list(map(len, recorded)))
        for remaining in range(int(lengths.max()), 0, -1):
            if len(env_indices := self._env_indices[lengths == remaining]):
                self._start_episodes(env_indices)
                self._end_diverged(env_indices, first_checksums)
            if len(env_indices := self._env_indices[(lengths >= remaining) & ~self.ended]):
                self.replayed_steps += len(env_indices)
                actions = arrays.stack([arrays.to_numpy(recorded[i][-remaining]) for i in env_indices])
                self._on_replayed_step(env_indices, self._advance(env_indices, actions))
        self._end_diverged(self._env_indices[~self.ended], latest_checksums)

    def _end_diverged(self, env_indices: EnvIndices, expected_checksums: list[int | None]) -> None:
        for env_index in env_indices:
            self.ended[env_index] = expected_checksums[env_index] not in (None, self._compute_checksum(env_index))

    def _get_latest_checksums(self) -> list[int | None]:
        if self._saved_checksums is not None:
            return self._saved_checksums
        return [None if self.ended[i] else self._compute_checksum(i) for i in self._env_indices.tolist()]

    def _compute_checksum(self, env_index: int) -> int:
        leaves: list[Array] = []
        arrays.map_leaves(leaves.append, self._observations)
        # Summed, because a dict's entries may come in any order.
        return sum(zlib.crc32(arrays.to_numpy(leaf[env_index]).tobytes()) for leaf in leaves)

    def _on_replayed_step(self, env_indices: EnvIndices, result: StepResult) -> None:  # noqa: B027
        """Update a subclass's state after a replayed step."""


class StepCollector(Collector):
    """Collects one transition per step, with flat observations and actions in the environment's units."""

    def __init__(self, env: BatchedEnv, seed: int, spaces: Spaces) -> None:
        super().__init__(env, seed)
        self._spaces = spaces

    def _collect_transitions(self, act: ActionFunction) -> Columns:
        observations = require_finite(self._spaces.flatten(self._observations))
        result = self._step(self._env_indices, self._spaces.unflatten_action(act(observations)))
        return {
            "observation": observations,
            "action": arrays.as_float32(result.actions).reshape(len(observations), -1),
            ("next", "observation"): self._spaces.flatten(result.observations),
            ("next", "reward"): arrays.as_float32(result.rewards[:, None]),
            ("next", "terminated"): result.terminated[:, None],
        }

    def _advance(self, env_indices: EnvIndices, actions: Array) -> StepResult:
        result = super()._advance(env_indices, actions)
        arrays.map_leaves(require_finite, result.observations)
        return result


def require_finite(observations: Array) -> Array:
    """Return `observations`, or raise `EnvironmentFailure` if they contain NaN or infinity."""
    if not arrays.get_array_namespace(observations).isfinite(observations).all():
        raise EnvironmentFailure("the environment returned NaN or infinity in its observation")
    return observations
