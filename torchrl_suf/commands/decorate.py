"""`decorate`: a bounded residual, learned online on top of a frozen policy."""

import os
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from tensordict import TensorDictBase

from torchrl_suf.collectors import demonstrations
from torchrl_suf.collectors.adaptive_timeout import AdaptiveTimeout
from torchrl_suf.collectors.residual_collector import ResidualCollector
from torchrl_suf.collectors.sources import OnlineSource
from torchrl_suf.commands import inputs
from torchrl_suf.commands.base_probe import ProbeResult, probe_base
from torchrl_suf.commands.inputs import RuntimeObjects
from torchrl_suf.commands.phases import PhaseBuilder
from torchrl_suf.config.settings import DecorateSettings
from torchrl_suf.config.validation import create_settings
from torchrl_suf.core.seeds import Stream, derive_seed, use_seed
from torchrl_suf.core.trust import is_import_name
from torchrl_suf.data.loading import Dataset, DatasetSource
from torchrl_suf.data.transitions import compute_checksum
from torchrl_suf.errors import PYTHON_OBJECT_PLACEHOLDER, InputError
from torchrl_suf.inference import algorithms
from torchrl_suf.inference.algorithms import build_residual_controller, build_residual_parts
from torchrl_suf.inference.policy_loader import open_base
from torchrl_suf.inference.stored_bases import copy_base, find_base, import_base
from torchrl_suf.methods import ResidualAdapter
from torchrl_suf.methods.registry import find_decorate_method, find_specs
from torchrl_suf.policies.modules import BasePolicy, DecoratedPolicy, Policy, PolicyModule
from torchrl_suf.policies.schedule import ExplorationSchedule
from torchrl_suf.runs.directory import Config, Run
from torchrl_suf.runs.fingerprints import compute_fingerprints
from torchrl_suf.simulation.batched_env import BatchedEnv
from torchrl_suf.simulation.env_factory import EnvConfig, require_env, resolve_env_config
from torchrl_suf.simulation.episodes import Agent, create_random_policy
from torchrl_suf.simulation.task_presets import get_task_preset
from torchrl_suf.training.device import apply_resource_settings, resolve_device
from torchrl_suf.training.evaluator import Evaluator
from torchrl_suf.training.loop import TrainingPlan, start_training
from torchrl_suf.training.phase import Phase

DEFAULT_STEPS = 300_000
DEFAULT_ENVS = 16
DEFAULT_EVAL_EPISODES = 50
RESIDUAL_SAMPLE_COUNT = 1000


def decorate(base: object = None, dataset: DatasetSource | Sequence[DatasetSource] = (), **settings: object) -> Run:
    """Learns a residual on `base`, and returns the run.

    Args:
        base: A run directory, an ONNX file, `"module:name"`, a function, a module, or an object with `predict`.
        dataset: Demonstrations, as anything that `load_dataset` takes.
        **settings: The command's flags, as the fields of `DecorateSettings`. `out` is required. `env` may also be an
            environment, or a function that creates one.
    """
    if settings.get("bound") is not None:
        settings["bound"] = np.asarray(settings["bound"]).ravel().tolist()
    objects = RuntimeObjects.extract_from(settings, dataset)
    name = os.fspath(base) if isinstance(base, str | os.PathLike) else None
    base_name = PYTHON_OBJECT_PLACEHOLDER if name is None and base is not None else name
    requested = create_settings(DecorateSettings, base=base_name, **settings)
    _validate_inputs(requested)
    run = Run.new(requested.out)
    path = None if name is None or is_import_name(name) else Path(name).expanduser()
    if name is not None:
        base = import_base(name) if path is None else open_base(path)
    fingerprints = compute_fingerprints(objects.env, base if path is None else None)
    recorded_env, earlier = None, None
    if path is not None and path.is_dir():
        earlier = Run(path), (base_config := Run(path).read_config())
        requested = base_config.inherit_env_settings(requested)
        recorded_env = base_config.env and replace(base_config.env, ends_on_success=False)
    env = require_env(resolve_env_config(requested, recorded_env, objects.env))
    with apply_resource_settings(requested), get_task_preset(env).apply_to(env).keep_open() as env:
        plan = _plan_training(run, requested, env, base, objects.sources, earlier, path)
        return start_training(run, replace(plan, config=replace(plan.config, fingerprints=fingerprints)))


