"""`finetune --method auto`, and the backbone that pre-trains with the same loss.

The critics' action gradient is reliable only near the logged actions. The reach, which is the action step size, is
therefore a fraction of the action RMSE: the distance between the dataset's actions and the policy's.
"""

from dataclasses import replace
from typing import ClassVar, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_suf.data import MixedReplayBuffer
from torchrl_suf.methods.algorithm import Algorithm
from torchrl_suf.methods.config import Count, Fraction, Positive
from torchrl_suf.methods.reach_loss import IMITATION_WEIGHT, ReachLoss
from torchrl_suf.methods.td3 import TD3, TD3Config
from torchrl_suf.networks.actors import DeterministicActor, GaussianMean
from torchrl_suf.trainers import Update

RMSE_SAMPLE_COUNT = 10_000


class ReachTD3(TD3):
    """TD3 with `ReachLoss`, which acts with the Polyak average of its actor."""

    loss: ReachLoss

    def build_loss(self) -> ReachLoss:
        return self.build_td3_loss(ReachLoss, reach=0.0)

    def get_acting_actor(self) -> DeterministicActor:
        return cast(DeterministicActor, self.loss.averaged_actor().module)

    def compute_metrics(self) -> dict[str, float]:
        return {"reach": self.loss.reach.item()}


class ReachConfig(TD3Config):
    n_steps: Count = 5
    force_critic_layer_norm: bool = True
    pretrain_actor_lr_scale: Positive = 10 / 3
    initial_reach: Positive = 0.25  # in action RMSEs
    max_pretraining_reach: Positive = 0.05
    # Below these, weighting by return would discard most of a dataset.
    min_weighted_episodes: Count = 10
    min_effective_fraction: Fraction = 0.1


class Reach(ReachTD3):
    config_class: ClassVar[type[ReachConfig]] = ReachConfig
    config: ReachConfig

    def load_pretrained_weights(self, offline: Algorithm) -> None:
        super().load_pretrained_weights(offline)
        self.loss.reach.copy_(offline.loss.reach)

    def build_pretraining_updates(self) -> dict[str, Update]:
        updates = super().build_pretraining_updates()
        return updates | {"actor": replace(updates["actor"], loss=self._pretraining_loss, targets=self.actor_targets)}

    def _pretraining_loss(self, batch: TensorDictBase) -> Tensor:
        loss, metadata = self.loss.actor_loss(batch)
        reach = self.config.initial_reach * metadata["spread"]
        self.loss.reach.copy_(reach.clamp(max=self.config.max_pretraining_reach))
        return loss

    def prepare_transitions(self, transitions: TensorDictBase) -> TensorDictBase:
        transitions = super().prepare_transitions(transitions)
        return transitions.set(IMITATION_WEIGHT, torch.ones_like(transitions["next", "reward"]))

    def fit_dataset_statistics(self, buffer: MixedReplayBuffer) -> None:
        """Weights each episode in proportion to its return above the dataset's minimum."""
        rows, config = buffer.storage[: buffer.offline_rows], self.config
        episodes, rewards = rows["episode"].cpu(), rows["next", "reward"].flatten().cpu()
        returns = torch.bincount(episodes, rewards.double())
        weights = (returns - returns.min())[episodes, None]
        weights /= weights.mean()
        effective_fraction = 1 / weights.square().mean()  # NaN if all returns are equal
        if len(returns) >= config.min_weighted_episodes and effective_fraction >= config.min_effective_fraction:
            rows[IMITATION_WEIGHT].copy_(weights)


class AutoConfig(ReachConfig):
    critic_utd: float = 2.0
    actor_utd: Positive = 0.5
    actor_ramp_steps: int = 2000
    update_every: int = 10
    actor_lr_scale: Positive = 1 / 3
    critic_tau_scale: Positive = 4.0
    actor_tau_scale: Positive = 0.4
    min_action_rmse: Positive = 0.05
    max_action_rmse: Positive = 0.5
    reach_doubling_ramps: Positive = 1.25  # the doubling time of the reach, in multiples of `actor_ramp_steps`


class Auto(Reach):
    """Online, the exploration noise, the target policy noise and the largest reach all equal the action RMSE."""

    config_class = AutoConfig
    unused_fields = ("exploration_std", "policy_noise")
    config: AutoConfig
    _action_rmse: float

    @property
    def critic_warmup_steps(self) -> int:
        return self.config.actor_ramp_steps

    @torch.no_grad()
    def load_pretrained_weights(self, offline: Algorithm) -> None:
        """The critics of another backbone have no LayerNorm, so only its actor is loaded."""
        if isinstance(offline, Reach):
            super().load_pretrained_weights(offline)
        for actor in (self.actor, self.get_acting_actor()):
            actor.network.load_state_dict(offline.get_acting_actor().get_submodule("network").state_dict())

    @torch.no_grad()
    def fit_dataset_statistics(self, buffer: MixedReplayBuffer) -> None:
        super().fit_dataset_statistics(buffer)
        config = self.config
        rows = buffer[torch.arange(0, buffer.offline_rows, -(-buffer.offline_rows // RMSE_SAMPLE_COUNT))]
        errors = self.get_acting_actor().eval()(rows["observation"]) - rows["action"]
        rmse = (rows[IMITATION_WEIGHT] * errors.square()).mean().sqrt()
        self.loss.policy_noise = self._action_rmse = rmse.clamp(config.min_action_rmse, config.max_action_rmse).item()
        self.loss.reach.fill_(config.initial_reach * self._action_rmse)
        for actor in (self.actor, self.get_acting_actor()):
            actor.noise.fill_(self._action_rmse)

    def actor_loss(self, batch: TensorDictBase) -> Tensor:
        config = self.config
        self.loss.grow(config.reach_doubling_ramps * config.actor_ramp_steps * config.actor_utd, self._action_rmse)
        return super().actor_loss(batch)


class AutoFromGaussian(Auto):
    actor_class = GaussianMean
