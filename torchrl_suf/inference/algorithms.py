"""Builds a run's algorithms, and the parts of its residual policy, from its `Config`."""

import torch

from torchrl_suf.bases.chunks import MidpointPolicy
from torchrl_suf.config.settings import DecorateSettings
from torchrl_suf.core.spaces import Spaces
from torchrl_suf.errors import InputError
from torchrl_suf.methods import Algorithm, AlgorithmConfig, ResidualAdapter
from torchrl_suf.methods.config import ResidualConfig
from torchrl_suf.methods.registry import find_decorate_method, find_specs
from torchrl_suf.methods.residual_adapters import ResidualSizes
from torchrl_suf.methods.specs import MethodSettings, Values
from torchrl_suf.methods.tunable_base import BaseNetwork
from torchrl_suf.policies.residual import ResidualController
from torchrl_suf.policies.residual_inputs import ResidualInputs
from torchrl_suf.policies.schedule import ExplorationSchedule
from torchrl_suf.runs.directory import Config


def resolve_hyperparameters(settings: MethodSettings, pretrained: Config | None = None) -> dict[str, Values]:
    """For each phase of a new run, the value of every hyperparameter that has no flag."""
    specs = find_specs(settings)
    requested = {"online": settings.hyperparameters, "pretrain": getattr(settings, "pretrain_hyperparameters", {})}
    if requested["pretrain"] and "pretrain" not in specs:
        raise InputError(f"{settings.method} has no backbone, so it takes no --pretrain-hyperparameters")
    if pretrained is not None:
        requested["pretrain"] = pretrained.resolved_hyperparameters.get("pretrain", {})
    return {phase: spec.resolve_hyperparameters(settings, requested[phase]) for phase, spec in specs.items()}


def build_algorithm_config(config: Config, phase: str) -> AlgorithmConfig:
    hyperparameters = config.resolved_hyperparameters.get(phase, {})
    return find_specs(config.settings)[phase].build_config(config.settings, hyperparameters)


def build_residual_algorithm(
    config: Config, base: object, hidden_dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
) -> tuple[Algorithm, ResidualAdapter]:
    """The untrained algorithm of a `decorate` run, and its adapter."""
    settings, spaces, algorithm_config = config.settings, config.spaces, build_algorithm_config(config, "online")
    assert isinstance(algorithm_config, ResidualConfig) and config.residual_sizes is not None
    method, network = find_decorate_method(settings.method), None
    if method.adapter.input_mode == "history":
        network = BaseNetwork(base, spaces, settings.history, is_format_1=config.original_format_version == 1)
    bound = torch.as_tensor(spaces.action_range.expand_bound(settings.bound)).float().flatten()
    sizes = ResidualSizes(**config.residual_sizes)
    adapter = method.adapter(algorithm_config, sizes, bound, network, hidden_dtype, device)
    return method.algorithm(adapter), adapter


def build_residual_controller(
    settings: DecorateSettings, spaces: Spaces, base: object, schedule: ExplorationSchedule | None = None
) -> ResidualController:
    action_range, bound = spaces.action_range, settings.bound or 0.0
    base = MidpointPolicy(action_range.center) if base is None else base
    return ResidualController(base, action_range, bound, schedule, settings.history, settings.base_batched)


def build_residual_parts(
    settings: DecorateSettings, spaces: Spaces, base: object, schedule: ExplorationSchedule | None = None
) -> tuple[ResidualController, ResidualInputs]:
    """The controller that applies the method's residual, and the inputs that its policy reads."""
    input_mode = find_decorate_method(settings.method).adapter.input_mode
    inputs = ResidualInputs(spaces, settings.residual_keys, base, settings.features, input_mode)
    if input_mode == "history":
        network = BaseNetwork(base, spaces, settings.history)
        base = MidpointPolicy(spaces.action_range.center, network.chunk_length, network.history)
    controller = build_residual_controller(settings, spaces, base, schedule)
    controller.tracks_steps = inputs.includes_step_index
    return controller, inputs
