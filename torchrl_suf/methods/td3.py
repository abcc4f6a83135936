"""TD3 (Fujimoto, van Hoof and Meger, 2018), and TD3+BC (Fujimoto and Gu, 2021), which adds behavior cloning."""

from typing import ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule, SoftUpdate, TD3BCLoss, TD3Loss

from torchrl_suf.config.settings import FinetuneSettings
from torchrl_suf.methods.algorithm import Algorithm
from torchrl_suf.methods.config import AlgorithmConfig, NonNegative, Positive
from torchrl_suf.methods.critics import q_values
from torchrl_suf.networks.actors import DeterministicActor
from torchrl_suf.networks.builder import wrap_actor
from torchrl_suf.trainers import Update


class TD3Config(AlgorithmConfig):
    policy_noise: NonNegative = 0.2  # of target policy smoothing
    noise_clip: NonNegative = 0.5


class TD3(Algorithm):
    """TD3 on TorchRL's `TD3Loss`."""

    config_class = TD3Config
    actor_class = DeterministicActor
    unused_fields: ClassVar[tuple[str, ...]] = ("actor_head_gain", "initial_std")

    config: TD3Config

    def build_loss(self) -> LossModule:
        return self.build_td3_loss(TD3Loss)

    def build_td3_loss[Loss: LossModule](self, loss_class: type[Loss], **kwargs: float) -> Loss:
        """Calls `loss_class`, which takes the arguments of `TD3Loss`."""
        config = self.config
        return loss_class(
            actor_network=wrap_actor(self.actor, self.adapter.critic_keys),
            qvalue_network=self.adapter.build_critics(),
            num_qvalue_nets=config.critics,
            bounds=(-1.0, 1.0),
            loss_function="l2",
            **{"policy_noise": config.policy_noise, "noise_clip": config.noise_clip} | kwargs,
        )

    def critic_loss(self, batch: TensorDictBase) -> Tensor:
        return self.loss.value_loss(batch)[0]

    def load_pretrained_weights(self, offline: Algorithm) -> None:
        super().load_pretrained_weights(offline)
        for actor in (self.actor, self.get_acting_actor()):  # whose noise buffers now hold the backbone's value
            actor.get_buffer("noise").fill_(self.config.exploration_std)

    def sample_smoothing_noise(self, action: Tensor) -> Tensor:
        return (self.loss.policy_noise * torch.randn_like(action)).clamp(-self.loss.noise_clip, self.loss.noise_clip)


class TD3BCConfig(TD3Config):
    td3bc_alpha: NonNegative = FinetuneSettings.td3bc_alpha
    pretrain_actor_utd: Positive = 0.5  # actor updates per offline critic update


class TD3BC(TD3):
    config_class = TD3BCConfig
    config: TD3BCConfig

    def build_loss(self) -> LossModule:
        return self.build_td3_loss(TD3BCLoss, alpha=self.config.td3bc_alpha)

    def critic_loss(self, batch: TensorDictBase) -> Tensor:
        return self.loss.qvalue_loss(batch)[0]

    def compute_normalized_value(self, batch: TensorDictBase, action: Tensor) -> Tensor:
        """The term of the actor's objective that behavior cloning is weighed against."""
        values = q_values(self.loss, batch, action, self.loss.qvalue_network_params.data[:1])
        return self.config.td3bc_alpha * values.mean() / values.detach().abs().mean()

    def build_pretraining_updates(self) -> dict[str, Update]:
        optimizer = self.build_actor_optimizer(self.config.pretrain_actor_lr_scale)
        targets = SoftUpdate(self.loss, tau=self.config.tau)
        actor_update = self.build_actor_update(optimizer, self.config.pretrain_actor_utd, targets)
        return {"critic": self.build_critic_update(self.critic_loss, 1, None), "actor": actor_update}
