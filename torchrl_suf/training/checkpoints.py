"""The trainer hook that saves a phase's checkpoints and its collected transitions."""

import time

from torchrl.trainers import Trainer, TrainerHookBase

from torchrl_suf.core.storage import StateDict, save_state
from torchrl_suf.data.formats.collected import TransitionLog
from torchrl_suf.training.evaluator import Evaluator
from torchrl_suf.training.phase import OnlinePhase, Phase

CHECKPOINT_INTERVAL_SECONDS = 120
MAX_SAVING_TIME_FRACTION = 0.015


class CheckpointHook(TrainerHookBase):
    """Saves every `checkpoint_every` steps, after a time interval, and after each episode of a physical system."""

    def __init__(self, phase: Phase, evaluator: Evaluator) -> None:
        self.collected = TransitionLog(evaluator.run.collected)
        self.is_reproducible = True  # if not, the previous checkpoint is kept
        self._phase, self._evaluator = phase, evaluator
        self._previous_step = 0
        self._next_save_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS

    def register(self, trainer: Trainer, name: str = "checkpoints") -> None:
        trainer.register_op("post_steps", self._save_if_due)

    def restore(self, stored: StateDict | None) -> None:
        """Loads the phase's state, and refills its replay buffer from the collected transitions."""
        phase = self._phase
        if stored is not None:
            phase.load_state_dict(stored)
        if isinstance(phase, OnlinePhase):
            for rows in self.collected.restore(phase.source.frames):
                phase.hook.replay_buffer.extend(rows)
            if pending_frames := phase.source.frames - phase.hook.env_steps:  # saved before their updates
                phase.hook.advance(pending_frames)
        self._previous_step = phase.step

    def save(self) -> None:
        phase, history, start_time = self._phase, self._evaluator.history, time.monotonic()
        self.collected.save()
        if not self.is_reproducible:
            return
        if not all(weights.isfinite().all() for weights in phase.module.parameters()):
            raise phase.create_divergence_error("the weights hold NaN or infinity")
        modes = phase.hook.modes.items()
        history.update_modes |= {f"{phase.name}_{name}": mode for name, mode in modes if phase.hook.counts[name]}
        if isinstance(phase, OnlinePhase):
            history.add_action_latencies(phase.source.pop_action_latencies())
            history.evaluation_steps += phase.source.pop_replayed_steps()
        save_state(self._evaluator.run.checkpoint, {"phase": phase.state_dict()} | self._evaluator.state_dict(phase))
        now = time.monotonic()
        self._next_save_time = now + max(CHECKPOINT_INTERVAL_SECONDS, (now - start_time) / MAX_SAVING_TIME_FRACTION)

    def _save_if_due(self) -> None:
        phase, settings = self._phase, self._evaluator.settings
        is_due = (settings.physical and isinstance(phase, OnlinePhase)) or time.monotonic() > self._next_save_time
        if is_due or crosses_interval(settings.checkpoint_every, self._previous_step, phase.step):
            self.save()
        self._previous_step = phase.step


def crosses_interval(interval: int | None, previous_step: int, step: int) -> bool:
    return interval is not None and step // interval > previous_step // interval
