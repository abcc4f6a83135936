"""Builds a `DatasetReader` from columns with one row per step."""

import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np

from torchrl_suf.data.endings import read_clock
from torchrl_suf.data.limits import MAX_ROWS, require_at_most
from torchrl_suf.data.ordering import find_row_order, is_shuffled, reorder_rows
from torchrl_suf.data.reader import ColumnTree, DatasetReader, is_array, read_flags, read_scalar_column
from torchrl_suf.data.roles import OPTIONAL_ROLES, ColumnSelection, Roles, find_roles, get_column_names, require_roles
from torchrl_suf.errors import InputError

logger = logging.getLogger(__name__)

Shapes = Mapping[str, Sequence[int] | None]  # None for a group of arrays
INFO_SUCCESS_KEYS = [(group, key) for group in ("infos", "info") for key in ("success", "is_success")]


class ConcatenatedColumn:
    """A lazy concatenation of columns along the feature dimension."""

    def __init__(self, columns: Sequence[ColumnTree]) -> None:
        self._parts = parts = [column for column in columns if is_array(column)]
        if len(parts) != len(columns) or len(set(map(len, parts))) != 1:
            raise InputError("concatenated columns must be arrays of equal length")
        self.shape = (parts[0].shape[0], sum(math.prod(part.shape[1:]) for part in parts))
        self.dtype = np.result_type(*(part.dtype for part in parts))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        arrays = (part[rows] for part in self._parts)
        return np.concatenate([array.reshape(len(array), math.prod(array.shape[1:])) for array in arrays], axis=1)


def read_named_arrays(
    arrays: Mapping[str, ColumnTree], selection: ColumnSelection, shapes: Shapes, stream_ends: np.ndarray | None = None
) -> DatasetReader:
    """Assigns roles to `arrays` by name. `stream_ends` marks the last row of each sub-environment."""
    vector_names = {name for name, shape in shapes.items() if shape is None or math.prod(shape[1:]) > 1}
    roles = find_roles(list(arrays), selection, vector_names)
    require_roles(roles, list(arrays))
    role_arrays = {role: [arrays[name] for name in roles[role]] for role in roles if role not in OPTIONAL_ROLES}
    columns = {role: parts[0] if len(parts) == 1 else ConcatenatedColumn(parts) for role, parts in role_arrays.items()}
    if not is_array(columns["action"]):
        raise InputError("the actions are not an array of numbers")
    for role in OPTIONAL_ROLES:
        if role in selection.optional_roles:
            columns |= _read_optional_column(role, arrays, roles.get(role, []), shapes, len(columns["action"]))
        elif role in roles:
            columns[role] = arrays[roles[role][0]]
    if stream_ends is not None:
        columns["stream_ends"] = stream_ends
    return read_role_columns(columns, roles, may_interleave=False)


def read_role_columns(columns: Mapping[str, ColumnTree], roles: Roles, *, may_interleave: bool) -> DatasetReader:
    """Sorts `columns`, which are keyed by role, into episode order.

    Unless `may_interleave` is set or a clock orders the rows, each block of rows with a repeated id is a new episode.
    """
    row_count = len(columns["action"])
    require_at_most(row_count, MAX_ROWS, "rows")
    if row_count and "episode_lengths" not in columns:
        columns = _sort_rows(columns, row_count, may_interleave)
    column_names = get_column_names(roles)
    return DatasetReader(row_count, column_names=column_names, role_names=roles, columns=columns if row_count else None)


def is_flag_array(values: np.ndarray) -> bool:
    return values.dtype.kind in "fiub" and values.shape[1:] in ((), (1,)) and bool(np.isin(values, (0, 1)).all())


def _sort_rows(columns: Mapping[str, ColumnTree], row_count: int, may_interleave: bool) -> Mapping[str, ColumnTree]:
    episode_ids = read_scalar_column("the episode ids", columns["episode"], row_count) if "episode" in columns else None
    if episode_ids is None and "stream_ends" in columns and np.asarray(columns["stream_ends"])[:-1].any():
        return columns  # the sub-environments share one clock
    clock = read_clock(columns, row_count)
    if episode_ids is not None and clock is None:
        _require_unshuffled(columns, episode_ids)
    order = find_row_order(episode_ids, clock, is_counter="step" in columns, may_interleave=may_interleave)
    if order is None:
        return columns
    return {role: reorder_rows(column, order) for role, column in columns.items() if role != "stream_ends"}


def _require_unshuffled(columns: Mapping[str, ColumnTree], episode_ids: np.ndarray) -> None:
    flagged = np.zeros(len(episode_ids), bool)
    for role in ("done",) if "done" in columns else ("terminated", "truncated", "terminal"):
        if role in columns:
            flagged |= read_flags(f"the {role} flags", columns[role], len(episode_ids))
    if is_shuffled(episode_ids, flagged):
        hint = """add a `step` or `time` column, or name one with --columns '{"step": "NAME"}'"""
        if "next_observation" in columns:
            hint += """, or read rows as independent transitions with --columns '{"episode": []}'"""
        raise InputError(f"the rows are shuffled, since most episodes have rows after their end flag: {hint}")


def _read_optional_column(
    role: str, arrays: Mapping[str, ColumnTree], names: list[str], shapes: Shapes, row_count: int
) -> dict[str, np.ndarray]:
    """Returns the first candidate column whose values are valid for the optional `role`, keyed by that role."""
    candidates = [(name,) for name in names if shapes[name]] + (INFO_SUCCESS_KEYS if role == "success" else [])
    for name, *keys in candidates:
        group = arrays[name] if keys and shapes.get(name, ()) is None else None
        if keys and not (isinstance(group, Mapping) and keys[0] in group):
            continue
        try:
            values = np.asarray(group[keys[0]] if isinstance(group, Mapping) else arrays[name])
            if role == "time":
                read_clock({role: values}, row_count)
            elif not values.shape or not is_flag_array(values):
                raise InputError("the values must be true or false")
            return {role: values}
        except InputError as error:
            logger.warning("%s is not used as the %s: %s", "/".join([name, *keys]), role, error)
    return {}
