"""Detects bonuses and penalties on the last steps of episodes."""

from typing import NamedTuple

import numpy as np

SPARSE_FRACTION = 0.75  # rewards are sparse if this fraction of them has one value
JUMP_FACTOR = 2  # threshold, as a multiple of the largest change between non-final rewards
RECURRING_JUMP_FACTOR = 2.5  # multiple of their median change; must be exceeded in MIN_RECURRENCES episodes
MIN_RECURRENCES = 3


class FinalRewards(NamedTuple):
    """Boolean arrays with one element per episode."""

    is_bonus: np.ndarray  # greater than every non-final reward
    is_penalty: np.ndarray
    is_informative: np.ndarray  # a bonus, a penalty or a change in a sparse reward, so the row must be kept


def classify_final_rewards(rewards: np.ndarray | None, last_rows: np.ndarray) -> FinalRewards:
    """Compares the rewards at `last_rows` with all others, so the result is independent of the reward scale."""
    all_false = np.zeros(len(last_rows), bool)
    if rewards is None or not len(last_rows):
        return FinalRewards(all_false, all_false, all_false)
    rewards = rewards.astype(np.result_type(rewards, np.float32), copy=False)
    is_interior = np.ones(len(rewards), bool)
    is_interior[last_rows] = False
    interior, final = rewards[is_interior], rewards[last_rows]
    if not len(interior) or (len(interior) == 1 and interior[0] != 0) or not np.isfinite(rewards).all():
        return FinalRewards(all_false, all_false, all_false)
    low, high, baseline = interior.min(), interior.max(), find_sparse_baseline(interior)
    has_previous = np.diff(last_rows, prepend=-1) > 1
    change = np.where(has_previous, np.abs(final - rewards[last_rows - 1]), 0)
    if baseline is None:
        excess = np.where(has_previous, np.maximum(final - high, low - final), 0)
        is_outlier = excess > high - low
        if excess.max() > 0 and len(changes := np.abs(np.diff(rewards))[is_interior[1:] & is_interior[:-1]]):
            is_outlier |= change > JUMP_FACTOR * changes.max()
            if ((excess > 0) & (change > RECURRING_JUMP_FACTOR * np.median(changes))).sum() >= MIN_RECURRENCES:
                is_outlier = excess > 0
        is_sparse_event = (change > 0) & (final != 0) & ((interior == low) | (interior == high)).all()
    else:
        is_outlier, is_sparse_event = ~all_false, (final != baseline) & (final != 0) & ((change > 0) | ~has_previous)
    is_bonus, is_penalty = is_outlier & (final > high), is_outlier & (final < low)
    return FinalRewards(is_bonus, is_penalty, is_bonus | is_penalty | is_sparse_event)


def find_sparse_baseline(rewards: np.ndarray) -> float | None:
    """Returns the value of at least `SPARSE_FRACTION` of the rewards, or None if they are dense."""
    if np.count_nonzero(rewards[1:] == rewards[:-1]) < (2 * SPARSE_FRACTION - 1) * len(rewards) - 1:
        return None  # counting repeats is much cheaper than computing the median
    median = np.quantile(rewards, 0.5, method="lower")
    return float(median) if (rewards == median).mean() >= SPARSE_FRACTION else None
