"""Compiles a traced graph with Inductor."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor
from torch.fx import Graph, GraphModule

from torchrl_suf.compilation.tracing import Step

MAX_NODES_FOR_CPP_WRAPPER = 1500  # above this, compiling the C++ wrapper costs more time than it saves


def compile_graph(module: GraphModule, state: Sequence[Tensor], example_inputs: Sequence[Tensor]) -> Step:
    """Compile `module`, whose inputs are `state` followed by `example_inputs`, and bind `state` to the result."""
    import torch._inductor  # slow to import, and eager runs never need it

    from torchrl_suf.compilation.rewrites import rewrite_for_inductor

    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    rewrite_for_inductor(graph)
    module = GraphModule(torch.nn.Module(), graph)
    inputs = [*state, *example_inputs]
    is_on_cpu = all(tensor.is_cpu for tensor in inputs)
    options = {
        "fallback_random": True,  # generates the same random numbers as eager execution, which verification needs
        "cpp_wrapper": is_on_cpu and len(graph.nodes) <= MAX_NODES_FOR_CPP_WRAPPER,
        "cpp.threads": torch.get_num_threads(),  # kernels are specialized for it, so it must be in the cache key
    }
    with torch.no_grad():  # unlike `torch._inductor.compile`, `standalone_compile` uses the whole-graph caches
        program = torch._inductor.standalone_compile(
            module, [*inputs], dynamic_shapes="from_example_inputs", options={"config_patches": options}
        )
    return partial(program, *state)
