"""`finetune`: pre-train, hand over the networks, and fine-tune online."""

import gc
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from torchrl_suf.analysis.diagnostics import compute_diagnostics
from torchrl_suf.collectors.step_collector import StepCollector
from torchrl_suf.commands.finetune_task import Task, prepare_task
from torchrl_suf.commands.inputs import RuntimeObjects, save_in_memory_dataset
from torchrl_suf.commands.phases import PhaseBuilder
from torchrl_suf.commands.widening import plan_widened_pretraining
from torchrl_suf.config.settings import FinetuneSettings
from torchrl_suf.config.validation import create_settings
from torchrl_suf.core.seeds import Stream, derive_seed, preserve_rng_state, use_seed
from torchrl_suf.core.storage import load_state, load_weights, save_state
from torchrl_suf.data.loading import DatasetSource
from torchrl_suf.errors import InputError
from torchrl_suf.methods import Algorithm
from torchrl_suf.networks import Networks
from torchrl_suf.policies.modules import ActorPolicy, PolicyModule
from torchrl_suf.runs.directory import Config, Run
from torchrl_suf.runs.stored_normalizer import restore_normalizer
from torchrl_suf.simulation.batched_env import BatchedEnv
from torchrl_suf.simulation.env_factory import EnvConfig
from torchrl_suf.simulation.episodes import create_random_policy
from torchrl_suf.training.device import apply_resource_settings
from torchrl_suf.training.evaluator import Evaluator
from torchrl_suf.training.loop import TrainingPlan, run_training, start_training
from torchrl_suf.training.phase import Metrics, Phase


def finetune(
    dataset: DatasetSource | Sequence[DatasetSource] = (), *, networks: Networks | None = None, **settings: object
) -> Run:
    """Pre-trains on `dataset`, fine-tunes online, and returns the run.

    Args:
        dataset: Anything that `load_dataset` takes.
        networks: Custom networks in place of the default MLPs.
        **settings: The command's flags, as the fields of `FinetuneSettings`. `out` is required. `env` may also be an
            environment, or a function that creates one.
    """
    objects = RuntimeObjects.extract_from(settings, dataset, networks)
    requested = create_settings(FinetuneSettings, **settings)
    return start_finetuning(Run.new(requested.out), requested, objects)


def start_finetuning(run: Run, requested: FinetuneSettings, objects: RuntimeObjects) -> Run:
    with apply_resource_settings(requested), objects.resources:
        task = prepare_task(requested, objects)
        backbone = _build_backbone(task)
        if backbone is not None and requested.pretrained is not None:
            _load_widened_pretraining(task, backbone, Run(requested.pretrained), objects)
        if backbone is not None and task.inputs.env is not None:
            with preserve_rng_state():  # a trial, so that incompatible networks are refused before pre-training
                task.build_algorithm("online").load_pretrained_weights(backbone)
        return start_training(run, _plan_training(run, task, backbone))


def plan_resumed_finetuning(
    run: Run, stored: Config, settings: FinetuneSettings, objects: RuntimeObjects
) -> TrainingPlan:
    stored.require_networks(objects.networks)
    task = prepare_task(settings, objects, (run, stored))
    backbone = _build_backbone(task)
    if backbone is not None and run.pretraining.exists():
        _load_pretraining(task, backbone, run)
    elif backbone is not None and _has_left_pretraining(run):
        raise InputError(f"{run.pretraining} is missing, and the run cannot be resumed without it")
    else:
        restore_normalizer(task.normalizer, run)
    return _plan_training(run, task, backbone)


def _has_left_pretraining(run: Run) -> bool:
    return (
        run.checkpoint.exists() and load_state(run.checkpoint, only="policies")["policies"].get("phase") != "pretrain"
    )


def _build_backbone(task: Task) -> Algorithm | None:
    """Built before the run directory exists, so that networks of the wrong shape are refused first."""
    with use_seed(derive_seed(task.config.settings.seed, Stream.INITIAL_WEIGHTS)):
        return task.build_algorithm("pretrain") if task.has_backbone else None


def _load_pretraining(task: Task, backbone: Algorithm, pretrained: Run) -> None:
    state = load_state(pretrained.pretraining)
    load_weights(backbone.loss, state["loss"])
    load_weights(task.normalizer, state["scaling"])


