"""`ResidualController` as Gymnasium wrappers."""

from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from torchrl_suf.bases.adapters import UserPolicy
from torchrl_suf.bases.features import Features
from torchrl_suf.core import arrays
from torchrl_suf.core.action_range import ActionRange, Bound
from torchrl_suf.core.arrays import Array, Batch, EnvIndices
from torchrl_suf.errors import InputError
from torchrl_suf.inference.policy_loader import open_base
from torchrl_suf.policies.residual import AppliedAction, ResidualController
from torchrl_suf.policies.schedule import ExplorationSchedule
from torchrl_suf.simulation.infos import EXECUTED_ACTION_KEY

SINGLE_ENV = np.arange(1)  # the `env_indices` of a non-vector environment

type Entries = dict[str, Any]  # an observation, an `info` or keyword arguments


class _WrapperState:
    """The state that both wrappers share: the controller, the RNG of the gate, and the learner's spaces."""

    def __init__(
        self, observations: gym.Space, actions: gym.Space, base: UserPolicy, features: UserPolicy, **options: Any
    ) -> None:
        if not isinstance(actions, gym.spaces.Box):
            raise InputError(f"the environment's actions are {actions}; a residual needs continuous (Box) actions")
        self.controller = ResidualController(open_base(base), ActionRange(actions.low, actions.high), **options)
        self.rng = np.random.default_rng()
        self.action_space = gym.spaces.Box(-1, 1, actions.shape, np.float32)
        added = {"base_action": gym.spaces.Box(-np.inf, np.inf, actions.shape, np.float32)}
        self._features = None if features is None else Features(features)
        if self._features is not None:
            size = self._features.compute_size(observations)
            added["features"] = gym.spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self._is_dict = isinstance(observations, gym.spaces.Dict)
        entries = observations.spaces if isinstance(observations, gym.spaces.Dict) else {"observation": observations}
        if duplicates := sorted(added.keys() & entries.keys()):
            raise InputError(f"the environment's observations already have an entry named {duplicates[0]}")
        self.observation_space = gym.spaces.Dict({**entries, **added})

    def seed(self, seed: int | list[int] | None) -> None:
        if seed is not None:  # the trailing 1 separates this stream from the environment's
            self.rng = np.random.default_rng([*(entry or 0 for entry in np.ravel(seed)), 1])

    def augment(self, env_indices: EnvIndices, observations: Batch) -> Entries:
        """Return `observations` as a dict, with the next base action and any features added."""
        added = {"base_action": arrays.as_float32(self.controller.get_actions(env_indices))}
        if self._features is not None:
            added["features"] = self._features(observations, env_indices)
        return {**(observations if self._is_dict else {"observation": observations}), **added}


class ResidualActionWrapper(gym.Wrapper, RecordConstructorArgs):
    """Turns an environment's action into a residual in [-1, 1] on a frozen base policy.

    Observations are dicts of the environment's entries (or `"observation"`) and `"base_action"`. Each step's `info`
    contains `"gate"`, `"env_action"` and `"residual"`, which is zero if the gate dropped it. Train on that residual.

    Args:
        env: An environment with Box actions.
        base_policy: A function, a module, an object with `predict`, a run directory or an ONNX file.
        bound: The maximum residual, as a fraction of half the action range: a scalar, or one per action dimension.
        schedule: The probability of applying the residual over time. By default it is always applied.
        history: The number of recent observations to stack as the base's input, oldest first.
        batched: Whether the base accepts batches. By default this is tested, for neural networks only.
        features: A function of the observation, such as the base's encoder. Its output is added as `"features"`.
    """

    def __init__(
        self,
        env: gym.Env,
        base_policy: UserPolicy,
        bound: Bound = 0.1,
        *,
        schedule: ExplorationSchedule | None = None,
        history: int | None = None,
        batched: bool | None = None,
        features: Callable[[Batch], Array] | None = None,
    ) -> None:
        options: Entries = {"bound": bound, "schedule": schedule, "history": history, "batched": batched}
        arguments = {"base_policy": base_policy, "features": features} | options
        RecordConstructorArgs.__init__(self, **arguments, _disable_deepcopy=True)
        gym.Wrapper.__init__(self, env)
        self._state = _WrapperState(env.observation_space, env.action_space, base_policy, features, **options)
        self._state.controller.resize(1)
        self.observation_space, self.action_space = self._state.observation_space, self._state.action_space

    def reset(self, *, seed: int | None = None, options: Entries | None = None) -> tuple[Entries, Entries]:
        """Reset the environment and the base. `seed` also seeds the gate."""
        observation, info = self.env.reset(seed=seed, options=options)
        self._state.seed(seed)
        self._state.controller.reset(SINGLE_ENV)
        return self._observe(observation), info

    def step(self, action: Array) -> tuple[Entries, SupportsFloat, bool, bool, Entries]:
        """Step the environment with the base action plus the scaled residual `action`."""
        applied = self._state.controller.apply(SINGLE_ENV, action, self._state.rng.random)
        observation, reward, terminated, truncated, info = self.env.step(applied.env_action[0])
        if info.get(EXECUTED_ACTION_KEY) is not None:
            applied = self._state.controller.invert_executed_action(SINGLE_ENV, applied, info[EXECUTED_ACTION_KEY])
        env_action, residual, gate = applied
        info = {**info, "env_action": env_action[0], "residual": residual[0], "gate": bool(gate[0])}
        return self._observe(observation), reward, terminated, truncated, info

    def _observe(self, observation: Batch) -> Entries:
        observations = arrays.add_batch_dimension(observation)
        self._state.controller.observe(SINGLE_ENV, observations)
        return {key: arrays.take(value, 0) for key, value in self._state.augment(SINGLE_ENV, observations).items()}


