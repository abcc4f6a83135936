"""Action bounds of an environment, and residual limits relative to them."""

from collections.abc import Sequence

import numpy as np

from torchrl_suf.core.arrays import Array, to_numpy
from torchrl_suf.errors import InputError

UNBOUNDED = 1e6  # an action bound of at least this magnitude is treated as infinite

Bound = float | Sequence[float] | np.ndarray


class ActionRange:
    """The bounds of a Box action space, with the midpoint and half-width of each dimension.

    A dimension with an infinite bound has midpoint 0 and half-width 1, so its residual is in action units.
    """

    def __init__(self, low: Array, high: Array) -> None:
        self.low, self.high = to_numpy(low), to_numpy(high)
        if self.low.dtype.kind != "f":
            raise InputError("a residual needs continuous (Box) actions")
        is_bounded = (self.low > -UNBOUNDED) & (self.high < UNBOUNDED)
        low, high = np.where(is_bounded, self.low, -1), np.where(is_bounded, self.high, 1)
        self.center, self.half_range = (high + low) / 2, (high - low) / 2

    def expand_bound(self, bound: Bound) -> np.ndarray:
        """Validate `bound` and broadcast it to the action shape."""
        fractions = np.asarray(bound, dtype=float)
        if fractions.size not in (1, self.low.size):
            raise InputError(
                f"bound needs one number or {self.low.size}, one per action dimension; got {fractions.size}"
            )
        if not (np.isfinite(fractions).all() and (fractions >= 0).all()):
            raise InputError(f"bound must be finite and not negative, not {bound}")
        return np.resize(fractions, self.low.shape)

    def get_limits(self, bound: Bound) -> list[Array]:
        """Return the maximum residual, the minimum action and the maximum action, each with a batch dimension of 1."""
        limits = (self.expand_bound(bound) * self.half_range, self.low, self.high)
        return [limit.astype(self.low.dtype)[None] for limit in limits]
