"""Converts SIGINT, SIGTERM and SIGHUP to `KeyboardInterrupt`, so that a command can checkpoint and clean up."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

from torchrl.checkpoint import StopOnSignal

# Terminals, `timeout` and service managers send several signals at once, which count as one request.
MIN_SECONDS_BEFORE_FORCED_STOP = 1.0


class StopRequested(KeyboardInterrupt):
    """Raised between steps and between updates, where the state is consistent and can be saved."""


class _Handler(StopOnSignal):
    def __init__(self) -> None:
        hangup = getattr(signal, "SIGHUP", None)
        handles_hangup = hangup is not None and signal.getsignal(hangup) != signal.SIG_IGN  # `nohup` ignores it
        super().__init__([signal.SIGINT, signal.SIGTERM] + [hangup] * handles_hangup)
        self.is_deferred = False
        self._process_id, self._received_at = os.getpid(), 0.0

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process_id:  # a forked worker, whose parent must be able to terminate it
            signal.signal(signal_number, signal.SIG_DFL)
            signal.raise_signal(signal_number)
        if not self.requested:
            self.signal_name, self._received_at = signal.Signals(signal_number).name, time.monotonic()
            if self.is_deferred:
                return
        elif time.monotonic() - self._received_at < MIN_SECONDS_BEFORE_FORCED_STOP:
            return
        raise KeyboardInterrupt(f"stopped by {self.signal_name}")


_handler: ContextVar[_Handler | None] = ContextVar("signal_handler", default=None)


@contextmanager
def handle_signals() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on a signal: immediately, except within `defer_signals`. Nested calls are no-ops."""
    if _handler.get() is not None:
        yield
        return
    with _Handler() as handler:
        token = _handler.set(handler)
        try:
            yield
        finally:
            _handler.reset(token)


@contextmanager
def defer_signals() -> Iterator[None]:
    """Defer the first signal until `raise_if_stop_requested` or the end of the context. A later one raises at once."""
    with handle_signals():
        was_deferred, was_requested = set_signals_deferred(True), is_stop_requested()
        try:
            yield
        finally:
            set_signals_deferred(was_deferred)
        if not (was_deferred or was_requested):
            raise_if_stop_requested()


def set_signals_deferred(is_deferred: bool) -> bool:
    """Set whether signals are deferred, and return the previous setting. Requires `handle_signals`."""
    handler = _handler.get()
    assert handler is not None
    previous, handler.is_deferred = handler.is_deferred, is_deferred
    return previous


def is_stop_requested() -> bool:
    return (handler := _handler.get()) is not None and handler.requested


def raise_if_stop_requested() -> None:
    """Raise `StopRequested` if a signal has been received."""
    if (handler := _handler.get()) is not None and handler.requested:
        raise StopRequested(f"stopped by {handler.signal_name}")
