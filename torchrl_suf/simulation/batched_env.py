"""One interface to separate, vectorized and GPU-batched environments that resets or steps any subset of them."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from torchrl_suf.core import arrays
from torchrl_suf.core.arrays import Array, Batch, EnvIndices
from torchrl_suf.core.seeds import preserve_rng_state
from torchrl_suf.core.signals import raise_if_stop_requested
from torchrl_suf.core.spaces import Shapes, Spaces
from torchrl_suf.errors import EnvironmentFailure, TrainingError, format_exception
from torchrl_suf.simulation.env_factory import EnvConfig
from torchrl_suf.simulation.infos import EXECUTED_ACTION_KEY, INTERVENTION_KEY, Info, split_infos
from torchrl_suf.simulation.partial_resets import are_equal, reset_sub_environments
from torchrl_suf.simulation.time_limits import get_time_limit

logger = logging.getLogger(__name__)

LONG_EPISODE_STEPS = 10_000


class StepResult(NamedTuple):
    """The result of `BatchedEnv.step`, with one entry per stepped sub-environment."""

    observations: Batch
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    success: np.ndarray  # at this step: 1, 0, or NaN if not reported
    actions: Array  # the input array itself, unless `info` reports different executed actions


type _RawStep = tuple[Batch, np.ndarray, np.ndarray, np.ndarray, list[Info]]  # in the order of Gymnasium's `step`


class BatchedEnv(ABC):
    """A batch of sub-environments. One that is omitted from a step must be reset before it is stepped again.

    Attributes:
        count: The number of sub-environments.
        time_limit: The step count at which episodes are truncated, or `None`.
        close: Closes the environments that this object created.
        episode_success: Each current episode's success if it ended now: 1, 0, or NaN if not yet reported.
        is_assisted: Whether an operator has intervened in each current episode.
        step_count: The number of sub-environment steps requested, including failed ones.
        success_key: The `info` key under which success was found.
        info_keys: All `info` keys seen so far.
    """

    def __init__(self, config: EnvConfig, env: gym.Env | VectorEnv, count: int, exit_stack: ExitStack) -> None:
        self._observation_shapes = Spaces.from_env(env).observation_shapes
        self.time_limit = config.requested_time_limit or get_time_limit(env) or config.default_time_limit
        self.count, self.close = count, exit_stack.pop_all().close
        self.episode_success, self.is_assisted = np.full(count, np.nan), np.zeros(count, bool)
        self.step_count = 0
        self.success_key: str | None = None
        self.info_keys: set[str] = set()
        self._config, self._env = config, env
        self._episode_steps = np.zeros(count, int)

    @staticmethod
    def create(config: EnvConfig, count: int) -> BatchedEnv:
        """Create `count` sub-environments. A vector environment or a shared instance keeps its own `num_envs`."""
        if config.is_batched:
            config = config.with_kwargs(num_envs=max(count, 2))  # 1 would select ManiSkill's CPU backend
        with ExitStack() as exit_stack:
            env = exit_stack.enter_context(config.open())
            env_count = getattr(env.unwrapped, "num_envs", 1)
            if isinstance(env, VectorEnv):
                return _VectorizedEnvs(config, env, env_count, exit_stack)
            if env_count > 1:
                count = env_count if config.is_shared_instance else min(env_count, count)
                return _TensorEnvs(config, env, count, exit_stack)
            return _SeparateEnvs(config, env, 1 if config.is_shared_instance else max(count, 1), exit_stack)

    @property
    def uses_last_step_success(self) -> bool:
        """Whether an episode's success is read at its last step, instead of at any step."""
        return self._config.success.uses_last_step(self.success_key)

    def reset(self, env_indices: EnvIndices, seeds: Sequence[int]) -> Batch:
        """Reset the sub-environments at `env_indices` with `seeds`, and return their observations."""
        if self._config.physical:
            raise_if_stop_requested()
        self._episode_steps[env_indices], self.is_assisted[env_indices] = 0, False
        self.episode_success[env_indices] = np.nan
        try:
            with preserve_rng_state():  # some environments, such as TorchRL's, seed torch's global RNG
                observations = self._reset(env_indices, seeds)
            _require_shapes(observations, self._observation_shapes)
        except Exception as error:
            self._raise_failure("reset", error)
        return observations

    def step(self, env_indices: EnvIndices, actions: Array) -> StepResult:
        """Step the sub-environments at `env_indices`.

        Raises:
            TrainingError: `actions` is not finite.
            EnvironmentFailure: The environment raised, or returned a wrong shape or a non-finite value.
        """
        if not arrays.get_array_namespace(actions).isfinite(actions).all():
            raise TrainingError("the policy's action is NaN: it has diverged, or the environment returned NaN")
        if self._config.physical:
            raise_if_stop_requested()
        self.step_count += len(env_indices)
        try:
            observations, rewards, terminated, truncated, infos = self._step(env_indices, actions)
            _require_shapes(observations, self._observation_shapes)
            success, executed = self._read_infos(env_indices, infos, actions)
        except Exception as error:
            self._raise_failure("step", error)
        if not np.isfinite(rewards).all():
            raise EnvironmentFailure("the environment returned NaN or infinity as its reward")
        if executed is not actions and not arrays.get_array_namespace(actions).isfinite(executed).all():
            raise EnvironmentFailure(f"the environment returned NaN or infinity as its {EXECUTED_ACTION_KEY}")
        self._episode_steps[env_indices] += 1
        if self._config.ends_on_success and not self.uses_last_step_success:
            terminated = terminated | (success == 1)
        if self.time_limit:
            truncated = truncated | (self._episode_steps[env_indices] >= self.time_limit)
        elif self._config.physical and self._episode_steps[0] == LONG_EPISODE_STEPS:
            hint = """if it never ends, pass --env-kwargs '{"max_episode_steps": N}'"""
            logger.warning("an episode has lasted %d steps, and updates wait for its end: %s", LONG_EPISODE_STEPS, hint)
        return StepResult(observations, rewards, terminated, truncated, success, executed)

    def invalidate_episodes(self) -> None:  # noqa: B027
        """Discard cached episode state. Call this before `reset` if other code has used the same instance."""

    @abstractmethod
    def _reset(self, env_indices: EnvIndices, seeds: Sequence[int]) -> Batch: ...

    @abstractmethod
    def _step(self, env_indices: EnvIndices, actions: Array) -> _RawStep: ...

    def _read_infos(self, env_indices: EnvIndices, infos: list[Info], actions: Array) -> tuple[np.ndarray, Array]:
        """Update the episode flags, and return the per-step success and the executed actions."""
        success, executed, keys = np.full(len(env_indices), np.nan), actions, self._config.success.keys
        for index, info in enumerate(infos):
            for key in keys:
                if (value := info.get(key)) is not None:
                    self.success_key, success[index] = key, bool(value)
                    break
            if info.get(INTERVENTION_KEY):
                self.is_assisted[env_indices[index]] = True
            if info.get(EXECUTED_ACTION_KEY) is not None:
                executed = arrays.copy(actions) if executed is actions else executed
                reported = np.reshape(arrays.to_numpy(info[EXECUTED_ACTION_KEY]), actions.shape[1:])
                executed[index] = arrays.convert_array(reported, actions)
        if self.success_key is not None:
            previous = 0 if self.uses_last_step_success else self.episode_success[env_indices]
            self.episode_success[env_indices] = np.fmax(previous, success)  # `fmax` ignores NaN
        return success, executed

    def _raise_failure(self, method: str, error: Exception) -> NoReturn:
        raise EnvironmentFailure(f"the environment's {method} failed: {format_exception(error)}") from error


