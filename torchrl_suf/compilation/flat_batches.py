"""Batches as lists of tensors, which compiled programs take as input and which slice faster than a TensorDict."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDict
from torch import Tensor


class BatchLayout(NamedTuple):
    """The keys, batch size, and per-tensor shape, dtype and device that a trace is specialized for."""

    keys: tuple[NestedKey, ...]
    batch_size: torch.Size
    tensor_specs: tuple[tuple[torch.Size, torch.dtype, torch.device], ...]

    def build_tensordict(self, tensors: Sequence[Tensor]) -> TensorDict:
        """Build a TensorDict from one tensor per key."""
        return TensorDict(dict(zip(self.keys, tensors, strict=True)), self.batch_size)


class FlatBatch(NamedTuple):
    """A view of one batch among several that were sampled together.

    Attributes:
        layout: The layout of a single batch.
        stacked_columns: One tensor per key, with the batches stacked along the first dimension.
        batch_index: The index of this batch in that dimension.
    """

    layout: BatchLayout
    stacked_columns: Sequence[Tensor]
    batch_index: int

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors of this batch, in the order of `layout.keys`."""
        return [column[self.batch_index] for column in self.stacked_columns]

    def to_tensordict(self) -> TensorDict:
        """Return this batch as a TensorDict that shares its memory."""
        return self.layout.build_tensordict(self.tensors)


def stack_batches(batches: Sequence[FlatBatch]) -> list[Tensor]:
    """Stack consecutively sampled batches, without copying if they were sampled together."""
    first, last = batches[0], batches[-1]
    if first.stacked_columns is last.stacked_columns:
        return [column[first.batch_index : last.batch_index + 1] for column in first.stacked_columns]
    return [torch.stack(column) for column in zip(*(batch.tensors for batch in batches), strict=True)]
