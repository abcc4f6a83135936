"""SAC with any number of critics, two of which give each target. The defaults are REDQ's (Chen et al., 2021)."""

from typing import Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_suf.methods.critics import compute_bellman_error, compute_target_value, q_values
from torchrl_suf.methods.sac import SAC, SACConfig, sample_actions


class EnsembleSACConfig(SACConfig):
    target_entropy_per_dimension: float = -0.5
    backup_entropy: bool = True
    critic_reduction: Literal["mean", "min"] = "mean"  # of the critics in the actor's loss


class EnsembleSAC(SAC):
    config_class = EnsembleSACConfig
    config: EnsembleSACConfig

    def critic_loss(self, batch: TensorDictBase) -> Tensor:
        next_rows = batch["next"]
        with torch.no_grad():
            action, log_prob = sample_actions(self.actor, next_rows["observation"])
            cost = self.compute_policy_cost(next_rows["observation"], log_prob) if self.config.backup_entropy else 0
        return compute_bellman_error(self.loss, batch, compute_target_value(self.loss, next_rows, action) - cost)

    def actor_loss(self, batch: TensorDictBase) -> Tensor:
        action, log_prob = sample_actions(self.actor, batch["observation"])
        values = q_values(self.loss, batch, action)
        value = values.mean(0) if self.config.critic_reduction == "mean" else values.amin(0)
        cost = self.compute_policy_cost(batch["observation"], log_prob)
        return (cost - value + self.loss.alpha_loss(log_prob.detach())).mean()

    def compute_policy_cost(self, observation: Tensor, log_prob: Tensor) -> Tensor:
        """The regularizer that is subtracted from the reward at each step."""
        return self.loss.log_alpha.detach().exp() * log_prob
