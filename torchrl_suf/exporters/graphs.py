"""Represents the parts of a policy as stateless functions of named tensors, each with a leading batch dimension."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torchrl_suf.bases.adapters import create_adapter
from torchrl_suf.core.arrays import Batch, map_leaves
from torchrl_suf.core.spaces import Shapes, Spaces
from torchrl_suf.policies.modules import ActorPolicy, ClonedPolicy, DecoratedPolicy
from torchrl_suf.policies.residual_inputs import list_leaves
from torchrl_suf.runs.directory import Config

type Inputs = dict[str, Tensor]
OBSERVATION, BASE_ACTION, FEATURES, STEP = "observation", "base_action", "features", "step"


@dataclass(frozen=True)
class Graph:
    """An exportable function.

    Attributes:
        function: Maps named inputs to action chunks of shape `[batch, chunk length, *action shape]`.
        modules: The modules whose weights `function` reads.
        input_shapes: The shape of each input, without the batch dimension.
        history: The number of stacked observations. Above 1, they have a dimension after the batch dimension.
    """

    function: Callable[[Inputs], Tensor]
    modules: list[nn.Module]
    input_shapes: dict[str, list[int]]
    history: int = 1


def build_policy_graph(policy: object, spaces: Spaces, history: int | None = None) -> Graph | None:
    """Return the graph of a `finetune` or `imitate` policy or of a stateless module, and otherwise `None`."""
    module: nn.Module
    if isinstance(policy, ActorPolicy | ClonedPolicy) and policy.as_base is not None:
        module, history = policy.module, policy.as_base[1]
        act = lambda observation: module(policy.spaces.flatten(observation))  # noqa: E731
    elif isinstance(policy, nn.Module) and not hasattr(policy, "predict") and not create_adapter(policy).is_stateful:
        module = deepcopy(policy).cpu().eval()
        act = lambda observation: create_adapter(module).act(observation, batched=True)  # noqa: E731
    else:
        return None

    def compute_chunks(inputs: Inputs) -> Tensor:
        observation = _nest_observation(inputs, spaces.observation_shapes)
        actions = act(map_leaves(lambda leaf: leaf[:, None], observation) if history == 1 else observation)
        return actions.reshape(actions.shape[0], -1, *spaces.action_shape)

    return Graph(compute_chunks, [module], _get_observation_shapes(spaces, history or 1), history or 1)


def build_residual_graph(policy: DecoratedPolicy, config: Config) -> Graph:
    """Return the graph from the latest observation and the base's actions to the executed actions."""
    spaces, reader, sizes = policy.spaces, policy.inputs, config.residual_sizes or {}
    leaves = list_leaves(spaces.observation_shapes)
    shapes = {_get_input_name(path): shape for path, shape in leaves if path in reader.paths}
    if feature_count := sizes["inputs"] - sum(torch.Size(shape).numel() for shape in shapes.values()):
        shapes[FEATURES] = [feature_count]
    length = 1 if reader.is_per_step else sizes["chunk_length"]
    shapes[BASE_ACTION] = [length] * (length > 1) + spaces.action_shape
    shapes |= {STEP: []} if reader.includes_step_index else {}
    add_residuals = _create_residual_adder(config)

    def compute_chunks(inputs: Inputs) -> Tensor:
        base_actions = inputs[BASE_ACTION].reshape(-1, length, *spaces.action_shape)
        state = reader.concatenate_state(_nest_observation(inputs, spaces.observation_shapes), inputs.get(FEATURES))
        state = reader.concatenate_step_input(state, base_actions, inputs.get(STEP)) if reader.is_per_step else state
        return add_residuals(base_actions, policy.module(state))

    return Graph(compute_chunks, [policy.module], shapes)


def build_tuned_base_graph(policy: DecoratedPolicy, config: Config, history: int) -> Graph:
    """Return the graph of a fine-tuned copy of the base, whose output is an offset from the midpoint action."""
    spaces, add_residuals = policy.spaces, _create_residual_adder(config)
    midpoint = torch.as_tensor(spaces.action_range.center).float()

    def compute_chunks(inputs: Inputs) -> Tensor:
        observation = spaces.flatten(_nest_observation(inputs, spaces.observation_shapes))
        return add_residuals(midpoint, policy.module(observation.flatten(1)))

    return Graph(compute_chunks, [policy.module], _get_observation_shapes(spaces, history), history)


def build_midpoint_graph(spaces: Spaces) -> Graph:
    """Return the base of a run without one: a graph that outputs the midpoint of the action range."""
    midpoint = torch.as_tensor(spaces.action_range.center).float()
    return Graph(lambda inputs: midpoint.expand(next(iter(inputs.values())).shape[0], 1, *midpoint.shape), [], {})


def compose_graphs(base: Graph, residual: Graph) -> Graph:
    """Return the graph that passes the output of `base` to `residual`."""

    def compute_chunks(inputs: Inputs) -> Tensor:
        latest_inputs = {name: inputs[name][:, -1] for name in base.input_shapes} if base.history > 1 else {}
        return residual.function(inputs | latest_inputs | {BASE_ACTION: base.function(inputs)})

    shapes = {name: shape for name, shape in residual.input_shapes.items() if name != BASE_ACTION} | base.input_shapes
    return Graph(compute_chunks, base.modules + residual.modules, shapes, base.history)


def _get_input_name(path: tuple[str, ...]) -> str:
    return "/".join(path) or OBSERVATION


def _get_observation_shapes(spaces: Spaces, history: int) -> dict[str, list[int]]:
    leaves = list_leaves(spaces.observation_shapes)
    return {_get_input_name(path): [history] * (history > 1) + shape for path, shape in leaves}


def _nest_observation(inputs: Inputs, shapes: Shapes, path: tuple[str, ...] = ()) -> Batch:
    if isinstance(shapes, dict):
        return {key: _nest_observation(inputs, child, (*path, key)) for key, child in shapes.items()}
    return inputs.get(_get_input_name(path))


def _create_residual_adder(config: Config) -> Callable[[Tensor, Tensor], Tensor]:
    limits = config.spaces.action_range.get_limits(config.settings.bound)
    scale, low, high = (torch.as_tensor(limit).float() for limit in limits)

    def add_residuals(base: Tensor, residuals: Tensor) -> Tensor:
        return (base + scale * residuals.reshape(residuals.shape[0], -1, *low.shape[1:]).clamp(-1, 1)).clamp(low, high)

    return add_residuals
