"""Vectorizes the work in an update block (consecutive calls of one update) that no update in the block affects.

For example, the actor is constant during critic updates, so one matmul computes the next actions of all batches.
"""

import operator
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from torchrl_suf.compilation.matmul_backend import MATMUL_OPS

aten = torch.ops.aten
RANDOM_OPS = (aten.normal_.default, aten.uniform_.default, aten.randn_like.default, aten.rand_like.default)


class Stages(NamedTuple):
    """Three graphs that, run in order, are equivalent to the graph of one update.

    Attributes:
        noise: Samples the noise of one update.
        batched: Takes the state, a batch and the noise. It mutates nothing and reads no mutated tensor.
        sequential: Takes the state and the outputs of `batched`, and does the remaining work.
    """

    noise: GraphModule
    batched: GraphModule
    sequential: GraphModule

    def sample_noise(self, update_count: int) -> list[Tensor]:
        """Sample and stack the noise of `update_count` updates, in the same RNG order as single updates."""
        samples = (self.noise.forward() for _ in range(update_count))
        return [torch.stack(column) for column in zip(*samples, strict=True)]

    def run_batched(self, state: Sequence[Tensor], *columns: Tensor) -> list[Tensor]:
        """Vectorize `batched` over stacked batches and noise."""
        return [output.contiguous() for output in torch.vmap(partial(self.batched, *state))(*columns)]


def split_into_stages(module: GraphModule, is_mutated: Sequence[bool]) -> Stages | None:
    """Split the graph of one update into stages, or return `None` if that is unsafe or batches no matmul.

    Args:
        module: The traced update.
        is_mutated: For each state input of the graph, whether the update writes to it.
    """
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder", sort=False)
    state, batch = inputs[: len(is_mutated)], inputs[len(is_mutated) :]
    noise = [node for node in graph.nodes if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())]
    if not all(map(_depends_only_on_shape, noise)):
        return None
    mutated_nodes = {node for node, flag in zip(state, is_mutated, strict=True) if flag}
    targets = (target for node in graph.nodes if node not in noise for target in _find_mutated_arguments(node))
    mutated_nodes.update(map(_find_storage_owner, targets))
    if mutated_nodes & {*batch, *map(_find_storage_owner, noise)}:
        return None

    batched = dict.fromkeys([*batch, *noise])
    sequential: set[Node] = set()  # other nodes are the same for all batches, and are copied where needed
    for node in graph.nodes:
        is_affected = _find_storage_owner(node) in mutated_nodes or sequential.intersection(node.all_input_nodes)
        if node not in batched and is_affected:
            sequential.add(node)
        elif node.op != "output" and batched.keys() & node.all_input_nodes:
            batched[node] = None
    if not any(node.target in MATMUL_OPS for node in batched):
        return None
    consumed = (node for node in batched if any(user not in batched for user in node.users))
    intermediates = list(dict.fromkeys(map(_strip_views, consumed)))
    results = torch.utils._pytree.tree_leaves(graph.output_node().args)
    return Stages(
        noise=_build_noise_graph(noise),
        batched=_extract_subgraph(graph, [*state, *batch, *noise], intermediates, excluded=sequential),
        sequential=_extract_subgraph(graph, [*state, *intermediates], results, excluded={*batch, *noise}),
    )


def _depends_only_on_shape(node: Node) -> bool:
    if node.target not in RANDOM_OPS:
        return False
    (template,) = node.all_input_nodes
    is_temporary = template.op != "placeholder" and not _is_alias(template) and len(template.users) == 1
    return is_temporary or not _find_mutated_arguments(node)


def _find_mutated_arguments(node: Node) -> list[Node]:
    """Return the arguments that `node` mutates."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return []
    arguments = dict(zip((argument.name for argument in schema.arguments), node.args, strict=False)) | node.kwargs
    mutated = [arguments.get(argument.name) for argument in schema.arguments if argument.is_write]
    return [leaf for leaf in torch.utils._pytree.tree_leaves(mutated) if isinstance(leaf, Node)]


def _is_alias(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_alias(node.all_input_nodes[0])
    returns = node.target._schema.returns if hasattr(node.target, "_schema") else []
    return node.target is aten._unsafe_view.default or any(value.alias_info is not None for value in returns)


def _find_storage_owner(node: Node) -> Node:
    """Return the node that allocated the storage that `node` views or mutates."""
    return _find_storage_owner(node.all_input_nodes[0]) if _is_alias(node) else node


def _strip_views(node: Node) -> Node:
    """Return the base of a view. Recreating a view is free, whereas passing it between stages copies it."""
    return _strip_views(node.all_input_nodes[0]) if _is_alias(node) and not _find_mutated_arguments(node) else node


def _build_noise_graph(noise: Sequence[Node]) -> GraphModule:
    graph = Graph()
    samples = []
    for node in noise:
        example = node.meta["val"]
        options = {"dtype": example.dtype, "device": example.device}
        empty = graph.call_function(aten.empty_strided.default, (example.shape, example.stride()), options)
        samples.append(graph.node_copy(node, dict.fromkeys(node.all_input_nodes, empty).__getitem__))
    graph.output(samples)
    return GraphModule(torch.nn.Module(), graph)


def _extract_subgraph(
    graph: Graph, inputs: Sequence[Node], outputs: Sequence[Node], excluded: Collection[Node]
) -> GraphModule:
    """Copy the nodes that are computable from `inputs`, except `excluded` nodes and dead code."""
    subgraph = Graph()
    copies = {node: subgraph.placeholder(node.name) for node in inputs}
    for node in graph.nodes:
        is_candidate = node.op == "call_function" and node not in copies and node not in excluded
        if is_candidate and all(argument in copies for argument in node.all_input_nodes):
            copies[node] = subgraph.node_copy(node, copies.__getitem__)
    subgraph.output([copies[node] for node in outputs])
    subgraph.eliminate_dead_code()
    return GraphModule(torch.nn.Module(), subgraph)