class _SeparateEnvs(BatchedEnv):
    """Independent Gymnasium environments, stepped in sequence."""

    def __init__(self, config: EnvConfig, env: gym.Env, count: int, exit_stack: ExitStack) -> None:
        self._envs: list[Any] = [env, *(exit_stack.enter_context(config.open()) for _ in range(count - 1))]
        super().__init__(config, env, count, exit_stack)

    def _reset(self, env_indices: EnvIndices, seeds: Sequence[int]) -> Batch:
        observations = (self._envs[i].reset(seed=seed)[0] for i, seed in zip(env_indices, seeds, strict=True))
        return arrays.stack([arrays.map_leaves(arrays.copy, observation) for observation in observations])

    def _step(self, env_indices: EnvIndices, actions: Array) -> _RawStep:
        # A copy, which `step` may modify.
        env_actions = np.array(arrays.to_numpy(actions), self._envs[0].action_space.dtype)
        steps = []
        for i, env_index in enumerate(env_indices):
            observation, *scalars, info = self._envs[env_index].step(env_actions[i])
            self.info_keys.update(info)
            # Even separate instances may share an array or a dict.
            observation = arrays.map_leaves(arrays.copy, observation)
            steps.append((observation, [np.asarray(value).item() for value in scalars], dict(info)))
        observations, step_scalars, infos = zip(*steps, strict=True)
        rewards, terminated, truncated = np.array(step_scalars, float).T
        return arrays.stack(list(observations)), rewards, terminated != 0, truncated != 0, list(infos)


