"""`ResidualController` as a TorchRL transform."""

from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.data import Binary, Bounded, Composite, Unbounded
from torchrl.envs import Transform

from torchrl_suf.bases.adapters import UserPolicy
from torchrl_suf.bases.features import Features
from torchrl_suf.core.action_range import ActionRange, Bound
from torchrl_suf.core.arrays import Array, Batch, EnvIndices, create_numpy_view, map_leaves, take, to_numpy
from torchrl_suf.core.private_api import set_unvalidated
from torchrl_suf.errors import InputError
from torchrl_suf.inference.policy_loader import open_base
from torchrl_suf.policies.residual import AppliedAction, ResidualController
from torchrl_suf.policies.schedule import ExplorationSchedule
from torchrl_suf.simulation.infos import EXECUTED_ACTION_KEY


class ResidualAction(Transform):
    """Turns an environment's action into a residual in [-1, 1] on a frozen base policy.

    Adds the observation `"base_action"`. The entries `"residual"`, `"gate"` and `"env_action"` under `"next"` record
    what each step executed. With a schedule, pass `postproc=ResidualAction.store_executed` to the collector.

    Args:
        base_policy: A function, a module, an object with `predict`, a run directory or an ONNX file.
        bound: The maximum residual, as a fraction of half the action range: a scalar, or one per action dimension.
        schedule: The probability of applying the residual over time. By default it is always applied.
        history: The number of recent observations to stack as the base's input, oldest first.
        batched: Whether the base accepts batches. By default this is tested, for neural networks only.
        features: A function of the observation, such as the base's encoder. Its output is added as `"features"`.
        in_keys: The base's inputs: one key passes an array, and several pass a dict. Defaults to the `in_keys` of a
            `TensorDictModule`, then to `"observation"`, then to a dict of all observations.
    """

    def __init__(
        self,
        base_policy: UserPolicy,
        bound: Bound = 0.1,
        *,
        schedule: ExplorationSchedule | None = None,
        history: int | None = None,
        batched: bool | None = None,
        features: Callable[[Batch], Array] | None = None,
        in_keys: Sequence[NestedKey] | None = None,
    ) -> None:
        super().__init__()
        # The dict prevents registering the base as a submodule, which would add it to `parameters()` and checkpoints.
        self._options = {"base": open_base(base_policy), "bound": bound, "schedule": schedule}
        self._options |= {"history": history, "batched": batched}
        self._features = None if features is None else Features(features)
        self._requested_keys = in_keys
        self._controller: ResidualController | None = None

    @staticmethod
    def store_executed(batch: TensorDictBase) -> TensorDictBase:
        """Replace the policy's `"action"` with the residual that was executed."""
        return batch.set("action", batch["next", "residual"])

    def clone(self) -> Self:
        """Return a copy that builds its own controller at its first reset."""
        clone = super().clone()
        clone._controller = None
        return clone

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Raise `InputError`, because the transform works only on an environment."""
        raise InputError("ResidualAction belongs on an environment, not on a replay buffer or in a module")

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        """Bound the action spec to [-1, 1]."""
        (key, spec), *others = action_spec.items(True, True)
        if others or not spec.dtype.is_floating_point:
            raise InputError("a residual needs one continuous action")
        action_spec[key] = Bounded(-1, 1, spec.shape, dtype=spec.dtype, device=spec.device)
        return action_spec

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        """Add the specs of the entries that this transform writes."""
        action, shape, device = self.parent.action_spec, observation_spec.shape, observation_spec.device
        if self._features is not None:
            example = self._read_observations(observation_spec.zero(), self._get_base_keys(observation_spec))
            size = self._features(take(example, [0]), np.arange(1)).shape[1]
            observation_spec["features"] = Unbounded((*shape, size), device=device)
        for name in ("base_action", "residual", "env_action"):
            observation_spec[name] = Unbounded(action.shape, dtype=action.dtype, device=device)
        observation_spec["gate"] = Binary(1, (*shape, 1), dtype=torch.bool, device=device)
        return observation_spec

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        controller = self._controller or self._build_controller(tensordict_reset.numel())
        env_indices = self._select_indices(tensordict, self.parent.reset_keys[0])
        controller.reset(env_indices)
        zeros = torch.zeros(len(self._env_indices), *self._action_shape, device=self._device)
        applied = AppliedAction(zeros, zeros.clone(), zeros.new_zeros(len(zeros)))
        return self._observe(env_indices, tensordict_reset, applied)

    _reset_on_native_autoreset = _reset

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self._controller is None:
            raise InputError("ResidualAction belongs on an environment, which must be reset before its first step")
        residual, env_indices = tensordict.get(self._action_key), self._select_indices(tensordict, "_step")
        residuals = create_numpy_view(residual).reshape(len(self._env_indices), -1)
        applied = self._controller.apply_to_subset(env_indices, residuals, torch.rand)
        self.__dict__["_pending_step"] = env_indices, applied  # bypasses the slow `Module.__setattr__`
        return _set_entries(tensordict, {self._action_key: _to_tensor(applied.env_action, residual.shape, self._dtype)})

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        env_indices, applied = self.__dict__["_pending_step"]
        if self._reports_executed and self._controller is not None:
            executed = next_tensordict.get(EXECUTED_ACTION_KEY)
            applied = self._controller.invert_executed_action(self._env_indices, applied, executed)
        return self._observe(env_indices, next_tensordict, applied)

    def _build_controller(self, count: int) -> ResidualController:
        spec = self.parent.action_spec_unbatched
        infinity = torch.full(spec.shape, torch.inf, dtype=spec.dtype)
        actions = ActionRange(spec.low, spec.high) if isinstance(spec, Bounded) else ActionRange(-infinity, infinity)
        controller = ResidualController(actions=actions, **self._options)
        controller.require_capacity(count)
        controller.resize(count)
        self._controller, self._env_indices = controller, np.arange(count)
        self._action_key, self._action_shape, self._dtype = self.parent.action_key, spec.shape, spec.dtype
        self._device = spec.device
        self._reports_executed = EXECUTED_ACTION_KEY in self.parent.observation_spec
        self._base_keys = self._get_base_keys(self.parent.observation_spec)
        return controller

    def _select_indices(self, tensordict: TensorDictBase, mask_key: NestedKey) -> EnvIndices:
        mask = tensordict.get(mask_key, None)
        return self._env_indices if mask is None else self._env_indices[to_numpy(mask).reshape(-1)]

    def _get_base_keys(self, spec: Composite) -> list[NestedKey]:
        base = self._options["base"]
        if self._requested_keys is not None:
            if missing := [key for key in self._requested_keys if key not in spec.keys(True)]:
                raise InputError(f"the environment has no observation {missing[0]}; it has {list(spec.keys())}")
            return list(self._requested_keys)
        default_keys = base.in_keys if isinstance(base, TensorDictModuleBase) else ["observation"]
        return [key for key in default_keys if key in spec.keys(True)] or list(spec.keys())

    def _read_observations(self, tensordict: TensorDictBase, keys: list[NestedKey]) -> Batch:
        values = tensordict.get(keys[0]) if len(keys) == 1 else tensordict.select(*keys)
        count, ndim = tensordict.batch_size.numel(), tensordict.batch_dims
        return map_leaves(lambda leaf: create_numpy_view(leaf).reshape(count, *leaf.shape[ndim:]), values)

    def _observe(self, env_indices: EnvIndices, tensordict: TensorDictBase, applied: AppliedAction) -> TensorDictBase:
        assert self._controller is not None
        observations, shape = self._read_observations(tensordict, self._base_keys), tensordict.batch_size
        selected = observations if env_indices is self._env_indices else take(observations, env_indices)
        self._controller.observe(env_indices, selected)
        base_action, action_shape = self._controller.get_actions(self._env_indices), (*shape, *self._action_shape)
        actions = {"base_action": base_action, "residual": applied.residual, "env_action": applied.env_action}
        added: dict[NestedKey, Tensor] = {key: _to_tensor(x, action_shape, self._dtype) for key, x in actions.items()}
        added["gate"] = _to_tensor(applied.gate, (*shape, 1), torch.bool)
        if self._features is not None:
            added["features"] = _to_tensor(self._features(observations, self._env_indices), (*shape, -1), torch.float32)
        return _set_entries(tensordict, added)


def _set_entries(tensordict: TensorDictBase, entries: Mapping[NestedKey, Tensor]) -> TensorDictBase:
    """Set `entries` without shape validation, which would double the duration of a step."""
    device = tensordict.device
    for key, values in entries.items():
        if type(key) is str and (device is None or device == values.device):
            set_unvalidated(tensordict, key, values)
        else:
            tensordict.set(key, values)
    return tensordict


def _to_tensor(array: Array, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    tensor = torch.from_numpy(array.reshape(shape)) if type(array) is np.ndarray else array.reshape(shape)
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
