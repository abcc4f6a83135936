"""Sorts rows into episode order, and finds discontinuities in a clock (a step counter or timestamps)."""

import math
from collections.abc import Mapping

import numpy as np

from torchrl_suf.data.memory import allocate_array, split_rows
from torchrl_suf.data.reader import ColumnTree
from torchrl_suf.errors import InputError

GAP_PERIODS = 1.5  # a longer clock interval implies a missing row
GAP_DEVIATIONS = 4  # unless it is within this many median absolute deviations of the period
REGULAR_FRACTION = 0.45  # minimum fraction of intervals near the period; a shuffled file has about 0.2
SEQUENTIAL_FRACTION = 0.7  # the same within episodes; higher because short ones are often regular by chance
MIN_REGULAR_INTERVALS = 6
PAUSE_PERIODS = 10  # with a gapless step counter, a shorter timestamp interval is a late sample
MAX_SHUFFLED_BLOCK_ROWS = 4  # the mean number of consecutive rows with one id


def find_row_order(
    ids: np.ndarray | None, clock: np.ndarray | None, *, is_counter: bool, may_interleave: bool
) -> np.ndarray | None:
    """Returns the permutation that sorts the rows, or None for the identity. Episodes keep their first-seen order."""
    if ids is not None:
        order = _order_by_episode(ids, clock, is_counter, may_interleave)
    else:
        order = None if clock is None else _order_by_clock(clock, is_counter)
    return None if order is None or (np.diff(order) == 1).all() else order


def reorder_rows(column: ColumnTree, order: np.ndarray) -> ColumnTree:
    """Reads `column` sequentially, as HDF5 requires. A column of the wrong length is returned for later validation."""
    if isinstance(column, Mapping):
        return {name: reorder_rows(part, order) for name, part in column.items()}
    if column.shape[:1] != order.shape:
        return column
    ordered, destinations = allocate_array(column.shape, column.dtype), np.argsort(order)
    for row_slice in split_rows(len(order), column.dtype.itemsize * math.prod(column.shape[1:])):
        ordered[destinations[row_slice]] = column[row_slice]
    return ordered


