"""The batches that drive a `Trainer`: collected frames online, and empty frames offline.

TorchRL's collectors call the policy to infer its outputs, and reset as soon as an episode ends. Neither is acceptable
on a physical system.
"""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from tensordict import TensorDict, TensorDictBase

from torchrl_suf.collectors.step_collector import ActionFunction, Collector, Columns
from torchrl_suf.core.arrays import get_array_namespace
from torchrl_suf.core.storage import StateDict
from torchrl_suf.simulation.episodes import EpisodeResult, summarize_results

OFFLINE_STEPS_PER_BATCH = 32


def iterate_offline_batches(step_count: int) -> Iterator[TensorDictBase]:
    """Batches with no entries, whose frames only trigger updates."""
    for start in range(0, step_count, OFFLINE_STEPS_PER_BATCH):
        yield TensorDict(batch_size=[min(OFFLINE_STEPS_PER_BATCH, step_count - start)])


@dataclass(kw_only=True)
class OnlineSource:
    """Groups a collector's frames into batches. The budget counts either frames (transitions) or simulator steps."""

    collector: Collector
    act: ActionFunction
    frames_per_batch: int = 1  # the minimum
    whole_episodes: bool = False  # replaces `frames_per_batch`, so that no update delays an episode
    counts_frames: bool = True
    convert_batch: Callable[[TensorDictBase], TensorDictBase] = TensorDict.copy
    frames: int = 0
    substitute: ActionFunction | None = None  # replaces `act` while it is set
    failure: BaseException | None = None  # the exception that ended the latest batch, and is raised after it
    finished_episodes: Sequence[EpisodeResult] = ()  # those that ended in the latest batch

    def count_steps(self, frames: int) -> int:
        """The part of the budget that has been spent."""
        return frames if self.counts_frames else self.collector.env_steps

    def iterate_batches(self, total_steps: int) -> Iterator[TensorDictBase]:
        while self.count_steps(self.frames) < total_steps:
            parts: list[Columns] = []
            episode_count = len(self.collector.finished)
            try:
                self._collect_into(parts, total_steps)
            except (Exception, KeyboardInterrupt) as error:
                if isinstance(error, KeyboardInterrupt) and not self.whole_episodes:  # `resume` repeats these steps
                    raise
                self.failure = error
                self.collector.discard_episodes()
                if parts:
                    yield self._build_batch(parts, episode_count)
                raise
            if self.whole_episodes:
                self.collector.discard_episodes()
            yield self._build_batch(parts, episode_count)

    def _collect_into(self, parts: list[Columns], total_steps: int) -> None:
        collector, stop_frame, was_gc_enabled = self.collector, self.frames + self.frames_per_batch, gc.isenabled()
        if self.whole_episodes:
            gc.disable()  # a full garbage collection would stall the control loop for 0.1 s
        try:
            while self.count_steps(self.frames) < total_steps:
                parts.append(collector.collect_step(self.substitute or self.act))
                self.frames += len(collector.active_indices)
                if collector.ended.all() if self.whole_episodes else self.frames >= stop_frame:
                    return
        finally:
            if was_gc_enabled:
                gc.enable()

    def _build_batch(self, parts: list[Columns], previous_episode_count: int) -> TensorDictBase:
        self.finished_episodes = self.collector.finished[previous_episode_count:]
        parts[-1]["next", "done"] = self.collector.ended[self.collector.active_indices, None]
        tensors = {
            key: torch.as_tensor(get_array_namespace(first).concatenate([part[key] for part in parts]))
            for key, first in parts[0].items()
        }
        return self.convert_batch(TensorDict(tensors, [len(tensors["action"])]))

    def pop_metrics(self) -> dict[str, float]:
        """The step count, and the scores of the episodes that ended since the previous call."""
        metrics: dict[str, float] = {"env_steps": self.collector.env_steps}
        if finished := self.collector.finished:
            metrics |= {f"collecting_{name}": value for name, value in summarize_results(finished).items()}
            finished.clear()
        return metrics

    def pop_action_latencies(self) -> Counter[float]:
        counts, self.collector.action_latencies = self.collector.action_latencies, Counter()
        return counts

    def pop_replayed_steps(self) -> int:
        count, self.collector.replayed_steps = self.collector.replayed_steps, 0
        return count

    def state_dict(self) -> StateDict:
        return {"frames": self.frames, "lanes": self.collector.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        self.frames = state["frames"]
        self.collector.load_state_dict(state["lanes"])


class IteratorCollector:
    """The part of the collector interface that a `Trainer` uses."""

    init_random_frames = 0

    def __init__(self, batches: Iterator[TensorDictBase]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[TensorDictBase]:
        return self._batches

    def shutdown(self) -> None:
        """The phase owns the environments, and closes them."""
