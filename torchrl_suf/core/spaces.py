"""Observation and action spaces, and their conversion to the flat vectors that the networks take."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from tensordict import TensorDictBase

from torchrl_suf.core.action_range import UNBOUNDED, ActionRange
from torchrl_suf.core.arrays import Array, Batch, as_float32, get_array_namespace
from torchrl_suf.errors import InputError

Shapes = list[int] | dict[str, "Shapes"]

# The fraction of an action range, on each side, that a dataset may leave uncovered and still count as spanning it.
MAX_UNCOVERED_FRACTION = 0.025


@dataclass(frozen=True)
class Spaces:
    """The shapes and bounds of an environment's spaces, as plain data so that a policy loads without the environment.

    `flatten` follows the key order of `observation_shapes`, which `==` and `is_compatible_with` ignore. The keys are
    sorted, except in format-1 runs without an environment and in the runs that continue them.
    """

    observation_shapes: Shapes
    action_shape: list[int]
    action_dtype: str
    action_low: list[float]
    action_high: list[float]
    from_data: bool = False  # built without an environment: the bounds are user-set or the dataset's range

    @classmethod
    def from_env(cls, env: gym.Env | VectorEnv) -> Self:
        """Read the spaces of `env`. Raises `InputError` for anything but Box actions and Box or Dict observations."""
        observations, actions = get_single_spaces(env)
        if not isinstance(actions, gym.spaces.Box) or actions.dtype is None or actions.dtype.kind != "f":
            raise InputError(f"the environment's actions are {actions}; only continuous (Box) actions are supported")
        low, high = (_round_into_box(bound.ravel(), actions) for bound in (actions.low, actions.high))
        return cls(_get_space_shapes(observations), list(actions.shape), actions.dtype.name, low, high)

    @classmethod
    def from_transitions(
        cls, transitions: TensorDictBase, low: Sequence[float] | None, high: Sequence[float] | None
    ) -> Self:
        """Infer the spaces from `transitions`. `low` and `high` default to the range of the dataset's actions."""
        actions = transitions["action"].reshape(len(transitions), -1)
        bounds = []
        for name, requested, observed in zip(("low", "high"), (low, high), actions.aminmax(dim=0), strict=True):
            if requested and len(requested) not in (1, len(observed)):
                raise InputError(f"action_{name} needs 1 or {len(observed)} values, one per dimension: {requested}")
            bounds.append(np.resize(np.array(requested, np.float32), len(observed)) if requested else observed.numpy())
        lower, upper = bounds
        if not (lower <= upper).all():
            raise InputError("action_low must not exceed action_high")
        shapes = _get_data_shapes(transitions["observation"]) or [1]
        action_shape = list(transitions["action"].shape[1:]) or [1]
        return cls(shapes, action_shape, "float32", lower.tolist(), upper.tolist(), from_data=True)

    def is_compatible_with(self, other: Spaces) -> bool:
        """Return whether a policy for these spaces can act in `other`. Bounds inferred from data are ignored."""
        if not (self.from_data or other.from_data):
            return self == other
        return (self.observation_shapes, self.action_shape) == (other.observation_shapes, other.action_shape)

    def adopt_entry_order(self, stored: Spaces) -> Self:
        """Return these spaces with the key order of `stored`, if both have the same observation entries."""
        if self.observation_shapes != stored.observation_shapes:
            return self
        return replace(self, observation_shapes=stored.observation_shapes)

    def spans_actions(self, low: Sequence[float], high: Sequence[float]) -> bool:
        """Return whether the action range covers [`low`, `high`] in each dimension, up to `MAX_UNCOVERED_FRACTION`."""
        tolerance = MAX_UNCOVERED_FRACTION * np.subtract(high, low)
        gaps = np.subtract(self.action_low, low), np.subtract(high, self.action_high)
        return bool((np.maximum(*gaps) <= tolerance).all())

    @property
    def observation_size(self) -> int:
        return _count_elements(self.observation_shapes)

    @property
    def action_size(self) -> int:
        return math.prod(self.action_shape)

    @property
    def is_bounded(self) -> bool:
        return max(map(abs, self.action_low + self.action_high)) < UNBOUNDED

    @property
    def action_range(self) -> ActionRange:
        bounds = np.array([self.action_low, self.action_high], self.action_dtype)
        return ActionRange(*bounds.reshape(2, *self.action_shape))

    def get_batch_shape(self, observation: Batch) -> tuple[int, ...]:
        """Return the leading batch dimensions of `observation`, which are empty for a single observation."""
        (value, shape), *_ = _iterate_validated_leaves(observation, self.observation_shapes, "observation")
        return tuple(value.shape[: value.ndim - len(shape)])

    def flatten(self, observation: Batch) -> Array:
        """Return a float32 copy of an observation or a batch, with all entries concatenated in the last dimension."""
        leaves = _iterate_validated_leaves(observation, self.observation_shapes, "observation")
        parts = [as_float32(value).reshape(*value.shape[: value.ndim - len(shape)], -1) for value, shape in leaves]
        return get_array_namespace(parts[0]).concatenate(parts, axis=-1)

    def unflatten_action(self, action: Array) -> Array:
        """Reshape the last dimension to `action_shape`. NumPy arrays are also cast to `action_dtype`."""
        reshaped = action.reshape((*action.shape[:-1], *self.action_shape))
        return reshaped if isinstance(reshaped, torch.Tensor) else reshaped.astype(self.action_dtype)

    def require_matching_shapes(self, transitions: TensorDictBase) -> None:
        """Raise `InputError` unless the observations and actions in `transitions` match these spaces."""
        _require_shape("actions", transitions["action"], self.action_shape)
        _require_shape("observations", transitions["observation"], self.observation_shapes)

    def flatten_transitions(self, transitions: TensorDictBase) -> TensorDictBase:
        """Return a shallow copy of `transitions` with flat observations and actions. The shapes must match."""
        flat = transitions.copy()
        flat["action"] = transitions["action"].reshape(len(flat), -1)
        for step in (flat, flat["next"]):
            observation = step["observation"]
            if isinstance(observation, TensorDictBase):
                observation = self.flatten(observation)
            step["observation"] = observation.reshape(len(flat), -1)
        return flat


