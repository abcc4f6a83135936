"""The unvalidated data that format readers return, and functions that read its columns."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol, TypeGuard

import numpy as np

from torchrl_suf.core.arrays import map_leaves
from torchrl_suf.data.limits import MAX_NESTING, require_at_most
from torchrl_suf.data.recorded_env import RecordedEnv
from torchrl_suf.errors import InputError


class Column(Protocol):
    """An array with one row per step that slices to NumPy, such as an `h5py.Dataset`."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


type ColumnTree = Column | Mapping[str, ColumnTree]


@dataclass(frozen=True)
class Steps:
    """Consecutive complete episodes. If `next_observation` is None, each row uses the next row's observation."""

    observation: ColumnTree
    next_observation: ColumnTree | None
    action: ColumnTree
    reward: ColumnTree | None
    ends: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray | None = None  # needed only for rows that are both truncated and terminated
    episode: str | None = None  # the label for error messages, if the steps form one episode
    success: np.ndarray | None = None
    implied_terminations: np.ndarray | None = None  # indices of last rows, inferred from reward or success
    informative_ends: np.ndarray | None = None  # indices of last rows to keep even without a next observation


@dataclass(frozen=True)
class DatasetReader:
    row_count: int
    read: Callable[[int | None], Iterable[Steps]] = lambda time_limit: ()  # unused if `columns` is set
    env: RecordedEnv | None = None
    first_seed: int | None = None  # the reset seed of the first episode
    column_names: dict[str, list[str]] = field(default_factory=dict)
    ignored_roles: frozenset[str] = frozenset()  # roles in the `columns` option that this format cannot apply
    role_names: dict[str, list[str]] = field(default_factory=dict)  # column names by role, including units
    columns: Mapping[str, ColumnTree] | None = None  # by role, in episode order; set if episode ends must be inferred


def build_episode(
    name: object,
    observation: ColumnTree,
    next_observation: ColumnTree | None,
    action: ColumnTree,
    reward: ColumnTree | None,
    terminated: Column | bool,
    truncated: Column | bool = False,
    success: np.ndarray | None = None,
) -> Steps:
    """`terminated` and `truncated` are arrays, or scalars for the last step. Only the last step ends the episode."""
    is_last, label = np.arange(len(action)) == len(action) - 1, f"episode {name}"
    terminated, truncated = (
        is_last & bool(flag) if isinstance(flag, bool) or flag.shape == () else read_flags(title, flag, len(action))
        for title, flag in ((f"{label}'s terminations", terminated), (f"{label}'s truncations", truncated))
    )
    return Steps(observation, next_observation, action, reward, is_last, terminated, truncated, label, success)


def split_observations(name: object, observations: ColumnTree, length: int) -> tuple[ColumnTree, ColumnTree]:
    """Splits `length + 1` observations into observations and next observations."""

    def read_leaf(values: Column) -> np.ndarray:
        if (count := len(values)) != length + 1:
            raise InputError(f"episode {name} has {count} observations, but its {length} actions need {length + 1}")
        return values[:]

    arrays = map_leaves(read_leaf, observations)
    return map_leaves(lambda values: values[:-1], arrays), map_leaves(lambda values: values[1:], arrays)


def flatten_tree(column: ColumnTree, key: tuple[str, ...] = ()) -> dict[tuple[str, ...], Column]:
    require_at_most(len(key), MAX_NESTING, "levels of nesting")
    if not isinstance(column, Mapping):
        return {key: column}
    return {path: leaf for name, part in column.items() for path, leaf in flatten_tree(part, (*key, str(name))).items()}


def is_array(column: object) -> TypeGuard[Column]:
    """False for scalars and mappings."""
    return bool(getattr(column, "shape", None))


def is_numeric_array(column: object) -> TypeGuard[Column]:
    return is_array(column) and column.dtype.kind in "fiub"


def read_scalar_column(name: str, values: ColumnTree, row_count: int) -> np.ndarray:
    if isinstance(values, Mapping) or values.shape not in ((row_count,), (row_count, 1)):
        raise InputError(f"{name} have shape {getattr(values, 'shape', 'of a group')}; expected shape ({row_count},)")
    return values[:].reshape(row_count)


def read_flags(name: str, values: ColumnTree, row_count: int) -> np.ndarray:
    column = read_scalar_column(name, values, row_count)
    if column.dtype != bool and len(invalid := np.flatnonzero((column != 0) & (column != 1))):
        raise InputError(f"{name} must be true or false, or 0 or 1, but row {invalid[0]} has {column[invalid[0]]}")
    return column.astype(bool, copy=False)
