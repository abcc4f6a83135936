"""Computes the lengths of episodes with missing rows, and detects those that reached a time limit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MAX_DROPPED_ROWS = 5  # a longer timestamp gap may separate two sessions that share an episode id


class Segments(NamedTuple):
    """Arrays with one element per contiguous range of rows. Gaps and file boundaries split an episode into segments."""

    row_counts: np.ndarray
    is_flagged: np.ndarray
    shares_id: np.ndarray  # with the previous segment
    starts_episode: np.ndarray  # according to a new id or a pause in the timestamps
    first_clock: np.ndarray
    last_clock: np.ndarray
    period: np.ndarray  # the median clock interval, or NaN without a clock
    is_counter: np.ndarray


class Lengths(NamedTuple):
    """The step count from the start of each segment's episode to the end of that segment."""

    certain: np.ndarray
    estimated: np.ndarray  # also counts gaps in timestamps, which may be late samples rather than dropped rows

    def match_length(self, length: float) -> np.ndarray:
        return (self.certain >= length) | (self.estimated == length)


def measure_lengths(sources: Sequence[Segments]) -> list[Lengths]:
    """Returns the lengths for each of `sources`, which are treated as consecutive parts of one log."""
    segments = Segments(*map(np.concatenate, zip(*sources, strict=True)))
    row_counts, first_clock, period = segments.row_counts, segments.first_clock, segments.period.copy()
    has_period = np.isfinite(period)
    if not has_period.any():
        return [Lengths(source.row_counts, source.row_counts) for source in sources]
    period[~has_period] = np.median(period[has_period])  # a single-row file has no period
    period_counts = np.rint((first_clock - np.roll(segments.last_clock, 1)) / period)
    may_continue = ~np.roll(segments.is_flagged, 1) & ~segments.starts_episode
    may_continue[0] = False

    is_restart = np.abs(first_clock - np.roll(first_clock, 1)) < period / 2
    is_near = np.where(segments.is_counter, period_counts > 0, (period_counts <= MAX_DROPPED_ROWS + 1) & ~is_restart)
    continues = may_continue & segments.shares_id & is_near
    dropped_counts = np.where(continues, np.maximum(period_counts - 1, 0), 0).astype(int)
    stored, estimated = (_accumulate_counts(counts, continues) for counts in (row_counts, row_counts + dropped_counts))

    is_start = ~(continues | (may_continue & (period_counts > 0)))
    for in_group in (segments.is_counter, ~segments.is_counter & np.isfinite(first_clock)):
        if in_group.any():
            offsets = np.rint((first_clock[in_group] - first_clock[in_group].min()) / period[in_group]).astype(int)
            at_origin = offsets[is_start[in_group]] == 0
            if at_origin.sum() > max(1, len(at_origin) / 2):  # the clock restarts with each episode
                estimated[in_group] = offsets + row_counts[in_group]
    certain = np.where(segments.is_counter, estimated, stored)
    boundaries = np.cumsum([len(source.row_counts) for source in sources])[:-1]
    return [Lengths(*pair) for pair in zip(np.split(certain, boundaries), np.split(estimated, boundaries), strict=True)]


def find_flagged_time_limits(lengths: Lengths, is_flagged: np.ndarray, time_limit: int | None) -> np.ndarray:
    """Marks the truncated segments, in data whose single flag may mean termination or truncation."""
    max_length, limit = lengths.certain.max(), time_limit or np.inf
    is_longest = lengths.match_length(max_length)
    at_limit = is_flagged & (lengths.match_length(limit) | (is_longest & (is_longest.sum() > 1) & (max_length > 1)))
    # D4RL's `qlearning_dataset` omits the row at a time limit, so such an episode is one row short.
    unflagged_count = (~is_flagged & (lengths.certain >= min(max_length, limit) - 1))[:-1].sum()
    # A minority of unflagged episodes lost their last row. A majority means that the flag never marks a time limit.
    return at_limit & (unflagged_count < at_limit.sum())


def _accumulate_counts(counts: np.ndarray, continues: np.ndarray) -> np.ndarray:
    """Returns a cumulative sum that restarts where `continues` is false."""
    totals = counts.cumsum()
    return totals - np.maximum.accumulate(np.where(continues, 0, totals - counts))
