"""The transitions that a run has collected, in append-only files, so that each checkpoint writes only new rows."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase

from torchrl_suf.core.storage import load_state, save_state
from torchrl_suf.data.episodic import EpisodeSelector
from torchrl_suf.data.formats.in_memory import read_arrays
from torchrl_suf.data.reader import DatasetReader
from torchrl_suf.data.roles import ColumnSelection
from torchrl_suf.errors import InputError

COLLECTED_DIRECTORY = "collected"
EPISODE_IDS = ("collector", "traj_ids")
MAX_UNSAVED_TENSORS = 2000  # then they are concatenated, because per-tensor overhead exceeds one step's data


class TransitionLog:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._saved_count = 0
        self.max_file_bytes = 2**16  # the largest file saved so far, or this initial estimate
        self._unsaved: dict[NestedKey, list[torch.Tensor]] = defaultdict(list)

    def add(self, rows: TensorDictBase) -> TensorDictBase:
        for key, values in rows.items(True, True):
            tensors = self._unsaved[key]
            tensors.append(cast(torch.Tensor, values))
            if len(tensors) > MAX_UNSAVED_TENSORS:
                tensors[:] = [torch.cat(tensors)]
        return rows

    def save(self) -> None:
        if self._unsaved:
            rows = TensorDict({key: torch.cat(tensors) for key, tensors in self._unsaved.items()})
            self._directory.mkdir(exist_ok=True)
            save_state(path := self._directory / f"{self._saved_count:012d}.safetensors", {"rows": rows.to_dict()})
            self.max_file_bytes = max(self.max_file_bytes, path.stat().st_size)
            self._saved_count += len(rows["action"])
            self._unsaved.clear()

    def restore(self, count: int) -> Iterator[TensorDictBase]:
        """Yields the first `count` rows, which the checkpoint covers. Later files are renamed to `unused-*`."""
        for path in _list_files(self._directory):
            if int(path.stem) >= count:
                path.rename(path.with_name(f"unused-{time.time_ns()}-{path.name}"))
            elif int(path.stem) == self._saved_count:
                yield (rows := _read_file(path))
                self._saved_count += len(rows)
        if self._saved_count != count:
            raise InputError(f"{self._directory} is missing the rows from index {self._saved_count}")


def read_collected_rows(directory: Path) -> TensorDictBase:
    """Returns all saved rows in collection order."""
    return TensorDict.cat([_read_file(path) for path in _list_files(directory)])


def read_collected(directory: Path, selection: ColumnSelection) -> DatasetReader:
    rows = read_collected_rows(directory)
    if ("next", "success") in rows:
        raise InputError("a run of decorate collects residuals, not actions: record its policy with `collect`")
    ignored_roles = EpisodeSelector(selection, None).ignored_roles
    columns = {role: names for role, names in selection.columns.items() if role not in ignored_roles}
    reader = read_arrays(rows[torch.argsort(rows[EPISODE_IDS], stable=True)], ColumnSelection(columns))
    return replace(reader, ignored_roles=ignored_roles)


def _list_files(directory: Path) -> list[Path]:
    return sorted(directory.glob("[0-9]*.safetensors"))


def _read_file(path: Path) -> TensorDict:
    columns = load_state(path)["rows"]
    return TensorDict(columns, [len(columns["action"])])
