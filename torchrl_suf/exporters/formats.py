"""Serializes a graph as a `torch.export` program and as an ONNX model, and verifies both against eager execution."""

import io
import logging
import warnings

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from torchrl_suf.bases.adapters import OnnxModel
from torchrl_suf.core.seeds import use_seed
from torchrl_suf.exporters.graphs import Graph

ACTION = "action"
TOLERANCE = 1e-3  # a fraction of the largest absolute action


class _GraphModule(nn.Module):
    """Adapts a `Graph` to positional inputs, and drops the chunk dimension if its length is 1."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.parts, self._graph = nn.ModuleList(graph.modules), graph  # `parts` prefixes the exported weights' names

    def forward(self, *tensors: Tensor) -> Tensor:
        chunks = self._graph.function(dict(zip(self._graph.input_shapes, tensors, strict=True)))
        return chunks[:, 0] if chunks.shape[1] == 1 else chunks


@torch.no_grad()
def serialize_graph(graph: Graph) -> tuple[dict[str, bytes], dict[str, object]]:
    """Return the contents of the `.pt2` and `.onnx` files by suffix, and the entry of `graph` in `export.json`.

    Raises:
        AssertionError: The output of a serialized graph differs from that of `graph` by more than `TOLERANCE`.
    """
    module, shapes, batch_dimension = _GraphModule(graph), graph.input_shapes, torch.export.Dim("batch")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the packages whose operators it skips
    with use_seed(0), warnings.catch_warnings(action="ignore"):
        trace_inputs, test_inputs = (tuple(torch.randn(size, *shape) for shape in shapes.values()) for size in (2, 3))
        program = torch.export.export(module, trace_inputs, dynamic_shapes=(({0: batch_dimension},) * len(shapes),))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it contains local paths
        onnx_content = _serialize_onnx(program, list(shapes))
        torch.export.save(program, file := io.BytesIO())
    with use_seed(1):
        expected, is_stochastic = module(*test_inputs), not torch.equal(module(*test_inputs), module(*test_inputs))
    with use_seed(1):
        _assert_close(program.module()(*test_inputs), expected)
    onnx_actions = torch.as_tensor(OnnxModel.from_bytes(onnx_content)(dict(zip(shapes, test_inputs, strict=True))))
    if not is_stochastic:
        _assert_close(onnx_actions, expected)
    metadata = {"inputs": shapes, ACTION: list(expected.shape[1:]), "history": graph.history, "samples": is_stochastic}
    return {".pt2": file.getvalue(), ".onnx": onnx_content}, metadata


def _decompose_dropout(x: Tensor, p: float, train: bool) -> tuple[Tensor, Tensor]:
    """ONNX runtimes skip the Dropout operator, but a Behavior Transformer applies dropout at inference."""
    mask = torch.rand_like(x) >= p * train
    return x * mask / (1 - p * train), mask


def _serialize_onnx(program: ExportedProgram, input_names: list[str]) -> bytes:
    decompositions = torch.export.default_decompositions()
    decompositions[torch.ops.aten.native_dropout.default] = _decompose_dropout
    program = program.run_decompositions(decompositions)
    onnx_program = torch.onnx.export(program, input_names=input_names, output_names=[ACTION], verbose=False)
    assert onnx_program is not None  # only the TorchScript exporter returns None
    model = onnx_program.model_proto
    for proto in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output, *model.graph.value_info):
        proto.ClearField("metadata_props")  # it contains local paths
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model.SerializeToString()


def _assert_close(actual: Tensor, expected: Tensor) -> None:
    tolerance = TOLERANCE * expected.abs().max().item()
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, check_dtype=False)
