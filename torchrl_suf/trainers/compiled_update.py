"""Runs an update as a compiled program, and retraces or falls back when the program becomes invalid."""

import time
from collections.abc import Sequence

from torch import Tensor

from torchrl_suf.compilation.flat_batches import BatchLayout, FlatBatch
from torchrl_suf.compilation.program import Program
from torchrl_suf.compilation.tracing import Step
from torchrl_suf.trainers.update import Update

CHECK_INTERVAL = 5000  # calls between equivalence checks, which also run at each power of two
MIN_CALLS_PER_TRACE = 1000  # more frequent retracing costs more time than it saves
TRACE_BUDGET = 4  # traces allowed in addition to one per `MIN_CALLS_PER_TRACE` calls
MIN_BLOCK_LENGTH = 4  # shorter update blocks do not justify a separate compilation


class CompiledUpdate:
    """Runs an `Update` as a compiled program, falling back to the traced graph and then to eager execution.

    Args:
        update: The update to run.
        priority_key: The batch key of the priorities to return, for a prioritized replay buffer.
        compile: If false, always run eagerly.
        max_block_length: The maximum number of consecutive updates to compile as one block.

    Attributes:
        mode: `compiled`, `traced` or `eager`, followed by the reason for any fallback.
        fell_back: Whether single updates run uncompiled although `compile` is true.
        compile_seconds: The time spent tracing, compiling and verifying.
    """

    def __init__(
        self, update: Update, priority_key: str | None = None, compile: bool = True, max_block_length: int = 1
    ) -> None:
        self.update = update
        self.mode = "eager"
        self.fell_back = False
        self.compile_seconds = 0.0
        self._priority_key = priority_key
        self._is_eager = not compile
        self._guard_roots: list[object] = [update.loss, update.soft_targets]
        self._program: Program | None = None
        self._optimizer_is_stateless = False
        self._call_count = 0
        self._trace_count = 0
        # Derived from the rate rather than from observed calls, so that a resumed run has identical rounding.
        length = 1 if callable(update.rate) or update.has_counters else min(int(update.rate), max_block_length)
        self._block_length = length if length >= MIN_BLOCK_LENGTH else 1

    @property
    def is_mode_known(self) -> bool:
        """Whether `mode` is determined: the update has been traced or is always eager."""
        return self._is_eager or self._program is not None

    def add_guard_root(self, root: object) -> None:
        """Retrace whenever a number, flag or string reachable from `root` changes."""
        self._guard_roots.append(root)

    def may_invalidate(self, other: Update) -> bool:
        """Return whether calling this update runs Python code that could invalidate a trace of `other`."""
        return self._program is None or (self.update.has_counters and other.optimizer is self.update.optimizer)

    def __call__(self, batches: Sequence[FlatBatch], skip_guards: bool = False) -> list[Tensor]:
        """Run one update per batch and return the outputs of the last one.

        Args:
            batches: Consecutively sampled batches.
            skip_guards: The caller guarantees that no guarded Python value has changed since the previous call.
        """
        while batches:
            length = self._block_length if len(batches) >= self._block_length else 1
            outputs, batches = self._run_block(batches[:length], skip_guards), batches[length:]
            skip_guards = not self.may_invalidate(self.update)
        return outputs

    def _run_block(self, batches: Sequence[FlatBatch], skip_guards: bool) -> list[Tensor]:
        if not self.update.optimizer.state and not self._optimizer_is_stateless:
            self._program = None  # the optimizer state must exist before tracing, so this step runs eagerly
        elif not self._is_eager:
            self._refresh_program(batches, skip_guards)
        if self._program is not None and len(batches) in self._program.steps:
            outputs = self._program(batches)
        elif self._program is not None:  # no block could be compiled, so repeat the call with single updates
            return self(batches, skip_guards=True)
        else:
            outputs = [list(self._build_eager_step(batch.layout)(*batch.tensors)) for batch in batches][-1]
        self._optimizer_is_stateless = not self.update.optimizer.state
        self.update.advance_counters()
        self._call_count += len(batches)
        return outputs

    def _build_eager_step(self, layout: BatchLayout) -> Step:
        return lambda *tensors: self.update.apply_gradient_step(layout.build_tensordict(tensors), self._priority_key)

    def _refresh_program(self, batches: Sequence[FlatBatch], skip_guards: bool) -> None:
        start_time = time.perf_counter()
        if self._program is not None:
            change = self._program.find_change(batches[0], skip_guards)
            if change is not None and self._trace_count >= TRACE_BUDGET + self._call_count // MIN_CALLS_PER_TRACE:
                self._fall_back_to_eager(f"{change} keeps changing")
            elif change is not None:
                self._program = None
            elif self._is_check_due(len(batches)):
                if not self._program.matches_eager(batches[0].tensors):
                    self._fall_back_to_eager("an unguarded Python value in the loss changed")
            elif len(batches) in self._program.steps:
                return
        if not self._is_eager and (self._program is None or len(batches) not in self._program.steps):
            self._build_program(batches)
        self.compile_seconds += time.perf_counter() - start_time

    def _is_check_due(self, length: int) -> bool:
        previous, last = self._call_count - 1, self._call_count + length - 1
        return previous.bit_length() < last.bit_length() or previous // CHECK_INTERVAL < last // CHECK_INTERVAL

    def _build_program(self, batches: Sequence[FlatBatch]) -> None:
        if self._program is None:
            self._trace_count += 1
            try:
                step = self._build_eager_step(batches[0].layout)
                self._program = Program(step, batches[0], self.update.optimizer, self._guard_roots)
            except Exception as error:  # an error in the loss itself is raised again by eager execution
                self._fall_back_to_eager(f"cannot be traced: {_summarize_error(error)}")
                return
        try:
            self._program.compile(batches)
            self.mode = "compiled"
        except Exception as error:
            self.mode, self.fell_back = f"traced (cannot be compiled: {_summarize_error(error)})", len(batches) == 1
        if len(batches) not in self._program.steps:
            self._block_length = 1

    def _fall_back_to_eager(self, reason: str) -> None:
        self._program, self._is_eager = None, True
        self.mode, self.fell_back = f"eager ({reason})", True


def _summarize_error(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