def get_single_spaces(env: gym.Env | VectorEnv) -> tuple[gym.Space, gym.Space]:
    """Return the observation space and the action space of one sub-environment."""
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    if getattr(env.unwrapped, "num_envs", 1) > 1:
        return env.get_wrapper_attr("single_observation_space"), env.get_wrapper_attr("single_action_space")
    return env.observation_space, env.action_space


def _round_into_box(bound: np.ndarray, box: gym.spaces.Box) -> list[float]:
    """Round `bound` to finite float32 values that lie inside `box`."""
    limit = np.finfo(np.float32).max
    rounded = bound.clip(-limit, limit).astype(np.float32)
    rounded = np.where(rounded < box.low.ravel(), np.nextafter(rounded, limit), rounded)
    return np.where(rounded > box.high.ravel(), np.nextafter(rounded, -limit), rounded).tolist()


def _get_space_shapes(space: gym.Space) -> Shapes:
    if isinstance(space, gym.spaces.Dict):
        return {key: _get_space_shapes(space[key]) for key in sorted(space.keys())}
    if not isinstance(space, gym.spaces.Box):
        raise InputError(f"the observation space contains {space}; only a Box or a Dict of them is supported")
    return list(space.shape)


def _get_data_shapes(batch: torch.Tensor | TensorDictBase) -> Shapes:
    if isinstance(batch, TensorDictBase):
        return {key: _get_data_shapes(batch[key]) for key in sorted(batch.keys())}
    return list(batch.shape[1:])


def _count_elements(shapes: Shapes) -> int:
    return sum(map(_count_elements, shapes.values())) if isinstance(shapes, dict) else math.prod(shapes)


def _require_shape(name: str, batch: torch.Tensor | TensorDictBase, expected: Shapes) -> None:
    actual = _get_data_shapes(batch)
    # Files store a Box of any shape as a flat row, and a scalar as a 1-D column.
    is_stored_flat = isinstance(expected, list) and isinstance(actual, list) and len(actual) < 2
    if actual != expected and not (is_stored_flat and _count_elements(actual) == _count_elements(expected)):
        raise InputError(f"the dataset's {name} have shape {actual}, but the environment's have {expected}")


def _iterate_validated_leaves(value: Batch, shapes: Shapes, name: str) -> Iterator[tuple[Array, list[int]]]:
    if isinstance(shapes, dict):
        if not isinstance(value, Mapping) or any(key not in value for key in shapes):
            raise InputError(f"the {name} must be a dict with the keys {list(shapes)}")
        for key, child_shapes in shapes.items():
            yield from _iterate_validated_leaves(value[key], child_shapes, f"{name}[{key!r}]")
        return
    array = value if isinstance(value, torch.Tensor) else np.asarray(value)
    batch_dims = array.ndim - len(shapes)
    if batch_dims < 0 or list(array.shape[batch_dims:]) != shapes:
        raise InputError(f"the {name} has shape {tuple(array.shape)}, but the policy expects {tuple(shapes)}")
    yield array, shapes
