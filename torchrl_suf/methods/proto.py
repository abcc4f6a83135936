"""PROTO (Li et al., 2023): SAC with an annealed KL penalty towards the Polyak average of its policy."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.distributions import Normal, kl_divergence

from torchrl_suf.data.samplers import MixedSampler, PrefilledSampler
from torchrl_suf.methods.action_adapter import ActionAdapter
from torchrl_suf.methods.config import Fraction, NonNegative, StepCount
from torchrl_suf.methods.ensemble_sac import EnsembleSAC, EnsembleSACConfig
from torchrl_suf.networks.views import bind_parameters


class PROTOConfig(EnsembleSACConfig):
    kl_weight: NonNegative = 2.0
    kl_decay: Fraction = 0.9  # the fraction of `kl_weight` that is annealed away over `kl_decay_steps`
    kl_decay_steps: StepCount = 1_000_000
    seed_rows: StepCount = 10_000  # of the dataset, with which the online buffer starts


class PROTO(EnsembleSAC):
    config_class = PROTOConfig
    has_target_actor = True
    unused_fields = ("exploration_std",)

    config: PROTOConfig

    def __init__(self, adapter: ActionAdapter) -> None:
        super().__init__(adapter)
        self.loss.register_buffer("actor_updates", torch.zeros((), dtype=torch.long, device=adapter.device))
        target = bind_parameters(self.loss.actor_network, self.loss.target_actor_network_params.data)
        self._target_actor = target.module[0].module

    def build_sampler(self, offline_rows: int, offline_ratio: float) -> MixedSampler:
        return PrefilledSampler(offline_rows, offline_ratio, self.config.seed_rows)

    def compute_policy_cost(self, observation: Tensor, log_prob: Tensor) -> Tensor:
        config = self.config
        progress = (self.loss.actor_updates / (config.actor_utd * config.kl_decay_steps)).clamp(max=1)
        outputs = (actor(observation) for actor in (self.actor, self._target_actor))
        divergence = kl_divergence(*(Normal(loc, scale, validate_args=False) for loc, scale in outputs)).sum(-1)
        weight = config.kl_weight * (1 - config.kl_decay * progress)
        return super().compute_policy_cost(observation, log_prob) + weight * divergence

    def actor_loss(self, batch: TensorDictBase) -> Tensor:
        self.loss.actor_updates.add_(1)
        return super().actor_loss(batch)
