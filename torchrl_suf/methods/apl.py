"""APL (Zheng et al., 2023): each minibatch is either from all data, with the constraint, or recent, without it."""

from typing import Literal

from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.functional import mse_loss

from torchrl_suf.data.samplers import IS_RECENT, MixedSampler, RecentSampler
from torchrl_suf.methods.algorithm import Algorithm
from torchrl_suf.methods.config import AlgorithmConfig, Positive, StepCount
from torchrl_suf.methods.cql import CQL, CQLConfig
from torchrl_suf.methods.td3 import TD3BC, TD3BCConfig


class APLConfig(AlgorithmConfig):
    critic_utd: float = 10.0
    update_every: int = 1000
    recent_rows: StepCount = 20_000
    min_recent_rows: StepCount = 10_000


class APL(Algorithm):
    config: APLConfig

    def build_sampler(self, offline_rows: int, offline_ratio: float) -> MixedSampler:
        config = self.config
        return RecentSampler(
            offline_rows,
            offline_ratio,
            config.recent_rows,
            min_online_rows=config.min_recent_rows,
            block_size=config.batch_size,
        )


class APLOnTD3BCConfig(APLConfig, TD3BCConfig):
    actor_utd: Positive = 5
    delay_critic_targets: bool = True


class APLOnTD3BC(APL, TD3BC):
    config_class = APLOnTD3BCConfig
    config: APLOnTD3BCConfig

    def actor_loss(self, batch: TensorDictBase) -> Tensor:
        action = self.actor(batch["observation"])
        return ~batch[IS_RECENT][0] * mse_loss(action, batch["action"]) - self.compute_normalized_value(batch, action)


class APLOnCQLConfig(APLConfig, CQLConfig):
    actor_utd: Positive = 10
    critics: int = 5
    critic_reduction: Literal["mean", "min"] = "mean"


class APLOnCQL(APL, CQL):
    config_class = APLOnCQLConfig
    config: APLOnCQLConfig

    def compute_penalty(self, batch: TensorDictBase) -> Tensor:
        return ~batch[IS_RECENT][0] * super().compute_penalty(batch)
