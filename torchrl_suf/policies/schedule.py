"""The progressive exploration schedule of Policy Decorator, shared between processes."""

import os
import tempfile
import weakref
from pathlib import Path

from torchrl_suf.errors import InputError


class ExplorationSchedule:
    """Applies the residual with probability `decisions / horizon`.

    Copies share the count, also across processes on one machine: it is the size of a temporary file that each copy
    appends to. A copy that is unpickled after the original was deleted continues from the pickled count.

    Args:
        horizon: The number of decisions after which the residual is always applied.
        decisions: The initial count.
    """

    def __init__(self, horizon: int, decisions: int = 0) -> None:
        if not horizon >= 0:
            raise InputError(f"the horizon must be zero or more, not {horizon}")
        self.horizon = horizon
        descriptor, self._path = tempfile.mkstemp(prefix="torchrl-suf-schedule-")
        os.close(descriptor)
        self._open_file()
        weakref.finalize(self, _remove_file, self._path, os.getpid())
        self.decisions = decisions

    @property
    def decisions(self) -> int:
        """The number of decisions so far, capped at `horizon`. It can be assigned."""
        return min(os.fstat(self._descriptor).st_size, int(self.horizon))

    @decisions.setter
    def decisions(self, count: int) -> None:
        os.ftruncate(self._descriptor, min(count, int(self.horizon)))

    @property
    def probability(self) -> float:
        """The current probability of applying the residual."""
        return self.decisions / self.horizon if self.horizon else 1.0

    def advance(self, decisions: int) -> float:
        """Add `decisions` to the count, and return the probability from before the increment."""
        probability = self.probability
        if probability < 1:
            os.write(self._descriptor, bytes(decisions))
        return probability

    def _open_file(self) -> None:
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        weakref.finalize(self, os.close, self._descriptor)

    def __getstate__(self) -> tuple[int, int, str]:
        return self.horizon, self.decisions, self._path

    def __setstate__(self, state: tuple[int, int, str]) -> None:
        self.horizon, decisions, self._path = state
        try:
            self._open_file()
        except FileNotFoundError:
            ExplorationSchedule.__init__(self, self.horizon, decisions)


def _remove_file(path: str, owner_process_id: int) -> None:
    if os.getpid() == owner_process_id:  # a forked child must not delete the file
        Path(path).unlink(missing_ok=True)
