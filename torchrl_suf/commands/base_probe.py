"""Calls the base before a `decorate` run, to validate it and to find what the run's defaults depend on."""

from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torchrl_suf.config.settings import DecorateSettings
from torchrl_suf.core.arrays import add_batch_dimension
from torchrl_suf.core.seeds import Stream, derive_seed, use_seed
from torchrl_suf.core.spaces import Spaces, get_single_spaces
from torchrl_suf.errors import InputError
from torchrl_suf.inference.algorithms import build_residual_controller, build_residual_parts
from torchrl_suf.methods.residual_adapters import ResidualSizes
from torchrl_suf.policies.modules import BasePolicy
from torchrl_suf.simulation.env_factory import EnvConfig
from torchrl_suf.simulation.episodes import MAX_PARALLEL_EPISODES, EpisodeRunner
from torchrl_suf.simulation.infos import MAX_EPISODES_WITHOUT_SUCCESS_KEY, SuccessRule


class ProbeResult(NamedTuple):
    sizes: ResidualSizes
    reports_success: bool
    success: SuccessRule
    has_found_key: bool = False
    step_count: int = 0


def probe_base(
    base: object, settings: DecorateSettings, env: EnvConfig, spaces: Spaces, is_resumed: bool
) -> ProbeResult:
    """Runs one episode of the base, and more until the success key appears if the settings depend on that."""
    if env.physical:
        return _probe_without_stepping(base, settings, env, spaces)
    controller = build_residual_controller(settings, spaces, base)
    _, inputs = build_residual_parts(settings, spaces, base)
    seeds = [derive_seed(settings.seed, Stream.EVALUATION, index) for index in range(MAX_EPISODES_WITHOUT_SUCCESS_KEY)]
    needs_key = not is_resumed and (settings.reward == "success" or env.success.key is not None)
    searches_key = needs_key or settings.reward == "auto"
    env_count = (settings.envs or MAX_PARALLEL_EPISODES) if searches_key else 1
    with use_seed(seeds[0]), closing(EpisodeRunner(env, env_count)) as runner:
        policy, batched_env = BasePolicy(spaces, controller), runner.batched_env
        (episode,) = runner.run_episodes(policy, seeds[:1], record=True)
        state = inputs.build_state(add_batch_dimension(episode.observations[0]), np.arange(1))
        for first in range(1, len(seeds), batched_env.count):
            if searches_key and batched_env.success_key is None:
                list(runner.run_episodes(policy, seeds[first : first + batched_env.count]))
    is_found = batched_env.success_key is not None
    if needs_key and not is_found:
        raise InputError(env.success.describe_missing_key(len(seeds), sorted(batched_env.info_keys)))
    found_rule = replace(env.success, at="last" if batched_env.uses_last_step_success else "any")
    sizes = ResidualSizes(state.shape[1], controller.chunks.shape[1])
    success = found_rule if is_found else env.success
    return ProbeResult(sizes, is_found or is_resumed, success, is_found, batched_env.step_count)


def _probe_without_stepping(base: object, settings: DecorateSettings, env: EnvConfig, spaces: Spaces) -> ProbeResult:
    """Calls the base on a sample of the observation space, so that a physical system does not move."""
    if settings.reward == "auto" and settings.success_key is None:
        raise InputError("a physical system is not probed for success: give --reward success or --reward env")
    controller, inputs = build_residual_parts(settings, spaces, base)
    with env.open() as instance:
        space = deepcopy(get_single_spaces(instance)[0])
    space.seed(0)
    observations, env_indices = add_batch_dimension(space.sample()), np.arange(1)
    with use_seed(0):
        BasePolicy(spaces, controller).act(observations, env_indices)
    sizes = ResidualSizes(inputs.build_state(observations, env_indices).shape[1], controller.chunks.shape[1])
    return ProbeResult(sizes, True, env.success)
