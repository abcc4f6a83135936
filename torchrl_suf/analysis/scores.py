"""D4RL's normalized score (Fu et al., 2020)."""

import numpy as np

# The returns that map to 0 and 100. D4RL measured them on older versions of these environments.
REFERENCE_RETURNS = {
    "Hopper": (-20.272305, 3234.3),
    "HalfCheetah": (-280.178953, 12135.0),
    "Walker2d": (1.629008, 4592.3),
    "Ant": (-325.6, 3879.7),
}


def get_reference_returns(env: str) -> tuple[float, float] | None:
    """Return the returns that score 0 and 100 on the Gymnasium id `env`, or `None` if D4RL defines none."""
    return REFERENCE_RETURNS.get(env.rpartition("-v")[0])


def normalize_score[Returns: (float, np.ndarray)](returns: Returns, low: float, high: float) -> Returns:
    """Map `returns` linearly, so that `low` scores 0 and `high` scores 100."""
    return 100 * (returns - low) / ((high - low) or 1)
