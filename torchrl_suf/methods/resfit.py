"""ResFiT (Ankile et al., 2025): TD3 on a residual at each step, with a LayerNorm ensemble and a low actor rate."""

from dataclasses import replace
from typing import Annotated, Literal

from tensordict import TensorDictBase
from torch import Tensor

from torchrl_suf.config.validation import POSITIVE
from torchrl_suf.methods.action_adapter import ActionAdapter
from torchrl_suf.methods.config import Count, Fraction, NonNegative, Positive, ResidualConfig, WarmupAction
from torchrl_suf.methods.critics import compute_bellman_error, compute_target_value, q_values
from torchrl_suf.methods.td3 import TD3, TD3Config
from torchrl_suf.networks.actors import DeterministicActor
from torchrl_suf.networks.views import bind_parameters
from torchrl_suf.trainers import Update


class ResFiTConfig(TD3Config, ResidualConfig):
    hidden: tuple[int, ...] = (1024, 1024)
    critics: int = 10
    layer_norm: Literal["none", "critics", "all"] = "critics"
    batch_size: int = 256
    offline_ratio: float = 0.5
    n_steps: Count = 3
    gamma: float = 0.99
    actor_lr: Positive = 1e-6
    max_grad_norm: Annotated[float | None, POSITIVE] = 1.0
    tau: float = 0.005
    critic_utd: float = 4.0
    actor_utd: Positive = 1.0
    pretrain_steps: int = 10_000  # online updates of the critics alone
    warmup_steps: int = 10_000
    warmup_action: WarmupAction = "uniform"
    bound: tuple[float, ...] | None = (0.2,)  # the range of the warm-up's noise
    horizon: int | None = 0
    success_reward: Literal["step_penalty", "bonus"] = "bonus"
    mean_scale: Fraction = 0.5  # of `bound`, like the next two
    exploration_std: NonNegative = 0.25
    policy_noise: NonNegative = 0.25
    noise_clip: NonNegative = 2.0  # no clipping beyond the action range


class _ScaledActor(DeterministicActor):
    mean_scale = 1.0

    def forward(self, observation: Tensor, *critic_inputs: Tensor) -> Tensor:
        return self.mean_scale * super().forward(observation)


class ResFiT(TD3):
    config_class = ResFiTConfig
    actor_class = _ScaledActor

    config: ResFiTConfig

    def __init__(self, adapter: ActionAdapter) -> None:
        super().__init__(adapter)
        self._target_actor = bind_parameters(self.loss.actor_network, self.loss.target_actor_network_params.data).module
        for actor in (self.actor, self._target_actor):
            actor.mean_scale = self.config.mean_scale

    def build_online_updates(self) -> dict[str, Update]:
        config, updates = self.config, super().build_online_updates()
        first_step = config.warmup_steps + config.pretrain_steps / config.critic_utd
        return updates | {"actor": replace(updates["actor"], rate=lambda step: config.actor_utd * (step >= first_step))}

    def critic_loss(self, batch: TensorDictBase) -> Tensor:
        residual = self._target_actor(batch["next", "observation"]).detach()
        residual = (residual + self.sample_smoothing_noise(residual)).clamp(-1, 1)
        return compute_bellman_error(self.loss, batch, compute_target_value(self.loss, batch["next"], residual))

    def actor_loss(self, batch: TensorDictBase) -> Tensor:
        return -q_values(self.loss, batch, self.actor(batch["observation"])).mean()
