"""Validates datasets and converts them to TorchRL's transition layout."""

import math
import zlib
from collections.abc import Iterable

import h5py
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from torchrl_suf.data.limits import MAX_COLUMNS, MAX_ROW_ELEMENTS, require_at_most
from torchrl_suf.data.memory import allocate_array, split_rows
from torchrl_suf.data.reader import Column, ColumnTree, Steps, flatten_tree, is_numeric_array
from torchrl_suf.data.success import infer_success, move_episode_labels
from torchrl_suf.errors import InputError

Key = tuple[str, ...]
Mask = np.ndarray | None
REWARD = ("next", "reward")
SUCCESS = ("next", "success")
END_FLAGS = ("done", "terminated", "truncated")
DISPLAY_NAMES = {"observation": "observations", "action": "actions", "reward": "rewards"}


class TransitionBuilder:
    """Accumulates `Steps` into validated float32 transitions in TorchRL's layout.

    If next observations are not stored, an episode's last row has none. A terminated row is not bootstrapped, so it is
    kept with its own observation as the next one. A truncated row is dropped, unless it has a bonus or a penalty or
    `keep_incomplete_rows` is set.
    """

    def __init__(self, row_count: int, keep_incomplete_rows: bool = False, sort_entries: bool = True) -> None:
        self.incomplete_row_count = 0
        self.has_rewards = True
        self._capacity, self._row_count = row_count, 0
        self._keep_incomplete_rows, self._sort_entries = keep_incomplete_rows, sort_entries
        self._columns: dict[Key, np.ndarray] = {}
        self._success: np.ndarray | None = None
        self._unlabeled: list[tuple[slice, bool]] = []  # (rows, has_rewards) of each source without success flags
        self._first_source: str | None = None

    def add_source(self, name: str, episodes: Iterable[Steps]) -> None:
        first_row, has_rewards, has_success = self._row_count, True, False
        for steps in episodes:
            if len(steps.ends):
                self._add_steps(steps)
                has_rewards &= steps.reward is not None
                has_success |= steps.success is not None
        self.has_rewards &= has_rewards
        if self._columns:
            self._first_source = self._first_source or name
        if not has_success and self._row_count > first_row:
            self._unlabeled.append((slice(first_row, self._row_count), has_rewards))

    def _add_steps(self, steps: Steps) -> None:
        row_count = len(steps.ends)
        if self._row_count + row_count > self._capacity:
            raise InputError(f"the dataset has more than the {self._capacity} steps that its metadata declares")
        sources = _validate_columns(steps, self._sort_entries)
        self._allocate_columns(sources, steps)
        ends, terminated, success = steps.ends, steps.terminated, steps.success
        # Imitation does not bootstrap, so it ignores implied terminations.
        if steps.implied_terminations is not None and not self._keep_incomplete_rows:
            terminated = terminated.copy()
            terminated[steps.implied_terminations] = True
        truncated = ends & ~terminated if steps.truncated is None else ends & (steps.truncated | ~terminated)
        keep_mask = None
        if steps.next_observation is None and (incomplete := ends & ~terminated).any():
            if steps.informative_ends is not None:
                incomplete[steps.informative_ends] = False
            self.incomplete_row_count += int(incomplete.sum())
            if not self._keep_incomplete_rows:
                keep_mask, new_ends = ~incomplete, np.roll(incomplete, -1) & ~ends
                ends, truncated = ends | new_ends, truncated | new_ends
                success = None if success is None else success | (np.roll(success, -1) & new_ends)
        new_rows = slice(self._row_count, self._row_count + (row_count if keep_mask is None else int(keep_mask.sum())))
        for key, source in sources.items():
            is_shifted = key[:2] == ("next", "observation") and steps.next_observation is None
            shift = ~steps.ends if is_shifted else None
            _copy_rows(source, self._columns[key][new_rows], keep_mask, shift, _describe_key(key, steps))
        for name, values in zip(END_FLAGS, (ends, terminated, truncated), strict=True):
            self._columns["next", name][new_rows, 0] = values if keep_mask is None else values[keep_mask]
        if success is not None:
            if self._success is None:
                self._success = np.zeros((self._capacity, 1), bool)
            if new_rows.stop > new_rows.start:
                success = success if keep_mask is None else success[keep_mask]
                self._success[new_rows, 0] = move_episode_labels(success, self._columns["next", "done"][new_rows, 0])
        self._row_count = new_rows.stop

    def build_tensordict(self) -> TensorDict:
        if self._row_count == 0:
            cause = ": it has no next observations, and no episode of two steps" if self.incomplete_row_count else ""
            raise InputError(f"the dataset has no transitions{cause}")
        arrays = {key: values for key, values in self._columns.items() if self.has_rewards or key != REWARD}
        if self._success is not None:
            arrays[SUCCESS] = self._success
            for rows, has_rewards in self._unlabeled:
                ends, terminated = (self._columns["next", name][rows, 0] for name in ("done", "terminated"))
                rewards = self._columns[REWARD][rows, 0] if has_rewards else None
                self._success[rows, 0] = infer_success(rewards, ends, terminated)
        columns = {key: torch.from_numpy(values[: self._row_count]) for key, values in arrays.items()}
        return TensorDict(columns, [self._row_count])

    def _allocate_columns(self, sources: dict[Key, Column], steps: Steps) -> None:
        shapes = {key: tuple(source.shape[1:]) for key, source in sources.items()} | {REWARD: (1,)}
        if not self._columns:
            self._columns = {key: allocate_array((self._capacity, *shape), np.float32) for key, shape in shapes.items()}
            self._columns |= {("next", name): np.empty((self._capacity, 1), bool) for name in END_FLAGS}
        expected_shapes = {key: values.shape[1:] for key, values in self._columns.items() if values.dtype != bool}
        for key in sorted(expected_shapes.keys() | shapes.keys(), key=len):
            actual, expected = shapes.get(key, "none"), expected_shapes.get(key, "none")
            if actual != expected and {actual, expected} != {(), (1,)}:
                earlier = f"those of {self._first_source}" if self._first_source else "the earlier ones"
                raise InputError(f"{_describe_key(key, steps)} have shape {actual}, where {earlier} have {expected}")