def plan_resumed_decoration(
    run: Run, stored: Config, settings: DecorateSettings, objects: RuntimeObjects, base: object
) -> TrainingPlan:
    env = objects.open_env(settings, stored.env)
    base = open_base(find_base(run, stored, base, may_import=True))
    return _plan_training(run, settings, env, base, (), (run, stored))


def _validate_inputs(settings: DecorateSettings) -> None:
    method, name = find_decorate_method(settings.method), settings.method
    if settings.steps is not None and settings.decisions is not None:
        raise InputError("give --steps or --decisions, not both")
    if method.takes_base != (settings.base is not None):
        raise InputError(f"{name} needs --base" if method.takes_base else f"{name} takes no base")
    if settings.dataset and method.dataset == "refused":
        raise InputError(f"{name} learns from no dataset")
    if not settings.dataset and method.dataset == "needed":
        raise InputError(f"{name} needs demonstrations: give --dataset")


def _plan_training(
    run: Run,
    settings: DecorateSettings,
    env: EnvConfig,
    base: object,
    sources: Sequence[DatasetSource],
    earlier: tuple[Run, Config] | None,
    base_path: Path | None = None,
) -> TrainingPlan:
    """`earlier` is `run` if that is resumed, or else the base's run, if it has one."""
    stored = earlier[1] if earlier is not None and earlier[0] == run else None
    hyperparameters = stored.resolved_hyperparameters if stored else algorithms.resolve_hyperparameters(settings)
    device, hidden_dtype = resolve_device(settings)
    spaces, fixed_env_count, time_limit = env.read_metadata()
    if isinstance(base, Policy) and not base.spaces.is_compatible_with(spaces):
        raise InputError(f"the base was made for other observations or actions than {env.id} has")
    if isinstance(base, Policy) and env.is_batched and settings.base != PYTHON_OBJECT_PLACEHOLDER:
        base.module.to(device)
    if (controller := build_residual_controller(settings, spaces, base)).max_parallel_episodes == 1:
        settings = replace(settings, envs=settings.envs or fixed_env_count or 1)
        controller.require_capacity(settings.envs or 1)
    probe = probe_base(base, settings, env, spaces, is_resumed=stored is not None)
    env = replace(env, success=probe.success)
    settings = _apply_defaults(settings, env, fixed_env_count, probe)
    env, dataset = replace(env, ends_on_success=settings.reward == "success"), None
    if settings.dataset:
        with closing(inputs.open_datasets(settings, sources, earlier, time_limit)) as datasets:
            dataset, settings = datasets.read(time_limit), replace(settings, dataset=datasets.names)
        spaces.require_matching_shapes(dataset.transitions)
        if settings.reward == "env" and dataset.source_without_rewards is not None:
            raise InputError(f"--reward env needs rewards, and {dataset.source_without_rewards} has none")
        if settings.reward == "env" and stored is None:
            inputs.warn_if_rewards_are_zero(dataset, settings.dataset)
    config = Config(
        settings,
        spaces,
        resolved_hyperparameters=hyperparameters,
        dataset_checksum=compute_checksum(dataset.transitions) if dataset else None,
        residual_sizes=probe.sizes._asdict(),
    ).record_columns(dataset, earlier[1] if earlier else None)
    if stored is not None:
        config = replace(config, original_format_version=stored.original_format_version)
    decisions = _convert_demonstrations(dataset, config, env, base, probe.sizes.chunk_length) if dataset else None
    with use_seed(derive_seed(settings.seed, Stream.INITIAL_WEIGHTS)):
        algorithm, adapter = algorithms.build_residual_algorithm(config, base, hidden_dtype, device)
    transitions = adapter.create_empty_transitions() if decisions is None else adapter.convert_decisions(decisions)
    budget = settings.decisions or settings.steps or 0
    buffer = algorithm.build_buffer(transitions.exclude(("next", "success")), budget + config.settings.envs)

    def write_inputs() -> None:
        if base_path is not None:
            copy_base(base_path, base, run)
        inputs.save_in_memory_dataset(settings.dataset, dataset, run)

    def iterate_phases(evaluator: Evaluator) -> Generator[Phase]:
        evaluator.history.evaluation_steps += probe.step_count
        if probe.has_found_key:
            evaluator.history.episodes_without_success_key = None
        seed = derive_seed(settings.seed, Stream.FINETUNING)
        with closing(BatchedEnv.create(env, config.settings.envs)) as batched_env, use_seed(seed):
            policy = PolicyModule(algorithm.get_acting_actor(), adapter.normalizer)
            agent = DecoratedPolicy(policy, spaces, *build_residual_parts(settings, spaces, base))
            builder = PhaseBuilder(algorithm, buffer, settings, policy, agent)
            source = builder.create_source(_create_collector(config, base, batched_env))
            source.counts_frames, source.convert_batch = settings.decisions is not None, adapter.convert_decisions
            compute_metrics = partial(_compute_metrics, builder, adapter, source)
            references = _create_references(config, env, base)
            yield from builder.iterate_online_phases(source, budget, references, compute_metrics)

    return TrainingPlan(config, env, settings.method, iterate_phases, write_inputs)