class VectorResidualActionWrapper(VectorWrapper):
    """`ResidualActionWrapper` for a vector environment in any autoreset mode, with the same arguments.

    A base that accepts batches is called once per step for all sub-environments.
    """

    def __init__(
        self,
        env: VectorEnv,
        base_policy: UserPolicy,
        bound: Bound = 0.1,
        *,
        schedule: ExplorationSchedule | None = None,
        history: int | None = None,
        batched: bool | None = None,
        features: Callable[[Batch], Array] | None = None,
    ) -> None:
        super().__init__(env)
        options: Entries = {"bound": bound, "schedule": schedule, "history": history, "batched": batched}
        spaces = env.single_observation_space, env.single_action_space
        self._state = _WrapperState(*spaces, base_policy, features, **options)
        self._state.controller.require_capacity(env.num_envs)
        self._state.controller.resize(env.num_envs)
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._env_indices = np.arange(env.num_envs)
        self._ended = np.zeros(env.num_envs, bool)  # sub-environments whose next step is an autoreset
        self.single_observation_space = self._state.observation_space
        self.single_action_space = self._state.action_space
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)
        self.action_space = batch_space(self.single_action_space, env.num_envs)

    def reset(self, *, seed: int | None = None, options: Entries | None = None) -> tuple[Entries, Entries]:
        """Reset all sub-environments, or those in `options["reset_mask"]`, and the base's state for them."""
        # Read before the reset, which pops `reset_mask` from `options`. `env_idx` is ManiSkill's equivalent.
        selection = (options or {}).get("reset_mask", (options or {}).get("env_idx", self._env_indices))
        env_indices = np.unique(self._env_indices[arrays.to_numpy(selection)])
        observations, infos = self.env.reset(seed=seed, options=options)
        self._state.seed(seed)
        self._ended[env_indices] = False
        self._state.controller.reset(env_indices)
        self._state.controller.observe(env_indices, arrays.take(observations, env_indices))
        return self._state.augment(self._env_indices, observations), infos

    def step(self, actions: Array) -> tuple[Entries, Array, Array, Array, Entries]:
        """Step the sub-environments with the base actions plus the scaled residual `actions`."""
        controller, active_indices = self._state.controller, self._env_indices[~self._ended]
        applied = controller.apply_to_subset(active_indices, actions, self._state.rng.random)
        observations, rewards, terminated, truncated, infos = self.env.step(applied.env_action)
        done = arrays.to_numpy(terminated | truncated)
        for info in (infos, infos.get("final_info", {})):
            if EXECUTED_ACTION_KEY in info:
                indices = self._env_indices[arrays.to_numpy(info.get(f"_{EXECUTED_ACTION_KEY}", ~self._ended))]
                requested, executed = AppliedAction(*arrays.take(applied, indices)), info[EXECUTED_ACTION_KEY][indices]
                arrays.put(applied, indices, controller.invert_executed_action(indices, requested, executed))
        for name, values in applied._asdict().items():
            infos = {**infos, name: values, f"_{name}": arrays.convert_array(~self._ended, values)}
        controller.reset(self._env_indices[self._ended])
        if done.any() and infos.keys() & {"final_obs", "final_observation"}:  # same-step autoreset
            self._augment_final_observations(self._env_indices[done], infos)
            controller.reset(self._env_indices[done])
        elif self._mode is AutoresetMode.NEXT_STEP:
            self._ended = done.copy()
        controller.observe(self._env_indices, observations)
        return self._state.augment(self._env_indices, observations), rewards, terminated, truncated, infos

    def _augment_final_observations(self, env_indices: EnvIndices, infos: Entries) -> None:
        if "final_obs" in infos:  # Gymnasium: an array of objects
            final = arrays.stack(list(infos["final_obs"][env_indices]))
            self._state.controller.observe(env_indices, final)
            augmented = self._state.augment(env_indices, final)
            for i, env_index in enumerate(env_indices):
                infos["final_obs"][env_index] = arrays.take(augmented, i)
        else:  # ManiSkill: a whole batch
            self._state.controller.observe(env_indices, arrays.take(infos["final_observation"], env_indices))
            infos["final_observation"] = self._state.augment(self._env_indices, infos["final_observation"])
