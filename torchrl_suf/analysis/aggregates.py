"""Aggregates over seeds and tasks (Agarwal et al., "Deep RL at the Edge of the Statistical Precipice", 2021)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

RESAMPLE_COUNT = 2000
RESAMPLES_PER_BATCH = 100  # limits the memory that long learning curves need
CONFIDENCE = 0.95


class Estimate(NamedTuple):
    """A point estimate and its confidence interval. The bounds are NaN if a task has only one run."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def compute_interquartile_mean(scores: np.ndarray, axis: int) -> np.ndarray:
    """Return the mean of the middle 50% of `scores` along `axis`."""
    count = scores.shape[axis]
    return np.sort(scores, axis).take(range(count // 4, count - count // 4), axis).mean(axis)


def compute_bootstrap_estimate(tasks: Sequence[np.ndarray], statistic: Callable[..., np.ndarray] = np.mean) -> Estimate:
    """Estimate a statistic over all runs, with a percentile bootstrap interval that is stratified by task.

    Args:
        tasks: One array per task, with one row per run.
        statistic: A reduction that takes an array and `axis`.
    """
    value, generator = statistic(np.concatenate(tasks), axis=0), np.random.default_rng(0)
    if min(map(len, tasks)) == 1:
        return Estimate(value, value * np.nan, value * np.nan)
    statistics = []
    for _ in range(RESAMPLE_COUNT // RESAMPLES_PER_BATCH):
        resamples = [runs[generator.integers(len(runs), size=(RESAMPLES_PER_BATCH, len(runs)))] for runs in tasks]
        statistics.append(statistic(np.concatenate(resamples, 1), axis=1))
    low, high = np.quantile(np.concatenate(statistics), [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], axis=0)
    return Estimate(value, low, high)
