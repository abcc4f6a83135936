"""Adds a bounded residual to a base action. Shared by the transform, the wrappers, `decorate` and deployment."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchrl_suf.bases.adapters import UserPolicy
from torchrl_suf.bases.chunks import ActionChunkQueue
from torchrl_suf.core.action_range import ActionRange, Bound
from torchrl_suf.core.arrays import Array, EnvIndices, clip, convert_array, get_array_namespace, put, to_numpy
from torchrl_suf.errors import InputError
from torchrl_suf.policies.schedule import ExplorationSchedule

type Sampler = Callable[[int], Array]  # returns that many uniform samples from [0, 1)


class AppliedAction(NamedTuple):
    """The action sent to the environment and the residual that produced it, for each sub-environment."""

    env_action: Array
    residual: Array  # in [-1, 1], and zero if the gate dropped it
    gate: Array  # whether the residual was applied


class ResidualController(ActionChunkQueue):
    """Computes `clip(base_action + bound * half_range * residual)`, with the residual gated by `schedule`."""

    def __init__(
        self,
        base: UserPolicy,
        actions: ActionRange,
        bound: Bound,
        schedule: ExplorationSchedule | None = None,
        history: int | None = None,
        batched: bool | None = None,
    ) -> None:
        if not isinstance(schedule, ExplorationSchedule | None):
            raise InputError(f"schedule must be an ExplorationSchedule, not {type(schedule).__name__}")
        super().__init__(base, actions.low.shape, history, batched)
        self.schedule = schedule
        self._limits = actions.get_limits(bound)

    def resize(self, count: int) -> None:
        super().resize(count)
        self._gates = np.ones(count, bool)

    def apply(self, env_indices: EnvIndices, residual: Array, uniform: Sampler | None = None) -> AppliedAction:
        """Return this step's actions. With `uniform` and a schedule, the gate is sampled at each chunk's start."""
        if self.chunks is None:
            raise RuntimeError("reset the environment before its first step")
        base = self.get_actions(env_indices)
        residual = clip(_convert_like(residual, base), -1, 1)
        if type(base) is not type(self._limits[0]):
            self._limits = [convert_array(limit, base) for limit in self._limits]
        scale, low, high = self._limits
        action = base + scale * residual
        # Checked here instead of in `observe`, because some simulators fill the final observation with NaN.
        if not math.isfinite(action.sum()):
            source = "residual" if get_array_namespace(base).isnan(residual).any() else "base"
            raise InputError(f"the {source} is NaN or infinite")
        if self.schedule is not None and uniform is not None:
            due_indices = env_indices if self._is_single_step else env_indices[self.position[env_indices] == 0]
            self._gates[due_indices] = to_numpy(uniform(len(due_indices))) < self.schedule.advance(len(due_indices))
            if np.count_nonzero(dropped := ~self._gates[env_indices]):
                residual[dropped] = 0
                action = base + scale * residual
        return AppliedAction(clip(action, low, high), residual, convert_array(self._gates[env_indices], base))

    def invert_executed_action(self, env_indices: EnvIndices, applied: AppliedAction, executed: Array) -> AppliedAction:
        """Return `applied` with the residual that yields the `executed` action. It may lie outside [-1, 1]."""
        base, scale = self.get_actions(env_indices), self._limits[0]
        executed = _convert_like(executed, base)
        is_changed, where = (executed != applied.env_action) & (scale > 0), get_array_namespace(base).where
        residual = where(is_changed, (executed - base) / where(scale > 0, scale, 1), applied.residual)
        return AppliedAction(executed, residual, applied.gate)

    def apply_to_subset(self, env_indices: EnvIndices, residuals: Array, uniform: Sampler) -> AppliedAction:
        """Like `apply`, but over all sub-environments. Those not in `env_indices` get a zero residual and gate."""
        if len(env_indices) == len(self.position):
            return self.apply(env_indices, residuals, uniform)
        residuals = convert_array(residuals, self.chunks)
        applied = self.apply(np.arange(len(self.position)), get_array_namespace(residuals).zeros_like(residuals))
        applied.gate[:] = False
        put(applied, env_indices, self.apply(env_indices, residuals[env_indices], uniform))
        return applied


def _convert_like(array: Array, reference: Array) -> Array:
    """Convert `array` to the library, device, dtype and shape of `reference`."""
    converted = get_array_namespace(reference).asarray(convert_array(array, reference), dtype=reference.dtype)
    return converted.reshape(reference.shape)
