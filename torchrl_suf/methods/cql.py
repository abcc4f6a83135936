"""Conservative Q-learning (Kumar et al., 2020). TorchRL's `CQLLoss` takes neither a lower bound nor a third critic."""

import math
from typing import Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_suf.config.settings import FinetuneSettings
from torchrl_suf.data import MixedReplayBuffer
from torchrl_suf.methods.algorithm import Algorithm
from torchrl_suf.methods.config import Count, NonNegative
from torchrl_suf.methods.critics import q_values, sample_critic_pair
from torchrl_suf.methods.ensemble_sac import EnsembleSAC, EnsembleSACConfig
from torchrl_suf.methods.sac import sample_actions


class CQLConfig(EnsembleSACConfig):
    target_entropy_per_dimension: float = -1.0
    backup_entropy: bool = False
    critic_reduction: Literal["mean", "min"] = "min"
    cql_weight: NonNegative = FinetuneSettings.cql_weight
    cql_samples: Count = FinetuneSettings.cql_samples
    cql_units: Literal["raw", "scaled"] = FinetuneSettings.cql_units
    reward_scale: float | None = None


class CQL(EnsembleSAC):
    config_class = CQLConfig
    config: CQLConfig
    reward_unit = 1.0  # the factor from the rewards that `cql_weight` refers to, to those in a batch

    def critic_loss(self, batch: TensorDictBase) -> Tensor:
        return super().critic_loss(batch) + self.config.cql_weight * self.compute_penalty(batch)

    def compute_penalty(self, batch: TensorDictBase) -> Tensor:
        lower_bound = self.get_lower_bound(batch)
        return compute_conservative_gap(self, batch, self.config.cql_samples, lower_bound, self.reward_unit)

    def get_lower_bound(self, batch: TensorDictBase) -> Tensor | None:
        return None

    def fit_dataset_statistics(self, buffer: MixedReplayBuffer) -> None:
        normalizer = self.adapter.normalizer
        if normalizer and self.config.cql_units == "raw" and self.config.reward_scale is None:
            self.reward_unit = normalizer.reward_scale.item()


def compute_conservative_gap(
    algorithm: Algorithm, batch: TensorDictBase, sample_count: int, lower_bound: Tensor | None, unit: float = 1.0
) -> Tensor:
    """The log-sum-exp of Q minus Q of the batch's actions, summed over two critics.

    Q of the policy's actions is clamped below at `lower_bound`. The log-sum-exp is taken of `Q / unit`, and the result
    is multiplied by `unit ** 2`, as the squared Bellman error is when the rewards are multiplied by `unit`.
    """
    action, loss = batch["action"], algorithm.loss
    with torch.no_grad():
        uniform = action.new_empty(sample_count, *action.shape).uniform_(-1, 1)
        current, current_log_prob = sample_actions(algorithm.actor, batch["observation"], sample_count)
        following, next_log_prob = sample_actions(algorithm.actor, batch["next", "observation"], sample_count)
    candidates = torch.cat([action[None], uniform, current, following])
    values = q_values(loss, batch, candidates, sample_critic_pair(loss, loss.qvalue_network_params)) / unit
    batch_q, uniform_q, policy_q = values.split([1, sample_count, 2 * sample_count], dim=1)
    policy_q = policy_q if lower_bound is None else policy_q.maximum(lower_bound / unit)
    weighted = [uniform_q - action.shape[-1] * math.log(0.5), policy_q - torch.cat([current_log_prob, next_log_prob])]
    return unit**2 * (torch.cat(weighted, dim=1).logsumexp(1) - batch_q[:, 0]).mean(1).sum()
