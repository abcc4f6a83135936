"""Runs or resumes the phases of any command, each on a stock `Trainer`."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass

from torchrl.trainers import Trainer

from torchrl_suf.collectors.sources import IteratorCollector, iterate_offline_batches
from torchrl_suf.core.private_api import clear_trainer_logs
from torchrl_suf.core.signals import StopRequested, defer_signals, raise_if_stop_requested
from torchrl_suf.core.storage import StateDict
from torchrl_suf.errors import EnvironmentFailure
from torchrl_suf.runs.directory import Config, Run
from torchrl_suf.simulation.env_factory import EnvConfig
from torchrl_suf.training.checkpoints import CheckpointHook
from torchrl_suf.training.evaluator import Evaluator
from torchrl_suf.training.hooks import EvaluationHook, FrameHook, GuardHook, PhysicalHook, ProgressHook, SelectionHook
from torchrl_suf.training.phase import PHASE_ORDER, OnlinePhase, Phase


@dataclass(frozen=True)
class TrainingPlan:
    """What a command trains. Building a plan validates the inputs and writes nothing.

    Attributes:
        config: The content of `config.json`.
        env: The environment, if there is one.
        title: The title of the learning curve.
        iterate_phases: Builds each phase once the previous one has ended, and holds its resources while it runs.
        write_inputs: Copies into a new run directory the inputs that `resume` could not otherwise obtain.
    """

    config: Config
    env: EnvConfig | None
    title: str
    iterate_phases: Callable[[Evaluator], Generator[Phase]]
    write_inputs: Callable[[], None]


def start_training(run: Run, plan: TrainingPlan) -> Run:
    """Creates the run directory, and trains in it."""
    with run.create_directory():
        plan.write_inputs()
        run.write_config(plan.config)
        run_training(run, plan)
    return run


def run_training(run: Run, plan: TrainingPlan) -> None:
    """Runs the phases of `plan` from the checkpoint of `run`, if it has one, and writes the summary."""
    evaluator = Evaluator(run, plan.config, plan.env, plan.title)
    with closing(evaluator), closing(plan.iterate_phases(evaluator)) as phases:
        stored = evaluator.load_checkpoint()
        for phase in phases:
            if stored is None or PHASE_ORDER.index(stored["name"]) <= PHASE_ORDER.index(phase.name):
                _run_phase(phase, evaluator, stored if stored and stored["name"] == phase.name else None)
            del phase  # whose replay buffer must be freed before the next phase builds its own
        evaluator.write_summary()


def _run_phase(phase: Phase, evaluator: Evaluator, stored: StateDict | None) -> None:
    checkpoints = CheckpointHook(phase, evaluator)
    checkpoints.restore(stored)
    evaluator.history.record_duration(phase.activity, phase.hook.compile_seconds)
    is_online = isinstance(phase, OnlinePhase)
    try:
        with defer_signals():
            try:
                # `load_policy` must find a policy as soon as an online phase, or one with no steps, has begun.
                _train(phase, evaluator, checkpoints, must_save=stored is None and (is_online or not phase.total_steps))
            except BaseException as error:
                # These errors leave the networks between two updates, so the checkpoint is consistent.
                is_source_failure = isinstance(phase, OnlinePhase) and error is phase.source.failure
                if is_source_failure or isinstance(error, EnvironmentFailure | StopRequested):
                    checkpoints.save()
                elif not isinstance(error, OSError):
                    checkpoints.collected.save()
                raise
    except KeyboardInterrupt as interruption:
        if not (isinstance(interruption, StopRequested) or (is_online and evaluator.settings.physical)):
            raise
        raise KeyboardInterrupt(f"stopped and saved; go on with: torchrl-suf resume {evaluator.run.path}") from None


def _train(phase: Phase, evaluator: Evaluator, checkpoints: CheckpointHook, must_save: bool) -> None:
    evaluation = EvaluationHook(phase, evaluator)
    if isinstance(phase, OnlinePhase):
        evaluator.best.record_initial_policy(phase)
    if evaluation.evaluate_if_due() or must_save:
        checkpoints.save()
    if phase.step < phase.total_steps:
        raise_if_stop_requested()
        evaluator.require_success_key()
        try:
            _build_trainer(phase, evaluator, evaluation, checkpoints).train()
        finally:
            evaluator.run.release_space()
        checkpoints.save()
    if evaluator.evaluate_best(phase):
        checkpoints.save()


def _build_trainer(
    phase: Phase, evaluator: Evaluator, evaluation: EvaluationHook, checkpoints: CheckpointHook
) -> Trainer:
    if isinstance(phase, OnlinePhase):
        batches = phase.source.iterate_batches(phase.total_steps)
    else:
        batches = iterate_offline_batches(phase.total_steps - phase.step)
    trainer = Trainer(
        collector=IteratorCollector(batches),
        total_frames=phase.total_steps,
        frame_skip=1,
        optim_steps_per_batch=0,
        loss_module=phase.module,
        progress_bar=False,
    )
    trainer.collected_frames = phase.hook.env_steps
    # The operations of each trainer stage run in the order of their registration.
    trainer.register_op("batch_process", checkpoints.collected.add)
    if isinstance(phase, OnlinePhase):
        SelectionHook(phase, evaluator).register(trainer)
    phase.hook.register(trainer)
    for hook in (GuardHook(phase, evaluator, checkpoints), evaluation, checkpoints, ProgressHook(phase, evaluator)):
        hook.register(trainer)
    if isinstance(phase, OnlinePhase):
        FrameHook(phase, evaluator).register(trainer)
        if evaluator.settings.physical:
            PhysicalHook(phase, evaluator, checkpoints).register(trainer)
    trainer.register_op("post_steps", lambda: clear_trainer_logs(trainer))
    return trainer
