"""Truncates episodes that run much longer than the successful ones."""

from collections import deque

import numpy as np

from torchrl_suf.core.storage import StateDict

QUANTILE = 0.9
MIN_SUCCESSES, WINDOW_SIZE = 5, 100


class AdaptiveTimeout:
    """Truncates episodes at `timeout_factor` times the 90th-percentile length of recent successful episodes.

    Args:
        timeout_factor: The multiple of that length. 0 disables the timeout.
        warmup_decisions: The number of warm-up decisions during which the timeout is disabled.
    """

    def __init__(self, timeout_factor: float, warmup_decisions: int) -> None:
        self._timeout_factor, self._warmup_decisions = timeout_factor, warmup_decisions
        self._success_lengths: deque[int] = deque(maxlen=WINDOW_SIZE)
        self._max_length = np.inf

    def update_and_check(self, lengths: np.ndarray, succeeded: np.ndarray) -> np.ndarray:
        """Count one decision per episode, record the successful lengths, and return a mask of timed-out episodes."""
        if succeeded.any():
            self._record_successes(lengths[succeeded].tolist())
        self._warmup_decisions -= len(lengths)
        return (lengths >= self._max_length) & (self._warmup_decisions < 0)

    def state_dict(self) -> StateDict:
        return {"rest": self._warmup_decisions, "successes": list(self._success_lengths)}

    def load_state_dict(self, state: StateDict) -> None:
        self._warmup_decisions = state["rest"]
        self._record_successes(state["successes"])

    def _record_successes(self, lengths: list[int]) -> None:
        self._success_lengths.extend(lengths)
        if self._timeout_factor and len(self._success_lengths) >= MIN_SUCCESSES:
            self._max_length = self._timeout_factor * float(np.quantile(self._success_lengths, QUANTILE))
