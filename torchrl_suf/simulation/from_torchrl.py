"""Adapts a TorchRL environment to Gymnasium's vector interface."""

from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Bounded, Composite, TensorSpec
from torchrl.envs import EnvBase, StepCounter, TransformedEnv

from torchrl_suf.core.arrays import Array, Batch, map_leaves, to_numpy
from torchrl_suf.simulation.infos import DEFAULT_SUCCESS_KEYS


class FromTorchRL(VectorEnv):
    """A batched or unbatched TorchRL environment as a `VectorEnv` with autoreset disabled.

    The observation is the entry `"observation"` if there is one, and otherwise a dict of all floating-point entries.
    """

    def __init__(self, env: EnvBase, info_keys: Sequence[str]) -> None:
        self._env, self._info_keys = env, info_keys
        self.max_episode_steps = _get_step_limit(env)
        self._state: TensorDictBase = TensorDict()  # empty until the first reset
        self.base_env = env.base_env if isinstance(env, TransformedEnv) else env
        self.num_envs = env.batch_size.numel()
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
        spec = env.observation_spec_unbatched
        float_keys = [key for key, x in spec.items() if isinstance(x, Composite) or x.dtype.is_floating_point]
        excluded_keys = {*info_keys, *DEFAULT_SUCCESS_KEYS}
        self._keys = None if "observation" in spec else [key for key in float_keys if key not in excluded_keys]
        observed_spec = spec["observation"] if self._keys is None else spec.select(*self._keys)
        self.single_observation_space = _convert_spec(observed_spec)
        self.single_action_space = _convert_spec(env.action_spec_unbatched)

    def reset(self, *, seed: Any = None, options: dict[str, Array] | None = None) -> tuple[Batch, dict[str, Array]]:
        mask = (options or {}).get("reset_mask")
        if self._state.is_empty() or mask is None or mask.all():
            # TorchRL seeds either all sub-environments or none.
            self._env.set_seed(next((value for value in seed or () if value is not None), 0))
            self._state = self._env.reset()
        else:
            self._state["_reset"] = torch.as_tensor(mask).reshape(*self._env.batch_size, 1)
            self._state = self._env.reset(self._state)
        return self._get_observations(self._state), {}

    def step(self, actions: np.ndarray) -> tuple[Batch, Array, Array, Array, dict[str, Array]]:
        spec = self._env.action_spec
        self._state[self._env.action_key] = torch.as_tensor(actions).reshape(spec.shape).to(spec.device, spec.dtype)
        stepped = self._env.step(self._state)
        next_state, self._state = stepped["next"], self._env.step_mdp(stepped)
        keys = (self._env.reward_key, "done", "terminated")
        reward, done, terminated = (self._flatten_batch(next_state[key]).ravel() for key in keys)
        infos = {key: self._flatten_batch(next_state[key]) for key in self._info_keys if key in next_state}
        return self._get_observations(next_state), reward, terminated, done & ~terminated, infos

    def close_extras(self, **kwargs: object) -> None:
        self._env.close(raise_if_closed=False)

    @property
    def processes(self) -> list[BaseProcess]:
        """The worker processes of a `ParallelEnv`, under the name that `AsyncVectorEnv` uses."""
        # When one worker dies, TorchRL closes the others, and every method of a closed process raises.
        return [worker for worker in vars(self.base_env).get("_workers", []) if not worker._closed]

    def _get_observations(self, state: TensorDictBase) -> Batch:
        observations = state["observation"] if self._keys is None else state.select(*self._keys)
        return map_leaves(self._flatten_batch, observations)

    def _flatten_batch(self, values: torch.Tensor) -> np.ndarray:
        return to_numpy(values).reshape(self.num_envs, *values.shape[len(self._env.batch_size) :])


def _get_step_limit(env: EnvBase) -> int | None:
    transforms = env.transform.modules() if isinstance(env, TransformedEnv) else ()
    limits = (transform.max_steps for transform in transforms if isinstance(transform, StepCounter))
    return min(filter(None, limits), default=None)


def _convert_spec(spec: TensorSpec) -> gym.Space:
    if isinstance(spec, Composite):
        return gym.spaces.Dict({key: _convert_spec(child) for key, child in spec.items()})
    dtype: Any = to_numpy(torch.empty(0, dtype=spec.dtype)).dtype
    if isinstance(spec, Bounded):
        return gym.spaces.Box(to_numpy(spec.low), to_numpy(spec.high), tuple(spec.shape), dtype)
    return gym.spaces.Box(-np.inf, np.inf, tuple(spec.shape), dtype if dtype.kind == "f" else np.int64)
