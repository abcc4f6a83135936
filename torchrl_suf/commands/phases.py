"""Builds the phases of an `Algorithm`, for both `finetune` and `decorate`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from torchrl_suf.collectors.sources import OnlineSource
from torchrl_suf.collectors.step_collector import Collector
from torchrl_suf.config.settings import DecorateSettings, FinetuneSettings
from torchrl_suf.data import MixedReplayBuffer
from torchrl_suf.methods import Algorithm
from torchrl_suf.policies.modules import PolicyModule
from torchrl_suf.simulation.episodes import Agent
from torchrl_suf.trainers import Update, UpdateRatioHook
from torchrl_suf.training.phase import Metrics, OnlinePhase, Phase


@dataclass
class PhaseBuilder:
    algorithm: Algorithm
    buffer: MixedReplayBuffer
    settings: FinetuneSettings | DecorateSettings
    policy: PolicyModule
    agent: Agent

    def build_offline_phase(self, name: Literal["pretrain", "prepare"], updates: dict[str, Update]) -> Phase:
        """A phase of `pretrain_steps` steps, which is evaluated at its end."""
        step_count = self.algorithm.config.pretrain_steps
        return Phase(
            name=name,
            module=self.algorithm.checkpoint_module,
            policy=self.policy,
            agent=self.agent,
            hook=UpdateRatioHook(updates, self.buffer, compile=self.settings.compile),
            total_steps=step_count,
            eval_every=step_count,
        )

    def create_source(self, collector: Collector) -> OnlineSource:
        """The source of the online phase, which acts with the algorithm's explorer."""
        source: OnlineSource = OnlineSource(
            collector=collector,
            act=self.algorithm.build_explorer(lambda: source.frames),
            frames_per_batch=self.algorithm.config.update_every,
            whole_episodes=self.settings.physical,
        )
        return source

    def iterate_online_phases(
        self, source: OnlineSource, total_steps: int, references: dict[str, Agent], get_metrics: Callable[[], Metrics]
    ) -> Iterator[Phase]:
        """The algorithm's preparation phase, if it has one, and its online phase."""
        algorithm, settings = self.algorithm, self.settings
        updates, warmup_steps = algorithm.build_online_updates(), algorithm.config.warmup_steps
        if algorithm.config.pretrain_steps and (preparation := algorithm.build_preparation_updates()):
            yield self.build_offline_phase("prepare", preparation)
        yield OnlinePhase(
            name="online",
            module=algorithm.checkpoint_module,
            policy=self.policy,
            agent=self.agent,
            hook=UpdateRatioHook(updates, self.buffer, warmup_steps=warmup_steps, compile=settings.compile),
            total_steps=total_steps,
            eval_every=settings.eval_every,
            early_eval_every=getattr(settings, "early_eval_every", None),
            compute_metrics=lambda: {**get_metrics(), **algorithm.compute_metrics()},
            source=source,
            algorithm=algorithm,
            references=references,
        )