def create_empty_transitions(action_size: int, **observation_sizes: int) -> TensorDict:
    """Returns a TensorDict of zero transitions. `observation_sizes` has the size of each observation-like key."""
    columns = {name: torch.zeros(0, width) for name, width in observation_sizes.items()}
    end_flags = {name: torch.zeros(0, 1, dtype=torch.bool) for name in ("done", "terminated")}
    next_step = columns | end_flags | {"reward": torch.zeros(0, 1)}
    return TensorDict(columns | {"action": torch.zeros(0, action_size), "next": next_step}, [0])


def compute_checksum(rows: TensorDictBase) -> int:
    """Returns the CRC-32 of `rows` without the success flags, which the checksums in stored runs do not cover."""
    checksum = 0
    for key in sorted(set(rows.keys(True, True)) - {SUCCESS}, key=str):
        checksum = zlib.crc32(rows[key].contiguous().numpy().data, checksum)
    return checksum


def _validate_columns(steps: Steps, sort_entries: bool) -> dict[Key, Column]:
    """Validates the types, shapes and sizes of the arrays in `steps`, and returns them by key."""
    row_count = len(steps.ends)
    leaves = flatten_tree(steps.observation)
    next_leaves = leaves if steps.next_observation is None else flatten_tree(steps.next_observation)
    if sort_entries:
        leaves, next_leaves = dict(sorted(leaves.items())), dict(sorted(next_leaves.items()))
    candidates: dict[Key, ColumnTree] = {("observation", *key): values for key, values in leaves.items()}
    candidates |= {("next", "observation", *key): values for key, values in next_leaves.items()}
    candidates |= {("action",): steps.action} | ({} if steps.reward is None else {REWARD: steps.reward})
    sources: dict[Key, Column] = {}
    for key, values in candidates.items():
        if not is_numeric_array(values):
            raise InputError(f"{_describe_key(key, steps)} are not an array of numbers")
        if values.shape[0] != row_count:
            subject = f"{steps.episode} has" if steps.episode else "there are"
            raise InputError(f"{subject} {values.shape[0]} {_describe_key(key)} for {row_count} actions")
        if not (size := math.prod(values.shape[1:])) or (key == REWARD and size != 1):
            raise InputError(f"{_describe_key(key, steps)} have {size} elements per row")
        sources[key] = values
    if not leaves or {key: v.shape for key, v in leaves.items()} != {key: v.shape for key, v in next_leaves.items()}:
        raise InputError("the observations are empty, or the next observations differ from them in names or shapes")
    require_at_most(len(leaves), MAX_COLUMNS, "entries in an observation")
    for part in (leaves.values(), [sources["action",]]):
        require_at_most(sum(math.prod(values.shape[1:]) for values in part), MAX_ROW_ELEMENTS, "elements per row")
    if sources["action",].dtype.kind in "iub":
        raise InputError("the actions are discrete; only continuous (Box) actions are supported")
    return sources


def _describe_key(key: Key, steps: Steps | None = None) -> str:
    is_next = key[:2] == ("next", "observation")
    first, *rest = key[1:] if key[0] == "next" else key
    name = ("next " if is_next else "") + "/".join([DISPLAY_NAMES[first], *rest])
    return name if steps is None else f"{steps.episode}'s {name}" if steps.episode else f"the {name}"


def _copy_rows(source: Column, target: np.ndarray, mask: Mask, shift: Mask, name: str) -> None:
    """Copies the rows in `mask` from `source` to `target`, reading row i at i + `shift[i]`. Rejects NaN and inf."""
    offset = 0
    for row_slice in split_rows(source.shape[0], target[:1].nbytes):
        start, stop, rows = row_slice.start, row_slice.stop, None
        if mask is not None or shift is not None:
            rows = np.arange(start, stop)
            rows = (rows if shift is None else rows + shift[row_slice])[... if mask is None else mask[row_slice]]
        chunk = target[offset : offset + (stop - start if rows is None else len(rows))]
        with np.errstate(over="ignore"):
            if rows is not None:
                chunk[:] = source[start : stop + 1].take(rows - start, 0).reshape(chunk.shape)
            elif isinstance(source, h5py.Dataset) and source.dtype == chunk.dtype:
                source.read_direct(chunk.reshape(len(chunk), *source.shape[1:]), row_slice)
            else:
                chunk[:] = source[row_slice].reshape(chunk.shape)
        if not math.isfinite(torch.from_numpy(chunk).sum()):  # one pass and no copy if all values are finite
            invalid_rows = np.flatnonzero(~np.isfinite(chunk).reshape(len(chunk), -1).all(1))
            if len(invalid_rows):
                row = start + invalid_rows[0] if rows is None else rows[invalid_rows[0]]
                if np.isfinite(values := source[row : row + 1]).all():
                    largest = values.flat[np.abs(values).argmax()]
                    raise InputError(f"{name} contain {largest:g} at row {row}, which overflows float32")
                raise InputError(f"{name} contain NaN or infinity, first at row {row}")
        offset += len(chunk)
