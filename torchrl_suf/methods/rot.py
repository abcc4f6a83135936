"""ROT (Haldar et al., 2022): tune the base on the optimal-transport reward, with adaptive behavior cloning."""

from copy import deepcopy

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.distributions import Normal

from torchrl_suf.methods.config import NonNegative
from torchrl_suf.methods.critics import q_values
from torchrl_suf.methods.optimal_transport import OptimalTransportConfig, OptimalTransportDDPG
from torchrl_suf.methods.residual_adapters import TunedBaseAdapter


class ROTConfig(OptimalTransportConfig):
    cloning_weight: NonNegative = 0.03


class ROT(OptimalTransportDDPG):
    config_class = ROTConfig
    config: ROTConfig

    def __init__(self, adapter: TunedBaseAdapter) -> None:
        super().__init__(adapter)
        self._frozen_actor = deepcopy(self.actor).requires_grad_(False)

    def actor_loss(self, batch: TensorDictBase) -> Tensor:
        """Behavior cloning is weighted by the fraction of states in which the frozen base has the higher Q."""
        value = self.compute_policy_value(batch)
        fraction = (q_values(self.loss, batch, self._frozen_actor(batch["observation"])).amin(0) > value).float().mean()
        indices = torch.randint(len(self.demonstrations), batch.shape, device=value.device)
        observation, action = (self.demonstrations[key][indices] for key in ("observation", "action"))
        log_prob = Normal(self.actor(observation), self.actor.noise, validate_args=False).log_prob(action).sum(-1)
        return -(1 - fraction) * value.mean() - self.config.cloning_weight * fraction * log_prob.mean()
