"""Reads `.npz` files: flat columns, as Stable-Baselines saves them, or the imitation library's trajectories."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from zipfile import ZipFile

import numpy as np

from torchrl_suf.data.columns import read_named_arrays
from torchrl_suf.data.episodic import restrict_selection
from torchrl_suf.data.formats.imitation import read_imitation_arrays
from torchrl_suf.data.limits import require_plausible_size
from torchrl_suf.data.memory import allocate_array, split_rows
from torchrl_suf.data.reader import DatasetReader
from torchrl_suf.data.roles import ColumnSelection
from torchrl_suf.errors import InputError

HEADER_READERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}


def read_npz(path: Path, selection: ColumnSelection) -> DatasetReader:
    with ZipFile(path) as archive:
        require_plausible_size(sum(member.file_size for member in archive.infolist()), path.stat().st_size)
        arrays = _NpzArrays(archive)
        if {"acts", "indices"} <= set(arrays):
            return read_imitation_arrays(arrays, restrict_selection(selection))
        return read_named_arrays(arrays, selection, {name: arrays.read_shape(name) for name in arrays})


class _NpzArrays(Mapping[str, np.ndarray]):
    """Like the result of `np.load`, but never unpickles, and memory-maps large arrays."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        self._names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def read_shape(self, name: str) -> tuple[int, ...]:
        """Returns `()` for an unsupported header version, which is an error only if the array is used."""
        with self._archive.open(f"{name}.npy") as file:
            read_header = HEADER_READERS.get(np.lib.format.read_magic(file))
            return read_header(file)[0] if read_header else ()

    def __getitem__(self, name: str) -> np.ndarray:
        member = self._archive.getinfo(f"{name}.npy")
        with self._archive.open(member) as file:
            shape, is_fortran, dtype = HEADER_READERS[np.lib.format.read_magic(file)](file)
            if dtype.hasobject:
                raise InputError(f"the array {name} is pickled, so it is not loaded: save rows of equal length")
            byte_count = math.prod(shape) * dtype.itemsize
            if byte_count != member.file_size - file.tell():
                raise InputError(f"the array {name} declares the shape {shape}, but has {member.file_size} bytes")
            content = allocate_array([byte_count], np.uint8)
            for row_slice in split_rows(byte_count, 1):
                content[row_slice] = np.frombuffer(file.read(row_slice.stop - row_slice.start), np.uint8)
        return content.view(dtype).reshape(shape, order="F" if is_fortran else "C")