def _apply_defaults(
    requested: DecorateSettings, env: EnvConfig, fixed_env_count: int | None, probe: ProbeResult
) -> DecorateSettings:
    reward: Literal["success", "env"] = "success" if probe.reports_success and requested.reward != "env" else "env"
    if requested.patience and reward == "env":
        raise InputError("--patience is relative to the length of successful episodes, so it needs --reward success")
    if requested.patience is None and (reward == "env" or env.physical):  # never reset hardware mid-episode by default
        requested = replace(requested, patience=0.0)
    settings = find_specs(requested)["online"].apply_defaults(requested)
    bound, horizon = get_task_preset(env).get_exploration(probe.sizes.chunk_length)
    return replace(
        settings,
        **env.get_settings(),
        bound=settings.bound or (bound,),
        horizon=horizon if settings.horizon is None else settings.horizon,
        steps=DEFAULT_STEPS if settings.steps is None and settings.decisions is None else settings.steps,
        reward=reward,
        envs=inputs.resolve_env_count(settings.envs, fixed_env_count, env, DEFAULT_ENVS),
        eval_episodes=inputs.resolve_episode_count(settings.eval_episodes, env, DEFAULT_EVAL_EPISODES),
    )


def _convert_demonstrations(
    dataset: Dataset, config: Config, env: EnvConfig, base: object, chunk_length: int
) -> TensorDictBase:
    with use_seed(derive_seed(config.settings.seed, Stream.PRETRAINING)):
        controller, residual_inputs = build_residual_parts(config.settings, config.spaces, base)
        decisions = demonstrations.convert_to_decisions(dataset.transitions, controller, residual_inputs)
    if env.ends_on_success:
        label = demonstrations.label_success if env.success.uses_last_step(None) else demonstrations.truncate_at_success
        decisions = label(decisions)
    return decisions if residual_inputs.is_per_step else demonstrations.group_into_chunks(decisions, chunk_length)


def _create_collector(config: Config, base: object, batched_env: BatchedEnv) -> ResidualCollector:
    settings = config.settings
    parts = build_residual_parts(settings, config.spaces, base, ExplorationSchedule(settings.horizon))
    return ResidualCollector(batched_env, settings.seed, *parts, AdaptiveTimeout(settings.patience, settings.warmup))


def _create_references(config: Config, env: EnvConfig, base: object) -> dict[str, Agent]:
    references: dict[str, Agent] = {}
    if base is not None:
        references["base"] = BasePolicy(config.spaces, build_residual_controller(config.settings, config.spaces, base))
    if config.settings.reward == "env" and not env.physical:
        references["random"] = create_random_policy(env, derive_seed(config.settings.seed, Stream.EVALUATION, 0))
    return references


def _compute_metrics(builder: PhaseBuilder, adapter: ResidualAdapter, source: OnlineSource) -> dict[str, float]:
    if not len(builder.buffer) or adapter.input_mode not in ("chunk", "step"):  # the others' output is not a residual
        return {"decisions": source.frames}
    observations = builder.buffer[torch.randint(len(builder.buffer), (RESIDUAL_SAMPLE_COUNT,))]["observation"]
    return {"residual_size": builder.policy(observations).abs().mean().item(), "decisions": source.frames}
