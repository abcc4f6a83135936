"""A phase: one stretch of offline or online training."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import nn

from torchrl_suf.collectors.sources import OnlineSource
from torchrl_suf.core.storage import StateDict, load_weights
from torchrl_suf.errors import TrainingError
from torchrl_suf.methods import Algorithm
from torchrl_suf.policies.modules import PolicyModule
from torchrl_suf.simulation.episodes import Agent
from torchrl_suf.trainers import UpdateRatioHook

PHASE_ORDER = ("pretrain", "prepare", "online")

type Metrics = dict[str, float] | dict[str, float | list[float]]


@dataclass(kw_only=True)
class Phase:
    """Offline training, in which a step is one round of updates."""

    name: Literal["pretrain", "prepare", "online"]
    module: nn.Module  # holds all trained tensors
    policy: PolicyModule  # what `load_policy` loads
    agent: Agent  # that policy, as it is evaluated
    hook: UpdateRatioHook
    total_steps: int
    eval_every: int
    keep_best: Literal["policy", "module"] | None = None  # what to keep from the best offline evaluation
    compute_metrics: Callable[[], Metrics] = dict

    @property
    def activity(self) -> str:
        """The key of `summary["seconds"]` that counts its time."""
        return "online" if self.name == "online" else "pretrain"

    @property
    def step(self) -> int:
        return self.hook.env_steps

    @property
    def eval_interval(self) -> int:
        return self.eval_every

    def state_dict(self) -> StateDict:
        return {
            "name": self.name,
            "loss": self.module.state_dict(),
            "hook": self.hook.state_dict(with_buffer=False),
            "cpu_random": torch.get_rng_state(),
            "gpu_random": [torch.cuda.get_rng_state(gpu) for gpu in self._list_gpus()],
        }

    def load_state_dict(self, state: StateDict) -> None:
        load_weights(self.module, state["loss"])
        self.hook.load_state_dict(state["hook"])
        torch.set_rng_state(state["cpu_random"])
        for gpu, gpu_state in zip(self._list_gpus(), state["gpu_random"], strict=False):
            torch.cuda.set_rng_state(gpu_state, gpu)

    def create_divergence_error(self, cause: str) -> TrainingError:
        return TrainingError(f"{cause} at {self.name} step {self.step}: training has diverged")

    def _list_gpus(self) -> list[torch.device]:
        device = next(self.policy.parameters()).device
        return [device] if device.type == "cuda" else []


@dataclass(kw_only=True)
class OnlinePhase(Phase):
    """Training on collected frames, in which `source` defines a step."""

    source: OnlineSource
    algorithm: Algorithm
    early_eval_every: int | None = None  # until step `2 * eval_every`
    references: dict[str, Agent] = field(default_factory=dict)  # evaluated once, for comparison

    @property
    def step(self) -> int:
        return self.source.count_steps(self.hook.env_steps)

    @property
    def eval_interval(self) -> int:
        if self.early_eval_every is None or self.step > 2 * self.eval_every:
            return self.eval_every
        return min(self.early_eval_every, self.eval_every)

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"source": self.source.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        self.source.load_state_dict(state["source"])
        super().load_state_dict(state)
