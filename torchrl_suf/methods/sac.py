"""Soft actor-critic (Haarnoja et al., 2018), with a learned temperature."""

from typing import ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import Adam
from torchrl.modules import TanhNormal
from torchrl.objectives import SACLoss

from torchrl_suf.methods.algorithm import Algorithm
from torchrl_suf.methods.config import AlgorithmConfig
from torchrl_suf.networks.builder import wrap_actor
from torchrl_suf.trainers import Update


class SACConfig(AlgorithmConfig):
    target_entropy_per_dimension: float = -1.0
    separate_temperature_update: bool = False  # online, on fresh actions after the actor's update


class SAC(Algorithm):
    """Soft actor-critic on TorchRL's `SACLoss`."""

    config_class = SACConfig
    has_target_actor = False
    unused_fields: ClassVar[tuple[str, ...]] = ("exploration_std", "actor_tau_scale")

    config: SACConfig

    def build_loss(self) -> SACLoss:
        loss = SACLoss(
            wrap_actor(self.actor),
            self.adapter.build_critics(),
            num_qvalue_nets=self.config.critics,
            loss_function="l2",
            alpha_init=self.config.initial_temperature,
            target_entropy=self.config.target_entropy_per_dimension * self.adapter.action_size,
            delay_actor=self.has_target_actor,
        )
        _ = loss.target_entropy  # becomes a buffer on first use, which must precede loading a checkpoint
        return loss

    def critic_loss(self, batch: TensorDictBase) -> Tensor:
        return self.loss.qvalue_v2_loss(batch)[0]

    def actor_loss(self, batch: TensorDictBase) -> Tensor:
        loss, metadata = self.loss.actor_loss(batch)
        if self.config.separate_temperature_update:
            return loss
        return loss + self.loss.alpha_loss(metadata["log_prob"]).mean()

    def temperature_loss(self, batch: TensorDictBase) -> Tensor:
        with torch.no_grad():
            _, log_prob = sample_actions(self.actor, batch["observation"])
        return self.loss.alpha_loss(log_prob).mean()

    def build_actor_optimizer(self, lr_scale: float) -> Adam:
        if not self.config.separate_temperature_update:
            return super().build_actor_optimizer(lr_scale)
        return self.build_optimizer(("actor_network_params",), lr_scale * self.config.actor_lr)

    def build_online_updates(self) -> dict[str, Update]:
        config, updates = self.config, super().build_online_updates()
        if config.separate_temperature_update:
            optimizer = self.build_optimizer(("log_alpha",), config.actor_lr)
            updates["temperature"] = Update(self.temperature_loss, optimizer, config.actor_utd)
        return updates

    def compute_metrics(self) -> dict[str, float]:
        return {"temperature": self.loss.log_alpha.exp().item()}


def sample_actions(actor: nn.Module, observation: Tensor, *sample_shape: int) -> tuple[Tensor, Tensor]:
    """Reparameterized actions of shape `[*sample_shape, batch, action_size]`, and their log-densities."""
    loc, scale = (values.expand(*sample_shape, *values.shape) for values in actor(observation))
    return TanhNormal(loc, scale).rsample_and_log_prob()