class _VectorizedEnvs(BatchedEnv):
    """A Gymnasium `VectorEnv` in any autoreset mode. Omitted sub-environments get the valid action nearest to zero."""

    _env: VectorEnv

    def __init__(self, config: EnvConfig, env: VectorEnv, count: int, exit_stack: ExitStack) -> None:
        super().__init__(config, env, count, exit_stack)
        space = env.single_action_space
        assert isinstance(space, gym.spaces.Box)
        self._idle_actions = np.zeros((count, *space.shape)).clip(space.low, space.high).astype(space.dtype)
        self._autoresets = self._env.metadata.get("autoreset_mode") not in (AutoresetMode.DISABLED, "Disabled")
        self._ended = np.zeros(self.count, bool)
        self._observations: Batch = None

    def invalidate_episodes(self) -> None:
        self._observations, self._ended[:] = None, False

    def _reset(self, env_indices: EnvIndices, seeds: Sequence[int | None]) -> Batch:
        mask = np.isin(np.arange(self.count), env_indices)
        all_seeds = list(map(dict(zip(env_indices.tolist(), seeds, strict=True)).get, range(self.count)))
        self._observations = reset_sub_environments(self._env, mask, all_seeds, self._observations)
        self._ended[env_indices] = False
        return arrays.take(self._observations, env_indices)

    def _step(self, env_indices: EnvIndices, actions: Array) -> _RawStep:
        if not self._autoresets and len(ended_indices := np.flatnonzero(self._ended)):
            self._reset(ended_indices, [None] * len(ended_indices))
        all_actions = self._idle_actions.copy()
        all_actions[env_indices] = arrays.to_numpy(actions)
        infos: Batch  # a dict of arrays, or a list of dicts after `DictInfoToList`
        with _postpone_autoreset(self._env):
            observations, *scalars, infos = self._env.step(all_actions)
        rewards, terminated, truncated = (arrays.to_numpy(values).reshape(self.count) for values in scalars)
        rewards, terminated, truncated = rewards.astype(float), terminated != 0, truncated != 0
        old_observations, self._observations = self._observations, arrays.map_leaves(arrays.copy, observations)
        self._ended = terminated | truncated
        observations, keys = arrays.take(self._observations, env_indices), self._config.success.info_keys
        if "final_observation" in infos:  # ManiSkill: the whole batch, before any same-step reset
            observations, infos = arrays.take(infos["final_observation"], env_indices), infos["final_info"]
        is_batch = isinstance(infos, Mapping)
        self.info_keys.update(key for key in (infos if is_batch else infos[0]) if not key.startswith("_"))
        env_infos = split_infos(infos, env_indices.tolist(), (*keys, "final_obs"))
        for i in np.flatnonzero(self._ended[env_indices]).tolist():
            if (final := env_infos[i].get("final_obs")) is not None:  # Gymnasium's same-step autoreset
                env_index = env_indices[i]
                previous, current = arrays.take(old_observations, env_index), arrays.take(self._observations, env_index)
                is_overwritten = are_equal(final, current) and not are_equal(final, previous)
                if is_overwritten and not terminated[env_index]:  # nothing is bootstrapped after a termination
                    hint = "return a new array at each step, or use AutoresetMode.NEXT_STEP"
                    raise ValueError(f"its reset overwrote final_obs: {hint}")
                arrays.put(observations, i, previous if is_overwritten else final)
                final_infos = infos["final_info"] if is_batch else [info.get("final_info", {}) for info in infos]
                (env_infos[i],) = split_infos(final_infos, [env_index], keys)
        return observations, rewards[env_indices], terminated[env_indices], truncated[env_indices], env_infos

    def _raise_failure(self, method: str, error: Exception) -> NoReturn:
        """Kill the worker processes first, because `close` would block on them indefinitely."""
        processes = getattr(self._env.unwrapped, "processes", ())
        has_died = not all(process.is_alive() for process in processes) or isinstance(error, EOFError | ConnectionError)
        if processes:
            for process in processes:
                process.kill()
                process.join()
            with suppress(Exception):
                self._env.close()
            self._env.unwrapped.closed = True
            if has_died:
                cause = format_exception(error)
                raise EnvironmentFailure(f"a worker process of the environment has ended: {cause}") from error
        super()._raise_failure(method, error)


