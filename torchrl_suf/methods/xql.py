"""Extreme Q-learning (Garg et al., 2023): IQL whose value network learns a soft maximum of Q."""

import torch
from torch import Tensor
from torchrl.objectives import IQLLoss

from torchrl_suf.methods.config import Positive
from torchrl_suf.methods.iql import IQL, IQLConfig


class XQLConfig(IQLConfig):
    gumbel_temperature: Positive = 2.0
    max_exponent: Positive = 7.0


class _XQLLoss(IQLLoss):
    max_exponent: float

    def loss_value_diff(self, diff: Tensor, expectile: float = 0.0) -> Tensor:
        """The Gumbel regression loss exp(z) - z - 1, divided by the batch's largest exp(z)."""
        z = (diff * self.temperature).clamp(max=self.max_exponent)  # `IQLLoss.temperature` is an inverse temperature
        return (z.exp() - z - 1) * torch.exp(-z.detach().amax().clamp(min=-1))


class XQL(IQL):
    config_class = XQLConfig
    config: XQLConfig

    def build_loss(self) -> IQLLoss:
        loss = self.build_iql_loss(_XQLLoss, 1 / self.config.gumbel_temperature)
        loss.max_exponent = self.config.max_exponent
        return loss