def find_clock_breaks(clock: np.ndarray, known_ends: np.ndarray, is_counter: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns masks of the rows after which `clock` restarts and of those after which it skips a period."""
    deltas = np.diff(clock)
    restarts = deltas <= 0 if is_counter and deltas.any() else deltas < 0
    positive_deltas = deltas[(deltas > 0) & ~known_ends[:-1]]
    limit = np.inf
    if is_counter and len(positive_deltas) and (positive_deltas == 1).mean() > 1 / 3:
        limit = GAP_PERIODS
    elif len(positive_deltas):
        period = _compute_median(positive_deltas)
        limit = max(GAP_PERIODS * period, period + GAP_DEVIATIONS * _compute_median(np.abs(positive_deltas - period)))
    return np.append(restarts, False), np.append(deltas > limit, False)


def find_pauses(times: np.ndarray) -> np.ndarray:
    """Marks the rows after which `times` advances by more than `PAUSE_PERIODS` typical intervals."""
    deltas = np.diff(times, append=times[-1])
    positive_deltas = deltas[deltas > 0]
    interval = np.quantile(positive_deltas, 0.75, method="lower") if len(positive_deltas) else np.inf
    return deltas > PAUSE_PERIODS * interval


def compute_period(clock: np.ndarray, ends: np.ndarray) -> float:
    """Returns the median positive clock interval within episodes, or NaN if there is none."""
    deltas = np.diff(clock)
    positive_deltas = deltas[(deltas > 0) & ~ends[:-1]]
    return _compute_median(positive_deltas) if len(positive_deltas) else np.nan


def is_shuffled(ids: np.ndarray, flagged: np.ndarray) -> bool:
    """Whether ids alternate irregularly, and most episodes have their one flag before their last row."""
    if MAX_SHUFFLED_BLOCK_ROWS * np.count_nonzero(ids[1:] != ids[:-1]) < len(ids):
        return False
    order = np.argsort(ids, stable=True)
    is_last = np.append(ids[order][1:] != ids[order][:-1], True)
    distances = np.diff(order)[~is_last[:-1]]
    if 2 * np.count_nonzero(distances[1:] != distances[:-1]) <= len(distances) and not (distances == 1).any():
        return False  # parallel environments that log in round-robin order
    if (distances == 1).all():
        return False
    flag_counts = np.diff(flagged[order].cumsum()[is_last], prepend=0)
    is_misplaced = (flag_counts == 1) & ~flagged[order][is_last]
    return bool(2 * is_misplaced.sum() > np.count_nonzero(flag_counts))


def _order_by_episode(
    ids: np.ndarray, clock: np.ndarray | None, is_counter: bool, may_interleave: bool
) -> np.ndarray | None:
    is_same = ids[1:] == ids[:-1]
    starts = np.flatnonzero(np.append(True, ~is_same))
    _, first_blocks, block_ids = np.unique(ids[starts], return_index=True, return_inverse=True)
    is_ascending = clock is None or (np.diff(clock)[is_same] > 0).all()
    if is_ascending and len(first_blocks) == len(starts):
        return None
    ranks = np.repeat(first_blocks[block_ids], np.diff(starts, append=len(ids)))
    has_blocks = 2 * len(starts) <= len(ids)  # a repeated id may then denote a new episode
    if clock is None:
        return np.argsort(ranks, stable=True) if may_interleave or not has_blocks else None
    grouped = np.argsort(ranks, stable=True)
    if (np.diff(clock[grouped])[np.diff(ranks[grouped]) == 0] > 0).all():
        return grouped
    order = np.lexsort((clock, ranks))
    if not is_counter and _has_overlapping_timelines(clock, ranks, grouped, order, has_blocks and bool(is_ascending)):
        return None if has_blocks else grouped
    if not ((np.diff(ranks[order]) == 0) & (np.diff(clock[order]) == 0)).any():
        return order
    if has_blocks and is_ascending:
        return None
    if is_counter and may_interleave:
        raise InputError("two rows have the same episode and step: give each episode a unique id")
    return _order_by_episode(ids, None, is_counter, may_interleave)  # a coarse clock cannot order its ties


def _has_overlapping_timelines(
    clock: np.ndarray, ranks: np.ndarray, grouped: np.ndarray, order: np.ndarray, is_sequential: bool
) -> bool:
    """Whether `order` inserts rows between samples that are one period apart, so that an id has several timelines.

    That indicates a second session or a clock that was set back, whereas a row that was written late fills a gap.
    """
    is_same = np.diff(ranks[grouped]) == 0
    deltas = np.diff(clock[grouped])
    is_forward = is_same & (deltas > 0)
    if not is_forward.any():
        return False
    period = _compute_median(deltas[is_forward])
    regular_count = np.count_nonzero(is_same & (np.abs(deltas - period) <= period / 2))
    if not is_sequential and regular_count < max(MIN_REGULAR_INTERVALS, SEQUENTIAL_FRACTION * is_same.sum()):
        return False
    destinations = np.empty_like(order)
    destinations[order] = np.arange(len(order))
    separated = deltas[is_forward & (np.diff(destinations[grouped]) > 1)]
    return bool(2 * np.count_nonzero(separated < GAP_PERIODS * period) > len(separated))


def _order_by_clock(clock: np.ndarray, is_counter: bool) -> np.ndarray | None:
    """Sorts one timeline, but not episodes that each restart the clock."""
    deltas = np.diff(clock)
    if (deltas >= 0).all():
        return None
    order, positive_deltas = np.argsort(clock, stable=True), deltas[deltas > 0]
    min_delta = np.diff(clock[order]).min()
    if not len(positive_deltas):
        return np.arange(len(clock))[::-1]
    period = _compute_median(positive_deltas)
    if (np.abs(deltas[deltas != 0] - period) <= period / 2).mean() >= REGULAR_FRACTION:
        ranks, rows = np.zeros(len(clock), int), np.arange(len(clock))
        is_one_timeline = min_delta > positive_deltas.min() / 2 and (
            is_counter or not _has_overlapping_timelines(clock, ranks, rows, order, is_sequential=False)
        )
        return order if is_one_timeline else None
    if min_delta > 0:
        return order
    if ((deltas < 0) & (clock[1:] > clock.min())).mean() > 0.25:
        role = "step" if is_counter else "time"
        hint = f"""add a column `episode`, or keep the file's order with --columns '{{"{role}": []}}'"""
        raise InputError(f"the {role} values repeat and are out of order: {hint}")
    return None


def _compute_median(values: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, method="lower"))
