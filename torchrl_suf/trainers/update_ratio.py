"""A trainer hook with a separate update-to-data ratio for each optimizer."""

import logging
from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchrl.data import ReplayBuffer
from torchrl.data.replay_buffers import PrioritizedSampler
from torchrl.objectives.utils import TargetNetUpdater
from torchrl.trainers import ReplayBufferTrainer, Trainer, TrainerHookBase

from torchrl_suf.compilation.flat_batches import FlatBatch
from torchrl_suf.core.private_api import get_trainer_modules, unshare_log_counters
from torchrl_suf.data.replay import MixedReplayBuffer
from torchrl_suf.errors import InputError
from torchrl_suf.trainers.batches import count_batches_per_sample, sample_batches
from torchrl_suf.trainers.compiled_update import CompiledUpdate
from torchrl_suf.trainers.update import Update

logger = logging.getLogger(__name__)

type Stateful = ReplayBuffer | Optimizer | LRScheduler | TargetNetUpdater


class UpdateRatioHook(TrainerHookBase):
    """Stores the batches that a `Trainer` collects, and runs each update at its own rate per environment step.

    The hook replaces the trainer's optimization loop, so build the trainer without an optimizer. Within an environment
    step, updates run in the given order, and a less frequent update reuses the last batches of a more frequent one.

    Args:
        updates: The updates, keyed by the names used in counts and logs.
        replay_buffer: A TorchRL buffer of TensorDicts that has a `batch_size`.
        warmup_steps: Initial environment steps without updates. Raised to the collector's `init_random_frames`.
        compile: Whether to trace and compile the updates. See `modes` for fallbacks.
        device: The device to move batches to. By default they stay on the buffer's device.

    Attributes:
        env_steps: The number of environment steps processed.
        counts: The number of times that each update has run.
        losses: The latest loss of each update.
    """

    def __init__(
        self,
        updates: Mapping[str, Update],
        replay_buffer: ReplayBuffer,
        *,
        warmup_steps: int = 0,
        compile: bool = True,
        device: torch.device | str | None = None,
    ) -> None:
        if not updates:
            raise InputError("UpdateRatioHook needs at least one update")
        if replay_buffer.batch_size is None:
            raise InputError("the replay buffer needs a batch_size")
        self.updates = dict(updates)
        self.replay_buffer = replay_buffer
        self.warmup_steps = warmup_steps
        self.device = device
        self.env_steps = 0
        self.counts = dict.fromkeys(updates, 0)
        self.losses: dict[str, Tensor] = {}
        self._pending_updates = dict.fromkeys(updates, Fraction(0))
        self._processed_frames = 0
        priority_key = _get_priority_key(replay_buffer)
        max_block_length = count_batches_per_sample(replay_buffer)
        self._runners = {
            name: CompiledUpdate(update, priority_key, compile, max_block_length) for name, update in updates.items()
        }
        self._logged_modes: dict[str, str] = {}

    @property
    def modes(self) -> dict[str, str]:
        """The execution mode of each update: `compiled`, `traced` or `eager`, with the reason for any fallback."""
        return {name: runner.mode for name, runner in self._runners.items()}

    @property
    def fell_back(self) -> bool:
        """Whether any update runs uncompiled although `compile` is true."""
        return any(runner.fell_back for runner in self._runners.values())

    @property
    def compile_seconds(self) -> float:
        """The total time spent tracing, compiling and verifying the updates."""
        return sum(runner.compile_seconds for runner in self._runners.values())

    def register(self, trainer: Trainer, name: str = "update_ratio") -> None:
        """Register the hook with `trainer` under `name`, and disable the trainer's own optimization loop."""
        if trainer.optimizer is not None or trainer.optimization_stepper is not None:
            raise InputError("UpdateRatioHook steps the optimizers itself: build the Trainer without one")
        trainer.optim_steps_per_batch = 0
        unshare_log_counters(trainer)
        for runner in self._runners.values():
            runner.add_guard_root(trainer.loss_module)
        trainer.register_module(name, self)
        trainer.register_op("setup", lambda: self._validate_and_sync_trainer(trainer))
        trainer.register_op("batch_process", self._store_batch)
        for stage in ("pre_optim_steps", "post_steps"):  # the first is skipped during `init_random_frames`
            trainer.register_op(stage, lambda: self._process_new_frames(trainer))
        trainer.register_op("post_steps_log", lambda batch: self.get_metrics())

    def advance(self, env_steps: int) -> None:
        """Run the updates that are due for `env_steps` further environment steps. This needs no `Trainer`."""
        plan = [self._plan_env_step() for _ in range(env_steps)]
        valid_names: set[str] = set()  # updates whose guards cannot have failed since their last call
        for name, block in self._iterate_blocks(plan):
            runner = self._runners[name]
            self.losses[name], *priorities = runner(block, skip_guards=name in valid_names)
            self.counts[name] += len(block)
            valid_names = {other for other in valid_names | {name} if not runner.may_invalidate(self.updates[other])}
            if priorities:
                transitions = block[-1].to_tensordict().set(self.replay_buffer.priority_key, priorities[0])
                self.replay_buffer.update_tensordict_priority(transitions)
        self._log_modes()

    def _iterate_blocks(self, plan: list[list[list[str]]]) -> Iterator[tuple[str, list[FlatBatch]]]:
        """Yield the name and the lazily sampled batches of each update block. No block spans two environment steps."""
        batches = sample_batches(self.replay_buffer, sum(map(len, plan)), self.device)
        max_block_length, batch = count_batches_per_sample(self.replay_buffer), None
        for step in plan:
            calls = ((name, name == names[0]) for names in step for name in names)
            for name, group in groupby(calls, key=itemgetter(0)):
                while block_calls := list(islice(group, max_block_length)):
                    block = [batch := next(batches) if is_new or batch is None else batch for _, is_new in block_calls]
                    yield name, block

    def _plan_env_step(self) -> list[list[str]]:
        """Advance one environment step, and return for each of its batches the names of the updates that use it."""
        due = dict.fromkeys(self.updates, 0)
        if self.env_steps >= self.warmup_steps:
            for name, update in self.updates.items():
                pending = self._pending_updates[name] + update.get_rate(self.env_steps)
                due[name], self._pending_updates[name] = divmod(pending, 1)
        self.env_steps += 1
        return [[name for name in due if due[name] >= remaining] for remaining in range(max(due.values()), 0, -1)]

    def _store_batch(self, batch: TensorDictBase) -> TensorDictBase:
        buffer, mask = self.replay_buffer, batch.get(("collector", "mask"), None)
        if batch.is_empty():  # pretraining emits empty batches only to advance the frame count
            return batch
        if mask is not None:
            buffer.extend(batch[mask])
        elif isinstance(buffer, MixedReplayBuffer) or buffer.storage.ndim > 1:  # these buffers use the batch shape
            buffer.extend(batch)
        else:
            buffer.extend(batch.reshape(-1))
        return batch

    def _process_new_frames(self, trainer: Trainer) -> None:
        new_frames, self._processed_frames = trainer.collected_frames - self._processed_frames, trainer.collected_frames
        if new_frames:
            self.advance(new_frames)

    def _validate_and_sync_trainer(self, trainer: Trainer) -> None:
        self._processed_frames = trainer.collected_frames
        remaining_random_frames = trainer.collector.init_random_frames - trainer.collected_frames
        self.warmup_steps = max(self.warmup_steps, self.env_steps + remaining_random_frames)
        for module in get_trainer_modules(trainer):
            if isinstance(module, ReplayBufferTrainer) and module.replay_buffer is self.replay_buffer:
                raise InputError("UpdateRatioHook fills the replay buffer itself: remove the ReplayBufferTrainer")

    def get_metrics(self) -> dict[str, float]:
        """Return the latest loss and the count of each update, as `NAME_loss` and `NAME_updates`."""
        losses = {f"{name}_loss": loss.item() for name, loss in self.losses.items()}
        return losses | {f"{name}_updates": count for name, count in self.counts.items()}

    def _log_modes(self) -> None:
        modes = self.modes
        if modes != self._logged_modes and all(runner.is_mode_known for runner in self._runners.values()):
            self._logged_modes = modes
            level = logging.WARNING if self.fell_back else logging.INFO
            logger.log(level, "updates: %s", ", ".join(f"{name} {mode}" for name, mode in modes.items()))

    def _get_stateful_components(self, with_buffer: bool) -> dict[str, Stateful]:
        components: dict[str, Stateful] = {"replay_buffer": self.replay_buffer} if with_buffer else {}
        for name, update in self.updates.items():
            components |= {f"{name}_{role}": getattr(update, role) for role in ("optimizer", "scheduler", "targets")}
        return {key: component for key, component in components.items() if component is not None}

    def state_dict(self, with_buffer: bool = True) -> dict[str, Any]:
        """Return the state of the counters, optimizers, schedulers, target updaters and, optionally, the buffer."""
        components = self._get_stateful_components(with_buffer)
        return {key: component.state_dict() for key, component in components.items()} | {
            "env_steps": self.env_steps,
            "counts": dict(self.counts),
            "losses": dict(self.losses),
            "credit": {name: str(pending) for name, pending in self._pending_updates.items()},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the result of `state_dict`. The buffer is restored only if it was saved."""
        for key, component in self._get_stateful_components("replay_buffer" in state_dict).items():
            component.load_state_dict(state_dict[key])
        self.env_steps = state_dict["env_steps"]
        self.counts, self.losses = dict(state_dict["counts"]), dict(state_dict["losses"])
        self._pending_updates = {name: Fraction(pending) for name, pending in state_dict["credit"].items()}


def _get_priority_key(buffer: ReplayBuffer) -> str | None:
    if not isinstance(buffer.sampler, PrioritizedSampler):
        return None
    if not hasattr(buffer, "update_tensordict_priority"):
        raise InputError("a prioritized buffer must be a TensorDictReplayBuffer, whose batches carry their indices")
    return buffer.priority_key
