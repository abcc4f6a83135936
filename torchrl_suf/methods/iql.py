"""Implicit Q-learning (Kostrikov, Nair and Levine, 2021)."""

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import IQLLoss

from torchrl_suf.config.settings import FinetuneSettings
from torchrl_suf.methods.algorithm import Algorithm
from torchrl_suf.methods.config import AlgorithmConfig, Fraction, Positive
from torchrl_suf.networks.builder import wrap_actor


class IQLConfig(AlgorithmConfig):
    iql_expectile: Fraction = FinetuneSettings.iql_expectile
    iql_beta: Positive = FinetuneSettings.iql_beta


class IQL(Algorithm):
    config_class = IQLConfig
    unused_fields = ("exploration_std", "actor_tau_scale")
    config: IQLConfig

    def build_loss(self) -> IQLLoss:
        return self.build_iql_loss(IQLLoss, self.config.iql_beta)

    def build_iql_loss[Loss: IQLLoss](self, loss_class: type[Loss], beta: float) -> Loss:
        return loss_class(
            wrap_actor(self.actor),
            self.adapter.build_critics(),
            self.adapter.build_value(),
            num_qvalue_nets=self.config.critics,
            loss_function="l2",
            expectile=self.config.iql_expectile,
            temperature=beta,
        )

    def critic_loss(self, batch: TensorDictBase) -> Tensor:
        return self.loss.qvalue_loss(batch)[0] + self.loss.value_loss(batch)[0]
