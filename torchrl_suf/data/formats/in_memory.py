"""Reads a dict of arrays or a TensorDict, and writes the copy from which a run resumes."""

from collections import UserDict
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path

import h5py
import numpy as np
import torch
from tensordict import TensorDictBase

from torchrl_suf.data.columns import read_named_arrays
from torchrl_suf.data.episodic import SUCCESS_KEYS
from torchrl_suf.data.limits import MAX_NESTING, require_at_most
from torchrl_suf.data.reader import ColumnTree, DatasetReader
from torchrl_suf.data.roles import ColumnSelection
from torchrl_suf.errors import InputError

NEXT_STEP_KEYS = ("reward", "done", "terminated", "truncated", "success", "is_success")


def read_arrays(source: Mapping[str, object], selection: ColumnSelection) -> DatasetReader:
    arrays, stream_ends = dict(source.items()), None
    if isinstance(source, TensorDictBase) and source.ndim:
        arrays = dict(source.reshape(-1).items())
        stream = torch.arange(source.numel()) // max(1, source.shape[-1])  # one per row of a collector's batch
        stream_ends = np.diff(stream.numpy(), append=-1) != 0
        if (episode_ids := source.get(("collector", "traj_ids"), arrays.get("episode"))) is not None:
            arrays["episode"] = stream + len(stream) * episode_ids.flatten().cpu()
    if isinstance(next_step := arrays.pop("next", None), Mapping):
        arrays = {key: value for key, value in arrays.items() if key not in NEXT_STEP_KEYS or key not in next_step}
        arrays |= {f"next_{key}": value for key, value in next_step.items()}
    shapes = {name: _get_shape(values) for name, values in arrays.items()}
    return read_named_arrays(_LazyColumns(arrays), selection, shapes, stream_ends)


def _get_shape(values: object) -> tuple[int, ...] | None:
    """Returns the shape without converting `values`. For a list, it has at most two dimensions."""
    if isinstance(values, list | tuple):
        return (len(values), len(values[0])) if values and isinstance(values[0], Sized) else (len(values),)
    return None if isinstance(values, Mapping) else tuple(getattr(values, "shape", ()))


class _LazyColumns(UserDict):
    """Converts entries to NumPy on access, so unused entries may have any type."""

    def __getitem__(self, name: str) -> ColumnTree:
        return _convert_column(name, self.data[name], 0)


def _convert_column(name: str, values: object, depth: int) -> ColumnTree:
    require_at_most(depth, MAX_NESTING, "levels of nesting")
    if isinstance(values, Mapping):
        is_info = depth == 0 and name in ("info", "infos")  # whose other entries may have any type
        keys = [key for key in values.keys() if not is_info or key in SUCCESS_KEYS]  # noqa: SIM118
        return {key: _convert_column(f"{name}/{key}", values[key], depth + 1) for key in keys}
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    try:
        return np.asarray(values)
    except ValueError as error:
        rows = list(values) if isinstance(values, Iterable) else []
        ragged_row = next((row for row, value in enumerate(rows) if np.size(value) != np.size(rows[0])), 0)
        raise InputError(f"row {ragged_row} of {name} differs in length from row 0") from error


def write_transitions(path: Path, transitions: TensorDictBase) -> None:
    """Writes `transitions` as flat HDF5 columns that `load_dataset` reads back unchanged."""
    with h5py.File(path, "w") as file:
        for key, values in transitions.items(True, True):
            name = key if isinstance(key, str) else "/".join(key)
            file[name.replace("next/", "next_", 1) if name.startswith("next/") else name] = values.numpy()
