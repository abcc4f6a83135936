"""Traces a Python training step to one flat graph."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

Step = Callable[..., Sequence[Tensor]]


def trace_step(step: Callable[..., object], example_inputs: Sequence[Tensor]) -> tuple[GraphModule, list[Tensor]]:
    """Execute `step` once, including its side effects, and record its operations.

    Returns:
        The graph, and the state tensors that `step` captures, such as weights and optimizer state. These become the
        first inputs of the graph, because Inductor would otherwise treat them as constants and drop writes to them.
    """
    with _enable_compiling_flag(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using lock_")
        module = make_fx(step)(*example_inputs)
    graph = module.graph
    first_node = next(iter(graph.nodes))
    state: list[Tensor] = []
    placeholders: dict[object, Node] = {}
    for node in graph.find_nodes(op="get_attr"):
        tensor = getattr(module, node.target)
        view_key = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if view_key not in placeholders:
            with graph.inserting_before(first_node):
                placeholders[view_key] = graph.placeholder(f"state_{len(state)}")
            state.append(tensor.detach())
        node.replace_all_uses_with(placeholders[view_key])
        graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=torch.ops.profiler._record_function_exit._RecordFunction):
        graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=torch.ops.profiler._record_function_enter_new.default):
        graph.erase_node(node)
    graph.eliminate_dead_code()
    return GraphModule(torch.nn.Module(), graph), state


@contextmanager
def _enable_compiling_flag() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true, so that libraries take their traceable code paths."""
    if hasattr(torch.compiler, "_compile_session_context"):
        with torch.compiler._compile_session_context():
            yield
        return
    # torch 2.11 has no such context manager, and reads a global flag.
    namespace = vars(torch.compiler)
    previous, namespace["_is_compiling_flag"] = namespace["_is_compiling_flag"], True
    try:
        yield
    finally:
        namespace["_is_compiling_flag"] = previous
