"""Per-step success flags, read from a dataset or inferred from its rewards and terminations."""

import logging

import numpy as np

from torchrl_suf.data.final_rewards import classify_final_rewards, find_sparse_baseline

logger = logging.getLogger(__name__)


def move_episode_labels(success: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Treats a flag that is set on every row of an episode as an episode label, and keeps it on the last row only."""
    lengths = np.diff(np.flatnonzero(ends), prepend=-1)
    is_constant = np.logical_and.reduceat(success, lengths.cumsum() - lengths)
    return success & (ends | ~np.repeat(is_constant, lengths))


def find_final_successes(success: np.ndarray | None, ends: np.ndarray) -> np.ndarray:
    """Returns, for each episode, whether its first success is on its last row."""
    last_rows = np.flatnonzero(ends)
    if success is None:
        return np.zeros(len(last_rows), bool)
    success = move_episode_labels(success, ends)
    return success[last_rows] & (np.diff(success.cumsum()[last_rows], prepend=0) == 1)


def infer_success(rewards: np.ndarray | None, ends: np.ndarray, terminated: np.ndarray) -> np.ndarray:
    """Returns one success flag per row, for data without a success column."""
    last_rows = np.flatnonzero(ends)
    final_rewards = classify_final_rewards(rewards, last_rows)
    succeeded = terminated[last_rows] & ~final_rewards.is_penalty
    if rewards is not None:
        first_rewards = rewards[np.append(0, last_rows[:-1] + 1)]
        is_highest, is_lowest = rewards == rewards.max(), rewards == rewards.min()
        has_two_values = (is_highest | is_lowest).all()
        is_sparse = has_two_values or find_sparse_baseline(rewards) is not None
        if final_rewards.is_bonus.any() and not has_two_values:
            return _mark_rows(last_rows[final_rewards.is_bonus], len(ends))
        if is_sparse and (first_rewards < rewards.max()).mean() >= 0.5:  # episodes rarely start at the goal
            return is_highest
        if is_sparse:  # without a goal reward, termination is a success only if every step has a cost
            return _mark_rows(last_rows[succeeded & (rewards.max() < 0)], len(ends))
        if len(truncated_rewards := rewards[last_rows[~terminated[last_rows]]]):
            succeeded &= rewards[last_rows] >= np.median(truncated_rewards)
    if not terminated[last_rows].any():
        succeeded = ~final_rewards.is_penalty
    message = "the data has no success column and no goal reward: %d of %d episodes are assumed to end in success"
    logger.warning(message, succeeded.sum(), len(succeeded))
    return _mark_rows(last_rows[succeeded], len(ends))


def _mark_rows(rows: np.ndarray, row_count: int) -> np.ndarray:
    return np.bincount(rows, minlength=row_count).astype(bool)