class _TensorEnvs(BatchedEnv):
    """ManiSkill's interface: batched tensors, with `options["env_idx"]` for partial resets."""

    _env: gym.Env

    def _reset(self, env_indices: EnvIndices, seeds: Sequence[int]) -> Batch:
        options = {"env_idx": torch.as_tensor(env_indices, device=self._env.get_wrapper_attr("device"))}
        return arrays.take(self._env.reset(seed=seeds[0], options=options)[0], env_indices)

    def _step(self, env_indices: EnvIndices, actions: Array) -> _RawStep:
        env, batch_size = self._env, self._env.unwrapped.get_wrapper_attr("num_envs")
        all_actions = torch.zeros(batch_size, *actions.shape[1:], device=env.get_wrapper_attr("device"))
        all_actions[env_indices] = arrays.convert_array(actions, all_actions).float()
        observations, *scalars, infos = env.step(all_actions)
        rewards, terminated, truncated = (np.broadcast_to(arrays.to_numpy(x), batch_size)[env_indices] for x in scalars)
        self.info_keys.update(infos)
        env_infos = split_infos(infos, env_indices.tolist(), self._config.success.info_keys)
        return arrays.take(observations, env_indices), rewards.astype(float), terminated, truncated, env_infos


@contextmanager
def _postpone_autoreset(env: VectorEnv) -> Iterator[None]:
    """Disable same-step autoreset, which overwrites the final observation if the environment reuses its array."""
    with ExitStack() as exit_stack:
        if isinstance(vector := env.unwrapped, SyncVectorEnv) and vector.autoreset_mode == AutoresetMode.SAME_STEP:
            exit_stack.callback(setattr, vector, "autoreset_mode", vector.autoreset_mode)
            vector.autoreset_mode = AutoresetMode.NEXT_STEP
        yield


def _require_shapes(observations: Batch, expected: Shapes, name: str = "observation") -> None:
    if isinstance(expected, dict):
        for key, child_shapes in expected.items():
            if not isinstance(observations, Mapping) or key not in observations:
                raise ValueError(f"its {name} has no entry {key!r}, which its observation_space has")
            _require_shapes(observations[key], child_shapes, f"{name}[{key!r}]")
    elif (shape := list(observations.shape[1:])) != expected:
        raise ValueError(f"its {name} has shape {tuple(shape)}, but its observation_space has {tuple(expected)}")
