"""Jump-start RL (Uchendu et al., 2023): the base rolls in each episode, for a decreasing time, and SAC continues."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_suf.data import MixedReplayBuffer
from torchrl_suf.methods.config import Count, NonNegative, ResidualConfig, StepCount
from torchrl_suf.methods.residual_adapters import RollInAdapter
from torchrl_suf.methods.sac import SAC, SACConfig
from torchrl_suf.networks.actors import Actor


class JSRLConfig(SACConfig, ResidualConfig):
    warmup_steps: int = 20_000
    bound: tuple[float, ...] | None = (2.0,)  # reaches from any action to any other
    horizon: int | None = 0
    steps_per_score: StepCount = 10_000
    score_window: Count = 5  # scores in the moving average
    score_tolerance: NonNegative = 0.05  # the relative drop from the best average at which a stage still advances
    stage_steps: StepCount = 10  # by which each stage shortens the roll-in


class RollInPolicy(nn.Module):
    """After `guided` steps of an episode, gives the residual that turns the base's action into the learner's."""

    guided: Tensor
    bound: Tensor

    def __init__(self, learner: Actor, bound: Tensor) -> None:
        super().__init__()
        self.learner = learner
        self.register_buffer("guided", bound.new_tensor(torch.inf))
        self.register_buffer("bound", bound.where(bound > 0, 1), persistent=False)

    def act(self, observation: Tensor, explore: bool) -> Tensor:
        state, step, base_action = observation.tensor_split([-len(self.bound) - 1, -len(self.bound)], dim=-1)
        return (step >= self.guided) * (self.learner.act(state, explore) - base_action) / self.bound


class JSRL(SAC):
    config_class = JSRLConfig
    config: JSRLConfig

    def __init__(self, adapter: RollInAdapter) -> None:
        super().__init__(adapter)
        self._policy = RollInPolicy(self.actor, adapter.bound)
        self.loss.register_buffer("guided", self._policy.guided)
        self.loss.register_buffer("scores", adapter.bound.new_full([self.config.score_window], torch.nan))
        self.loss.register_buffer("best_score", adapter.bound.new_tensor(-torch.inf))

    def get_acting_actor(self) -> RollInPolicy:
        return self._policy

    def observe_frames(self, buffer: MixedReplayBuffer, previous_count: int, count: int) -> None:
        config, loss = self.config, self.loss
        before, after = ((frames - config.warmup_steps) // config.steps_per_score for frames in (previous_count, count))
        if previous_count <= config.warmup_steps < count:
            loss.guided.fill_(_compute_mean_episode_length(buffer[:]))
        elif previous_count > config.warmup_steps and after > before:
            latest = buffer[max(0, len(buffer) - config.steps_per_score) :]["next"]
            score = latest["reward"].sum() / latest["done"].sum().clamp(min=1)
            average = loss.scores.copy_(torch.cat([loss.scores[1:], score[None]])).nanmean()
            best = loss.best_score.clamp_(min=average)
            if average >= best - config.score_tolerance * best.abs():
                loss.guided.sub_(config.stage_steps).clamp_(min=0)

    def compute_metrics(self) -> dict[str, float]:
        guided = {"guided_steps": self.loss.guided.item()} if self.loss.guided.isfinite() else {}
        return guided | super().compute_metrics()


def _compute_mean_episode_length(rows: TensorDictBase) -> Tensor:
    """Of the terminated episodes if there are any, or else of the finished ones, or else of all."""
    lengths = rows["episode"].bincount().float()
    for is_last in (rows["next", "terminated"], rows["next", "done"]):
        if is_last.any():
            return lengths[rows["episode"][is_last.flatten()]].mean()
    return lengths.mean()
