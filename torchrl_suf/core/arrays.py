"""Operations on batches: NumPy arrays or tensors, optionally nested in dicts and tuples, indexed by environment."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch

Array = Any  # `np.ndarray` or `Tensor`; a union would reject every binary operation on two of them
Batch = Any  # an `Array`, or nested dicts and tuples of them
EnvIndices = np.ndarray  # sub-environment indices, in ascending order
ARRAY_TYPES = (np.ndarray, torch.Tensor)


def map_leaves(function: Callable[..., object], batch: Batch, *others: Batch) -> Batch:
    """Apply `function` to the corresponding leaves of `batch` and `others`, preserving the nesting."""
    if isinstance(batch, ARRAY_TYPES):
        return function(batch, *others)
    if isinstance(batch, Mapping):
        return {key: map_leaves(function, child, *(other[key] for other in others)) for key, child in batch.items()}
    if isinstance(batch, tuple):
        return tuple(map_leaves(function, *children) for children in zip(batch, *others, strict=True))
    return function(batch, *others)


def get_first_leaf(batch: Batch) -> Array:
    """Return the first array of `batch` in depth-first order."""
    if not isinstance(batch, ARRAY_TYPES) and isinstance(batch, Mapping | tuple):
        return get_first_leaf(next(iter(batch.values() if isinstance(batch, Mapping) else batch)))
    return batch


def is_tensor(array: Array) -> bool:
    return type(array) is not np.ndarray and isinstance(array, torch.Tensor)  # `isinstance` is slow to fail


def get_array_namespace(array: Array) -> ModuleType:
    """Return the module, `torch` or `numpy`, that `array` belongs to."""
    return torch if is_tensor(array) else np


def to_numpy(array: Array) -> np.ndarray:
    return array.numpy(force=True) if is_tensor(array) else np.asarray(array)


def create_numpy_view(tensor: torch.Tensor) -> Array:
    """Return a NumPy view of `tensor` for its lower call overhead, or `tensor` if NumPy cannot represent it."""
    if not tensor.is_cpu or tensor.dtype == torch.bfloat16:
        return tensor
    return tensor.numpy(force=True) if tensor.requires_grad else tensor.numpy()


def clip(array: Array, low: Array | float, high: Array | float) -> Array:
    return array.clip(low, high) if is_tensor(array) else np.minimum(np.maximum(array, low), high)


def convert_array(array: Array, reference: Array) -> Array:
    """Convert `array` to the array library and device of `reference`."""
    if is_tensor(reference):
        return torch.as_tensor(array, device=reference.device).detach()
    return to_numpy(array)


def as_float32(array: Array) -> Array:
    return array.float() if is_tensor(array) else np.asarray(array, np.float32)


def copy(array: Array) -> Array:
    return array.clone() if is_tensor(array) else np.array(array)


def take(batch: Batch, index: Array | int | None) -> Batch:
    """Return `leaf[index]` for each leaf of `batch`."""
    return batch[index] if isinstance(batch, ARRAY_TYPES) else map_leaves(lambda leaf: leaf[index], batch)


def put(batch: Batch, env_indices: EnvIndices | int, values: Batch) -> None:
    """Assign `values` to `leaf[env_indices]` in place, for each leaf of `batch`."""
    map_leaves(lambda leaf, value: leaf.__setitem__(env_indices, value), batch, values)


def stack(items: list[Batch]) -> Batch:
    """Stack `items` leaf by leaf along a new first dimension."""
    return map_leaves(lambda *leaves: get_array_namespace(leaves[0]).stack(leaves), *items)


def add_batch_dimension(item: Batch) -> Batch:
    """Return a copy of `item` with a leading dimension of 1. It is copied because environments may reuse arrays."""
    return map_leaves(lambda leaf: copy(leaf)[None], item)
