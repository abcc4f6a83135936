"""One-sided permutation tests. They are distribution-free, so they apply to both returns and binary successes."""

from collections.abc import Callable, Sequence

import numpy as np

PERMUTATION_COUNT = 9999
MIN_P_VALUE = 1 / (1 + PERMUTATION_COUNT)


def compute_paired_p_value(candidate: Sequence[float], baseline: Sequence[float]) -> float:
    """Test whether the `candidate` scores exceed the `baseline` scores from the same initial states."""
    gains = np.subtract(candidate, baseline)
    return _estimate_p_value(gains.sum(), lambda rng: np.copysign(gains, rng.random(len(gains)) - 0.5).sum())


def compute_unpaired_p_value(candidate: Sequence[float], baseline: Sequence[float]) -> float:
    """Test whether the `candidate` scores exceed the `baseline` scores from independent initial states."""
    pooled = np.concatenate([candidate, baseline]) - np.mean(baseline)
    return _estimate_p_value(pooled[: len(candidate)].sum(), lambda rng: rng.permutation(pooled)[len(baseline) :].sum())


def _estimate_p_value(observed: float, sample_statistic: Callable[[np.random.Generator], float]) -> float:
    rng = np.random.default_rng(0)
    threshold = observed - 1e-9 * abs(observed)  # ties count regardless of rounding error
    extreme_count = sum(bool(sample_statistic(rng) >= threshold) for _ in range(PERMUTATION_COUNT))
    return (1 + extreme_count) / (1 + PERMUTATION_COUNT)
