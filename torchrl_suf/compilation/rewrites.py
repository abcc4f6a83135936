"""Value-preserving graph rewrites that make Inductor generate faster CPU code."""

import torch
from torch._inductor import test_operators  # noqa: F401  (registers `realize`)
from torch.fx import Graph, Node

from torchrl_suf.compilation.matmul_backend import SMALL_MATMUL, count_multiplications, find_matmuls, get_operand_shapes

aten = torch.ops.aten
realize = torch.ops._inductor_test.realize.default  # stores a value that Inductor would otherwise inline
RESHAPE_OPS = (aten.view.default, aten._unsafe_view.default, aten.expand.default)
MAX_THIN_DIMENSION = 8  # a matmul with a dimension up to this size is faster as a fused loop than as a BLAS call


def rewrite_for_inductor(graph: Graph) -> None:
    """Apply all rewrites to `graph` in place."""
    _realize_bias_corrections(graph)
    _fuse_thin_matmuls(graph)
    _upcast_small_matmuls(graph)
    _transpose_matmul_operands(graph)
    graph.eliminate_dead_code()
    for node in graph.nodes:
        node.meta.pop("val", None)  # Inductor would mix these fake tensors with those of its own fake mode


def _get_shape(node: Node) -> torch.Size | None:
    return getattr(node.meta.get("val"), "shape", None)


def _realize_bias_corrections(graph: Graph) -> None:
    """Compute Adam's two bias corrections once, rather than once per vector of weights."""
    powers: set[Node] = set()
    for node in list(graph.nodes):
        if _get_shape(node) == () and (node.target is aten.pow.Scalar or powers.intersection(node.all_input_nodes)):
            powers.add(node)
            if users := [user for user in node.users if _get_shape(user)]:
                with graph.inserting_after(node):
                    realized = graph.call_function(realize, (node,))
                for user in users:
                    user.replace_input_with(node, realized)


def _fuse_thin_matmuls(graph: Graph) -> None:
    """Replace thin matmuls, as in an output layer and its gradients, with a multiplication and a sum."""
    call = graph.call_function
    for node in find_matmuls(graph, torch.float32):
        *bias, left, right = node.args
        if min(*get_operand_shapes(node)[0][-2:], node.meta["val"].shape[-1]) <= MAX_THIN_DIMENSION:
            with graph.inserting_before(node):
                operands = call(aten.unsqueeze.default, (left, -1)), call(aten.unsqueeze.default, (right, -3))
                product = call(aten.sum.dim_IntList, (call(aten.mul.Tensor, operands), [-2]))
                result = call(aten.add.Tensor, (product, *bias)) if bias else product
            node.replace_all_uses_with(result, propagate_meta=True)


def _upcast_small_matmuls(graph: Graph) -> None:
    """Run small bf16 matmuls in float32 on MKL. Operands keep their bf16 values, and accumulation was in float32."""
    call = graph.call_function
    for node in find_matmuls(graph, torch.bfloat16):
        if count_multiplications(node) < SMALL_MATMUL:
            with graph.inserting_before(node):
                operands = tuple(call(aten._to_copy.default, (x,), {"dtype": torch.float32}) for x in node.args)
                product = call(node.target, operands)  # type: ignore[arg-type]
                result = call(aten._to_copy.default, (product,), {"dtype": torch.bfloat16})
            node.replace_all_uses_with(result, propagate_meta=True)


def _transpose_matmul_operands(graph: Graph) -> None:
    """Rewrite (A B)^T as B^T A^T, so that the gradients of stacked critics have the memory layout of the weights."""
    for node in graph.find_nodes(op="call_function", target=aten.transpose.int):
        product = node.all_input_nodes[0]
        while product.target in RESHAPE_OPS and len(product.users) == 1:
            if _get_shape(product.all_input_nodes[0]) != _get_shape(product):
                break
            product = product.all_input_nodes[0]
        swaps_last_two = set(node.args[1:]) in ({1, 2}, {-1, -2})
        shape = _get_shape(product)
        if product.target is aten.bmm.default and len(product.users) == 1 and swaps_last_two and shape:
            if shape[2] > 2 * shape[1]:  # as in an input layer, where transposing the left operand costs more
                continue
            with graph.inserting_before(product):
                operands = [graph.call_function(aten.transpose.int, (operand, 1, 2)) for operand in product.args[::-1]]
                node.replace_all_uses_with(graph.call_function(aten.bmm.default, tuple(operands)))
