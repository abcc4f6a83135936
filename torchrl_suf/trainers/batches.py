"""Samples minibatches from a replay buffer, several per call when that preserves their distribution."""

from collections.abc import Iterator, Mapping

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import ReplayBuffer
from torchrl.data.replay_buffers import RandomSampler

from torchrl_suf.compilation.flat_batches import BatchLayout, FlatBatch
from torchrl_suf.core.private_api import has_sample_unit
from torchrl_suf.data.replay import MixedReplayBuffer
from torchrl_suf.data.samplers import MixedSampler

ROWS_PER_SAMPLE = 8192  # amortizes the sampling overhead and still fits in the CPU cache


def count_batches_per_sample(buffer: ReplayBuffer) -> int:
    """Return how many batches one call of the sampler can provide: 1 unless rows are sampled independently."""
    return max(1, ROWS_PER_SAMPLE // buffer.batch_size) if _samples_rows_independently(buffer) else 1


def _samples_rows_independently(buffer: ReplayBuffer) -> bool:
    is_random = type(buffer.sampler) is RandomSampler or isinstance(buffer.sampler, MixedSampler)
    return is_random and buffer.storage.ndim == 1 and not has_sample_unit(buffer) and len(buffer.transform) == 0


def sample_batches(buffer: ReplayBuffer, batch_count: int, device: torch.device | str | None) -> Iterator[FlatBatch]:
    """Lazily sample `batch_count` batches from `buffer` and move them to `device`."""
    max_group_size = count_batches_per_sample(buffer)
    for start in range(0, batch_count, max_group_size):
        group_size = min(max_group_size, batch_count - start)
        if not _samples_rows_independently(buffer):
            yield from split_batches(buffer.sample(), 1, device)
            continue
        index, sample_info = buffer.sampler.sample(buffer.storage, group_size * buffer.batch_size)
        if isinstance(buffer, MixedReplayBuffer):
            columns = buffer.gather(index) | sample_info
            yield from _split_columns(columns, index.shape, group_size, device or buffer.storage.device)
        else:
            yield from split_batches(buffer[index], group_size, device)


def split_batches(
    transitions: TensorDictBase, batch_count: int, device: torch.device | str | None = None
) -> list[FlatBatch]:
    """Split the tensors of `transitions` into `batch_count` batches of equal size."""
    columns = {key: value for key, value in transitions.items(True, True) if torch.is_tensor(value)}
    return _split_columns(columns, transitions.shape, batch_count, device)


def _split_columns[Key: NestedKey](
    columns: Mapping[Key, Tensor], shape: torch.Size, batch_count: int, device: torch.device | str | None
) -> list[FlatBatch]:
    stacked_columns = [column.to(device).contiguous().unflatten(0, (batch_count, -1)) for column in columns.values()]
    tensor_specs = tuple((column.shape[1:], column.dtype, column.device) for column in stacked_columns)
    layout = BatchLayout(tuple(columns), torch.Size([shape[0] // batch_count, *shape[1:]]), tensor_specs)
    return [FlatBatch(layout, stacked_columns, index) for index in range(batch_count)]
