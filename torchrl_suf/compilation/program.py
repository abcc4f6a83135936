"""The trace of one update and its compiled variants, each verified before use."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from torchrl_suf.compilation.cuda_graphs import capture_cuda_graph, is_on_one_gpu
from torchrl_suf.compilation.flat_batches import FlatBatch, stack_batches
from torchrl_suf.compilation.guards import Guards
from torchrl_suf.compilation.inductor import compile_graph
from torchrl_suf.compilation.matmul_backend import select_matmul_backend
from torchrl_suf.compilation.optimizers import TraceableOptimizer
from torchrl_suf.compilation.tracing import Step, trace_step
from torchrl_suf.compilation.update_blocks import split_into_stages
from torchrl_suf.compilation.verification import (
    check_equivalence,
    check_equivalence_with_retries,
    find_mutated_tensors,
    get_storage_address,
    preserve_state,
)

TRACE_TOLERANCE = 0.01  # the trace runs the same kernels as eager execution, except in the optimizer
COMPILE_TOLERANCE = 0.5  # rounding in fused bf16 kernels typically gives up to 0.1; a dropped write gives 1


class Program:
    """A traced update, with one compiled step per update block length.

    Args:
        step: The eager update, as a function of the tensors of a batch.
        batch: The batch to trace with.
        optimizer: The optimizer that `step` uses.
        roots: Objects whose reachable Python values invalidate the trace when they change.

    Raises:
        RuntimeError: If the trace does not match eager execution.
    """

    def __init__(self, step: Step, batch: FlatBatch, optimizer: torch.optim.Optimizer, roots: list[object]) -> None:
        self.steps: dict[int, Step] = {}  # keyed by block length
        self._eager_step = step
        self._layout = batch.layout
        self._optimizer = TraceableOptimizer(optimizer)
        self._mutated_tensors = find_mutated_tensors(step, batch.tensors)
        with preserve_state(self._mutated_tensors), self._optimizer.enable_tracing():
            self._graph, self._state = trace_step(step, [tensor.clone() for tensor in batch.tensors])
        # Different inputs expose any data-dependent value that was traced as a constant.
        shuffled = [tensor.roll(shift, 0) for shift, tensor in enumerate(batch.tensors, start=1)]
        if not (self.matches_eager(shuffled) and self.matches_eager(batch.tensors)):
            raise RuntimeError("the trace does not match eager execution")
        self._guards = Guards(optimizer, roots, ("lr",) if self._optimizer.has_tensor_learning_rate else ())

    def __call__(self, batches: Sequence[FlatBatch]) -> list[Tensor]:
        """Run one update per batch and return the outputs of the last one."""
        self._optimizer.sync_learning_rates()
        with torch.no_grad():
            return list(self.steps[len(batches)](*_build_inputs(batches)))

    @torch.no_grad()
    def compile(self, batches: Sequence[FlatBatch]) -> None:
        """Add a compiled step for `len(batches)` updates to `steps`, unless a block of updates has no work to batch.

        If compiling a single update raises, the uncompiled graph remains as its step.
        """
        inputs, is_single = _build_inputs(batches), len(batches) == 1
        if is_single:
            self.steps[1] = self._run_graph
        with preserve_state(self._mutated_tensors):
            step = compile_graph(self._graph, self._state, inputs) if is_single else self._compile_in_stages(inputs)
        if step is None:
            return
        step = select_matmul_backend(step, self._graph.graph)
        if is_on_one_gpu(self._graph.graph, [*inputs, *self._state]):
            with preserve_state(self._mutated_tensors):
                step = capture_cuda_graph(step, inputs)
        reference = self._run_graph if is_single else partial(_run_sequentially, self._run_graph)
        if not check_equivalence_with_retries(reference, step, self._mutated_tensors, inputs, COMPILE_TOLERANCE):
            raise RuntimeError("the compiled program does not match its trace")
        self.steps[len(batches)] = step

    def find_change(self, batch: FlatBatch, skip_guards: bool) -> str | None:
        """Return the name of a change that invalidates the trace for `batch`, or `None`."""
        if batch.layout != self._layout:
            return "the batch layout"
        return None if skip_guards else self._guards.find_change()

    def matches_eager(self, tensors: Sequence[Tensor]) -> bool:
        """Return whether the trace matches eager execution on `tensors`, leaving all state unchanged."""
        self._optimizer.sync_learning_rates()
        return check_equivalence(self._eager_step, self._run_graph, self._mutated_tensors, tensors, TRACE_TOLERANCE)

    @torch.no_grad()
    def _run_graph(self, *tensors: Tensor) -> Sequence[Tensor]:
        return self._graph(*self._state, *tensors)

    def _compile_in_stages(self, example_inputs: Sequence[Tensor]) -> Step | None:
        addresses = set(map(get_storage_address, self._mutated_tensors))
        stages = split_into_stages(self._graph, [get_storage_address(tensor) in addresses for tensor in self._state])
        if stages is None:
            return None
        block_length = len(example_inputs[0])
        example_inputs = [*example_inputs, *stages.sample_noise(block_length)]
        batched = compile_graph(*trace_step(partial(stages.run_batched, self._state), example_inputs), example_inputs)
        sequential = compile_graph(stages.sequential, self._state, [output[0] for output in batched(*example_inputs)])
        return lambda *stacked: _run_sequentially(sequential, *batched(*stacked, *stages.sample_noise(block_length)))


def _build_inputs(batches: Sequence[FlatBatch]) -> list[Tensor]:
    return batches[0].tensors if len(batches) == 1 else stack_batches(batches)


def _run_sequentially(step: Step, *stacked: Tensor) -> Sequence[Tensor]:
    return [step(*inputs) for inputs in zip(*map(torch.unbind, stacked), strict=True)][-1]
