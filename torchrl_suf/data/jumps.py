"""Detects jumps: rows whose next observation differs from the observation of the following row."""

import math
from collections.abc import Mapping

import numpy as np

from torchrl_suf.data.memory import split_rows
from torchrl_suf.data.reader import Column, ColumnTree, is_numeric_array

SAMPLED_ROWS = 1024


def find_jumps(current: ColumnTree, following: ColumnTree, row_count: int) -> np.ndarray | None:
    """Marks the jumps, at float32 precision. Returns None if the two columns have no comparable arrays."""
    if not (pairs := _pair_leaves(current, following, row_count)):
        return None
    jumps = np.zeros(row_count, bool)
    for leaf, next_leaf in pairs:
        width = math.prod(leaf.shape[1:])
        for row_slice in split_rows(row_count - 1, 8 * width):
            with np.errstate(over="ignore"):
                expected = np.asarray(next_leaf[row_slice], np.float32)
                actual = np.asarray(leaf[row_slice.start + 1 : row_slice.stop + 1], np.float32)
            jumps[row_slice.start + np.flatnonzero(expected != actual) // width] = True
    jumps[-1] = True
    return jumps


def is_mostly_jumps(jumps: np.ndarray, ends: np.ndarray) -> bool:
    """Whether most non-final rows are jumps, as with shuffled rows or separately measured next observations."""
    return bool(2 * np.count_nonzero(jumps & ~ends) > np.count_nonzero(~ends))


def is_sequential(current: ColumnTree, following: ColumnTree, row_count: int) -> bool:
    """Whether a next observation is much nearer to the following row's observation than to a distant row's."""
    is_nearer = []
    for leaf, next_leaf in _pair_leaves(current, following, row_count):
        actual = np.asarray(leaf[1 : SAMPLED_ROWS + 1], float)
        expected = np.asarray(next_leaf[: len(actual)], float)
        near, far = (np.median(np.abs(expected - np.roll(actual, shift, 0)), 0) for shift in (0, len(actual) // 2))
        is_nearer += np.ravel(near < far / 2)[np.ravel(far > 0)].tolist()
    return 2 * sum(is_nearer) > len(is_nearer)


def find_discontinuities(observation: ColumnTree, ends: np.ndarray) -> np.ndarray | None:
    """Marks the `ends` after which the observation changes by more than twice its maximum change within episodes.

    Returns None if no observation dimension is smooth enough for this test.
    """
    result = None
    for leaf, _ in _pair_leaves(observation, observation, len(ends)):
        width = math.prod(leaf.shape[1:])
        max_change, low, high = np.zeros(width), np.full(width, np.inf), np.full(width, -np.inf)
        end_changes = []
        for row_slice in split_rows(len(ends) - 1, 16 * width):
            values = np.asarray(leaf[row_slice.start : row_slice.stop + 1], float)
            values = values.reshape(len(values), width)
            with np.errstate(invalid="ignore"):
                changes = np.abs(np.diff(values, axis=0))
            max_change = np.maximum(max_change, changes[~ends[row_slice]].max(0, initial=0))
            low, high = np.minimum(low, values.min(0)), np.maximum(high, values.max(0))
            end_changes.append(changes[ends[row_slice]])
        if ((max_change > 0) & (high > low + 4 * max_change)).any():
            result = np.zeros(len(ends), bool) if result is None else result
            result[np.flatnonzero(ends[:-1])] |= (np.concatenate(end_changes) > 2 * max_change).any(1)
    return result


def _pair_leaves(current: ColumnTree, following: ColumnTree | None, row_count: int) -> list[tuple[Column, Column]]:
    if isinstance(current, Mapping) and isinstance(following, Mapping):
        return [pair for name, part in current.items() for pair in _pair_leaves(part, following.get(name), row_count)]
    if not (is_numeric_array(current) and is_numeric_array(following)):
        return []
    return [(current, following)] if current.shape == following.shape and len(current) == row_count else []
