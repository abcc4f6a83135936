"""Selects the CPU backend, MKL or oneDNN, for the matrix multiplications of a graph."""

from functools import cache

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchrl_suf.compilation.tracing import Step

aten = torch.ops.aten
MATMUL_OPS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
SMALL_MATMUL = 2**20  # scalar multiplications; below this, oneDNN's setup takes longer than MKL's matmul


def get_operand_shapes(matmul: Node) -> list[torch.Size]:
    """Return the traced shapes of the left and right operands of a matmul node."""
    return [operand.meta["val"].shape for operand in matmul.args[-2:] if isinstance(operand, Node)]


def count_multiplications(matmul: Node) -> int:
    """Return the number of scalar multiplications in a matmul node."""
    left, right = get_operand_shapes(matmul)
    return left.numel() * right[-1]


def find_matmuls(graph: Graph, dtype: torch.dtype) -> list[Node]:
    """Return the CPU matmul nodes of `dtype` whose shapes the trace recorded."""
    nodes = (node for node in graph.nodes if node.target in MATMUL_OPS and not node.kwargs)
    with_shapes = (node for node in nodes if all("val" in value.meta for value in (node, *node.all_input_nodes)))
    return [node for node in with_shapes if node.meta["val"].dtype == dtype and node.meta["val"].is_cpu]


def select_matmul_backend(step: Step, graph: Graph) -> Step:
    """Wrap `step` so that its float32 matmuls use oneDNN, if that is faster and loses no precision.

    On AMD processors MKL does not use AVX-512 and takes up to twice as long as oneDNN. PyTorch dispatches float32
    matmuls to oneDNN only if bf16 rounding is allowed, but oneDNN applies that rounding only on processors with AMX.
    """
    sizes = list(map(count_multiplications, find_matmuls(graph, torch.float32)))
    if sum(sizes) <= 3 * SMALL_MATMUL * len(sizes) or not _is_onednn_faster_and_exact():
        return step
    return lambda *tensors: _run_with_onednn(step, *tensors)


def _run_with_onednn(step: Step, *tensors: Tensor) -> list[Tensor]:
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous_precision, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        return list(step(*tensors))
    finally:
        settings.fp32_precision = previous_precision


@cache
def _is_onednn_faster_and_exact() -> bool:
    cpu = torch.cpu.get_capabilities()
    if "AMD" not in cpu.get("cpu_name", "") or not cpu.get("avx512_f") or cpu.get("amx_bf16"):
        return False
    matrix = torch.linspace(1, 2, 256 * 256).reshape(256, 256)
    (result,) = _run_with_onednn(lambda: [matrix @ torch.eye(256)])
    return torch.equal(result, matrix)
