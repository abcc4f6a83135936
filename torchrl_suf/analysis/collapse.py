"""Measures performance collapse: the drop of a policy below its initial return."""

from collections.abc import Sequence

import numpy as np


def compute_normalized_cumulative_drop(
    steps: Sequence[int], returns: Sequence[float], random_return: float = 0.0
) -> float:
    """Return the NCD: the mean drop below `returns[0]` over `steps`, as a fraction of a scale.

    The paper's scale is `returns[0]`, which is valid only well above zero. Here it is
    `max(returns[0] - min(random_return, 0), abs(returns[0]))`, or the largest drop if that is 0.

    Args:
        steps: The step of each evaluation.
        returns: The mean return of each evaluation.
        random_return: The mean return of a uniformly random policy.
    """
    initial_return = returns[0]
    drops = np.maximum(initial_return - np.asarray(returns, dtype=float), 0)
    if not drops.any():
        return 0.0
    scale = max(initial_return - min(random_return, 0), abs(initial_return)) or drops.max()
    return float(np.trapezoid(drops, steps) / (steps[-1] - steps[0]) / scale)