def _save_pretraining(task: Task, backbone: Algorithm, run: Run) -> None:
    save_state(run.pretraining, {"loss": backbone.loss.state_dict(), "scaling": task.normalizer.state_dict()})


def _load_widened_pretraining(task: Task, backbone: Algorithm, pretrained: Run, objects: RuntimeObjects) -> None:
    """A repetition runs before the run directory exists, whose `config.json` lacks the settings of `pretrained`."""
    _load_pretraining(task, backbone, pretrained)
    with TemporaryDirectory() as directory:
        repetition = Run(Path(directory))
        if (widened := plan_widened_pretraining(task, pretrained, objects, repetition.path)) is None:
            return
        try:
            run_training(repetition, _plan_training(repetition, widened, _build_backbone(widened)))
        except KeyboardInterrupt:  # whose message offers to resume the temporary directory
            raise KeyboardInterrupt("stopped before the run began; repeat the command") from None
        _load_pretraining(task, backbone, repetition)


def _plan_training(run: Run, task: Task, backbone: Algorithm | None) -> TrainingPlan:
    settings, env = task.config.settings, task.inputs.env

    def write_inputs() -> None:
        save_in_memory_dataset(settings.dataset, task.inputs.dataset, run)
        if backbone is not None and settings.pretrained is not None:
            _save_pretraining(task, backbone, run)

    def iterate_phases(evaluator: Evaluator) -> Generator[Phase]:
        if backbone is not None and not run.pretraining.exists():
            with use_seed(derive_seed(settings.seed, Stream.PRETRAINING)):
                yield _build_pretraining_phase(task, backbone)
            if evaluator.best_pretraining is not None:
                load_weights(backbone.loss, evaluator.best_pretraining)
            _save_pretraining(task, backbone, run)
            gc.collect()  # a trainer and its hooks form a reference cycle that holds a copy of the dataset
        if env is not None:
            seed = derive_seed(settings.seed, Stream.FINETUNING)
            with closing(BatchedEnv.create(env, settings.envs)) as batched_env, use_seed(seed):
                yield from _iterate_online_phases(task, backbone, env, batched_env)

    title = f"{settings.method} from {settings.backbone}" if env else settings.backbone
    return TrainingPlan(task.config, env, title if backbone else settings.method, iterate_phases, write_inputs)


def _build_pretraining_phase(task: Task, backbone: Algorithm) -> Phase:
    settings, updates = task.config.settings, backbone.build_pretraining_updates()
    builder = _create_phase_builder(task, backbone, capacity=1)
    return replace(
        builder.build_offline_phase("pretrain", updates),
        eval_every=settings.pretrain_eval_every,
        keep_best="module" if settings.pretrain_keep == "best" else None,
        compute_metrics=lambda: {**_compute_diagnostics(builder), **backbone.compute_metrics()},
    )


def _iterate_online_phases(
    task: Task, backbone: Algorithm | None, env: EnvConfig, batched_env: BatchedEnv
) -> Iterator[Phase]:
    settings, algorithm = task.config.settings, task.build_algorithm("online")
    if backbone is not None:
        algorithm.load_pretrained_weights(backbone)
    builder = _create_phase_builder(task, algorithm, capacity=settings.steps + settings.envs)
    source = builder.create_source(StepCollector(batched_env, settings.seed, task.config.spaces))
    seed = derive_seed(settings.seed, Stream.EVALUATION, 0)
    references = {} if env.physical else {"random": create_random_policy(env, seed)}
    return builder.iterate_online_phases(source, settings.steps, references, partial(_compute_diagnostics, builder))


def _create_phase_builder(task: Task, algorithm: Algorithm, capacity: int) -> PhaseBuilder:
    buffer = algorithm.build_buffer(task.inputs.transitions, capacity)
    policy = PolicyModule(algorithm.get_acting_actor(), task.normalizer)
    return PhaseBuilder(algorithm, buffer, task.config.settings, policy, ActorPolicy(policy, task.config.spaces))


def _compute_diagnostics(builder: PhaseBuilder) -> Metrics:
    algorithm, act = builder.algorithm, builder.policy.actor.act
    return compute_diagnostics(builder.buffer, act, algorithm.compute_mean_q, algorithm.config.gamma)
