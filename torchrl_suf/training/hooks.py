"""The trainer hooks of a phase, besides its updates and its checkpoints."""

import math
import sys
from dataclasses import dataclass

from tensordict import TensorDictBase
from torchrl.trainers import Trainer, TrainerHookBase
from tqdm import tqdm

from torchrl_suf.collectors.step_collector import ActionFunction
from torchrl_suf.core.signals import is_stop_requested, raise_if_stop_requested, set_signals_deferred
from torchrl_suf.training.checkpoints import CheckpointHook, crosses_interval
from torchrl_suf.training.evaluator import Evaluator
from torchrl_suf.training.phase import OnlinePhase, Phase


@dataclass
class PhaseHook[PhaseT: Phase](TrainerHookBase):
    phase: PhaseT
    evaluator: Evaluator


@dataclass
class GuardHook(PhaseHook[Phase]):
    """After each round of updates, records its duration and stops on divergence, a collection failure or a signal."""

    checkpoints: CheckpointHook

    def register(self, trainer: Trainer, name: str = "guard") -> None:
        self._compile_seconds = self.phase.hook.compile_seconds
        trainer.register_op("post_steps", self._check_updates)

    def _check_updates(self) -> None:
        set_signals_deferred(True)
        phase, hook = self.phase, self.phase.hook
        compile_seconds, self._compile_seconds = hook.compile_seconds - self._compile_seconds, hook.compile_seconds
        self.evaluator.history.record_duration(phase.activity, compile_seconds)
        # SIGINT also kills the compiler, and the updates that then ran uncompiled have rounded differently.
        self.checkpoints.is_reproducible = not (is_stop_requested() and compile_seconds > 0 and hook.fell_back)
        for name, loss in hook.losses.items():
            if not math.isfinite(loss):
                raise phase.create_divergence_error(f"the {name} loss is {float(loss)}")
        if isinstance(phase, OnlinePhase) and phase.source.failure is not None:
            raise phase.source.failure
        raise_if_stop_requested()


class EvaluationHook(PhaseHook[Phase]):
    """Evaluates at the start of an online phase, every `eval_interval` steps, and at the end."""

    def register(self, trainer: Trainer, name: str = "evaluation") -> None:
        trainer.register_op("post_steps", self.evaluate_if_due)
        trainer.register_op("post_steps", self.evaluator.require_success_key)

    def evaluate_if_due(self) -> bool:
        phase, evaluator = self.phase, self.evaluator
        latest_step, is_finished = evaluator.history.get_latest_step(phase.name), phase.step >= phase.total_steps
        is_due = crosses_interval(phase.eval_interval, latest_step or 0, phase.step)
        is_due |= is_finished and latest_step != phase.step and (isinstance(phase, OnlinePhase) or phase.step > 0)
        if isinstance(phase, OnlinePhase) and latest_step is None:
            if not (is_finished or evaluator.runs_episodes) and evaluator.best.is_initial_policy_collecting(phase):
                return False  # the first row is the mean of all collecting episodes of the starting policy
            is_due |= evaluator.runs_episodes or phase.step > 0
        if is_due:
            evaluator.evaluate(phase)
        return is_due


class SelectionHook(PhaseHook[OnlinePhase]):
    """Selects the best policy from the collecting episodes, if the run has no evaluation episodes."""

    def register(self, trainer: Trainer, name: str = "selection") -> None:
        trainer.register_op("batch_process", self._record_episodes)

    def _record_episodes(self, batch: TensorDictBase) -> TensorDictBase:
        source, evaluator = self.phase.source, self.evaluator
        if source.finished_episodes:
            evaluator.record_success_keys(source.finished_episodes, source.collector.batched_env)
        if not evaluator.runs_episodes:
            evaluator.best.update_from_batch(self.phase, batch)
        return batch


class FrameHook(PhaseHook[OnlinePhase]):
    """Reports each stored batch to the algorithm, before its updates."""

    def register(self, trainer: Trainer, name: str = "frames") -> None:
        trainer.register_op("batch_process", self._report_batch)

    def _report_batch(self, batch: TensorDictBase) -> TensorDictBase:
        hook = self.phase.hook
        self.phase.algorithm.observe_frames(hook.replay_buffer, hook.env_steps, hook.env_steps + len(batch))
        return batch


@dataclass
class PhysicalHook(PhaseHook[OnlinePhase]):
    """Saves each episode of a physical system before its updates, and prepares the next episode."""

    checkpoints: CheckpointHook
    _start_policy: ActionFunction | None = None

    def register(self, trainer: Trainer, name: str = "physical") -> None:
        trainer.register_op("setup", self._prepare_episode)
        trainer.register_op("batch_process", self._save_episode)
        trainer.register_op("post_steps", self._prepare_episode)

    def _save_episode(self, batch: TensorDictBase) -> TensorDictBase:
        """From here a fault or a signal closes the system at once, and `resume` runs the pending updates."""
        if self.phase.source.failure is not None:
            raise self.phase.source.failure
        self.evaluator.run.release_space()
        self.checkpoints.save()
        set_signals_deferred(False)
        raise_if_stop_requested()
        return batch

    def _prepare_episode(self) -> None:
        """Reserves the disk space to save the next episode, and chooses the policy that runs it."""
        phase, best, run = self.phase, self.evaluator.best, self.evaluator.run
        if phase.step < phase.total_steps:
            run.reserve_space(run.checkpoint.stat().st_size + 2 * self.checkpoints.collected.max_file_bytes)
            if needs_start := not self.evaluator.runs_episodes and best.needs_baseline_episodes(phase):
                self._start_policy = self._start_policy or best.copy_initial_policy(phase)
            phase.source.substitute = self._start_policy if needs_start else None


class ProgressHook(PhaseHook[Phase]):
    """Shows the phase's steps and its latest scores."""

    def register(self, trainer: Trainer, name: str = "progress") -> None:
        self._bar = tqdm(
            desc=self.phase.name,
            total=self.phase.total_steps,
            initial=self.phase.step,
            unit="step",
            postfix=self._format_scores(),
            disable=not self.evaluator.settings.progress,
            mininterval=0.5 if sys.stderr.isatty() else 30,  # a log file keeps every redraw
            maxinterval=60,
        )
        trainer.register_op("post_steps", self._update_bar)
        trainer.register_op("shutdown", self._bar.close)

    def _update_bar(self) -> None:
        self._bar.set_postfix_str(self._format_scores(), refresh=False)
        self._bar.update(min(self.phase.step, self.phase.total_steps) - self._bar.n)

    def _format_scores(self) -> str:
        rows, formats = self.evaluator.history.rows, {"return": ".1f", "success": ".0%"}
        row = rows[-1] if rows else {}
        return ", ".join(f"{name}={row[name]:{spec}}" for name, spec in formats.items() if name in row)
