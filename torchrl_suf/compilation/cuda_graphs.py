"""Captures a step as one CUDA graph, because kernel launch overhead dominates the run time of small networks."""

import gc
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Graph
from torch.utils._pytree import tree_leaves

from torchrl_suf.compilation.tracing import Step


def is_on_one_gpu(graph: Graph, inputs: Sequence[Tensor]) -> bool:
    """Return whether all tensors are on one CUDA device. Replay would skip operations on other devices."""
    values = tree_leaves([node.meta.get("val") for node in graph.nodes])
    return inputs[0].is_cuda and len({value.device for value in (*inputs, *values) if torch.is_tensor(value)}) == 1


def capture_cuda_graph(step: Step, example_inputs: Sequence[Tensor]) -> Step:
    """Return a function that replays `step` as a CUDA graph, or `step` itself if it synchronizes with the host.

    Capture executes `step`, including its side effects.
    """
    static_inputs, graph = [tensor.clone() for tensor in example_inputs], torch.cuda.CUDAGraph()
    with torch.cuda.device(static_inputs[0].device):
        step(*static_inputs)  # the first call loads and autotunes the kernels
        if _synchronizes_with_host(step, static_inputs):
            return step
        gc.collect()  # freeing an older graph during capture would invalidate the capture
        # Other threads, such as a collector's, may use the GPU during capture.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            static_outputs = step(*static_inputs)

    def replay_graph(*inputs: Tensor) -> list[Tensor]:
        torch._foreach_copy_(static_inputs, inputs)
        graph.replay()
        return [output.clone() for output in static_outputs]

    return replay_graph


def _synchronizes_with_host(step: Step, inputs: Sequence[Tensor]) -> bool:
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    return any("called a synchronizing" in str(warning.message) for warning in caught)
