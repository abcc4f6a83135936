"""Allocates large arrays, in memory or in a memory-mapped temporary file, and processes them in chunks."""

import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import DTypeLike
from tensordict import TensorDict, TensorDictBase

from torchrl_suf.errors import InputError

MAX_BYTES_IN_MEMORY = 2**30  # per array
CHUNK_BYTES = 8 * 2**20


def allocate_array(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if byte_count <= MAX_BYTES_IN_MEMORY:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:  # unlinked, so it is removed even if the process is killed
        if byte_count > shutil.disk_usage(directory := tempfile.gettempdir()).free:
            raise InputError(f"{byte_count / 1e9:.1f} GB do not fit in {directory}: set TMPDIR to a larger disk")
        if hasattr(os, "posix_fallocate"):  # otherwise a disk that fills up later causes SIGBUS
            os.posix_fallocate(file.fileno(), 0, byte_count)
        return np.asarray(np.memmap(file, dtype, "r+", shape=tuple(shape)))


def split_rows(row_count: int, row_bytes: int) -> Iterator[slice]:
    chunk_length = max(1, CHUNK_BYTES // max(1, row_bytes))
    return (slice(start, min(start + chunk_length, row_count)) for start in range(0, row_count, chunk_length))


def split_tensordict(rows: TensorDictBase) -> Iterator[slice]:
    return split_rows(len(rows), rows.bytes() // max(1, len(rows)))


def map_rows(
    function: Callable[[TensorDictBase], TensorDictBase],
    rows: TensorDictBase,
    extra_row_count: int = 0,
    device: torch.device | str = "cpu",
) -> TensorDict:
    """Applies `function` to `rows` in chunks, and appends `extra_row_count` uninitialized rows to the result."""
    row_count = len(rows) + extra_row_count

    def allocate_column(example: torch.Tensor) -> torch.Tensor:
        shape = (row_count, *example.shape[1:])
        if torch.device(device).type != "cpu":
            return example.new_empty(shape, device=device)
        raw = allocate_array([math.prod(shape) * example.element_size()], np.uint8)
        return torch.from_numpy(raw).view(example.dtype).reshape(shape)

    first_slice, *other_slices = list(split_tensordict(rows)) or [slice(0, 0)]
    mapped = function(rows[first_slice] if len(rows) else rows.copy())
    result = cast(TensorDict, mapped.apply(allocate_column, batch_size=[row_count], device=torch.device(device)))
    if len(rows):
        result[first_slice] = mapped.to(device)
    for row_slice in other_slices:
        result[row_slice] = function(rows[row_slice]).to(device)
    return result
