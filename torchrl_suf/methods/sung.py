"""SUNG (Guo et al., 2023): explore actions of high value and uncertainty, and constrain only uncertain ones."""

from typing import Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.optim import Adam

from torchrl_suf.data.samplers import MixedSampler, RecentSampler
from torchrl_suf.methods.action_adapter import ActionAdapter
from torchrl_suf.methods.algorithm import Algorithm
from torchrl_suf.methods.config import AlgorithmConfig, Count, Fraction, Positive, StepCount
from torchrl_suf.methods.cql import CQL, CQLConfig
from torchrl_suf.methods.td3 import TD3BC, TD3BCConfig
from torchrl_suf.networks.actors import Actor, sample_categorical
from torchrl_suf.networks.vae import VAE
from torchrl_suf.networks.views import get_critics
from torchrl_suf.trainers import Update


class SUNGConfig(AlgorithmConfig):
    offline_ratio: float = 0.1
    recent_rows: StepCount = 20_000
    vae_width: Count = 750
    vae_lr: Positive = 1e-3
    candidate_count: Count = 100
    finalist_count: Count = 10
    finalist_ranking: Literal["value", "uncertainty"] = "value"  # the other score gives the sampling probabilities
    constrained_fraction: Fraction = 0.05  # of a minibatch's rows, and also the weight of their constraint


class OptimisticActor(nn.Module):
    """Keeps the best of the actor's samples by one score, and samples among them by the other."""

    def __init__(self, actor: Actor, critics: nn.ModuleList, vae: VAE, config: SUNGConfig) -> None:
        super().__init__()
        self.actor, self.critics, self.vae, self._config = actor, critics, vae, config

    def act(self, observation: Tensor, explore: bool) -> Tensor:
        config, scores = self._config, (self._compute_value, self.vae)
        rank, weigh = scores if config.finalist_ranking == "value" else scores[::-1]
        states = observation.expand(config.candidate_count, *observation.shape)
        actions = self.actor.act(states, explore=True)
        indices = rank(states, actions).topk(min(config.finalist_count, config.candidate_count), dim=0).indices
        finalists = actions.take_along_dim(indices[..., None], 0)
        choice = sample_categorical(weigh(states[: len(finalists)], finalists))
        return finalists.take_along_dim(choice[None, :, None], 0)[0]

    def _compute_value(self, observation: Tensor, action: Tensor) -> Tensor:
        return torch.stack([critic(observation, action)[..., 0] for critic in self.critics]).amin(0)


class SUNG(Algorithm):
    config: SUNGConfig

    def __init__(self, adapter: ActionAdapter) -> None:
        super().__init__(adapter)
        config, input_size = self.config, adapter.input_size + adapter.action_size
        self.vae = VAE(input_size, 2 * adapter.action_size, config.vae_width, adapter.hidden_dtype).to(adapter.device)
        self.checkpoint_module = nn.ModuleDict({"loss": self.loss, "vae": self.vae})
        self.constrained_rows = max(1, int(config.constrained_fraction * config.batch_size))

    def build_sampler(self, offline_rows: int, offline_ratio: float) -> MixedSampler:
        # With `ramp_length`, a minibatch holds on average no more recent rows than exist.
        return RecentSampler(offline_rows, offline_ratio, self.config.recent_rows, ramp_length=self.config.batch_size)

    def build_preparation_updates(self) -> dict[str, Update]:
        return {"vae": self._build_vae_update(1)}

    def build_online_updates(self) -> dict[str, Update]:
        return super().build_online_updates() | {"vae": self._build_vae_update(self.config.critic_utd)}

    def _build_vae_update(self, rate: float) -> Update:
        return Update(self.vae_loss, Adam(self.vae.parameters(), self.config.vae_lr), rate)

    def vae_loss(self, batch: TensorDictBase) -> Tensor:
        return self.vae(batch["observation"], batch["action"])


class SUNGOnTD3BCConfig(SUNGConfig, TD3BCConfig):
    actor_utd: Positive = 0.5
    delay_critic_targets: bool = True


class SUNGOnTD3BC(SUNG, TD3BC):
    config_class = SUNGOnTD3BCConfig
    config: SUNGOnTD3BCConfig

    def get_exploring_actor(self) -> OptimisticActor:
        return OptimisticActor(self.actor, get_critics(self.loss)[:1], self.vae, self.config)

    def actor_loss(self, batch: TensorDictBase) -> Tensor:
        action = self.actor(batch["observation"])
        with torch.no_grad():
            indices = self.vae(batch["observation"], action).topk(self.constrained_rows).indices
        cloning_loss = mse_loss(action[indices], batch["action"][indices])
        return self.config.constrained_fraction * cloning_loss - self.compute_normalized_value(batch, action)


class SUNGOnCQLConfig(SUNGConfig, CQLConfig):
    finalist_count: Count = 20
    finalist_ranking: Literal["value", "uncertainty"] = "uncertainty"
    constrained_fraction: Fraction = 0.1


class SUNGOnCQL(SUNG, CQL):
    config_class = SUNGOnCQLConfig
    config: SUNGOnCQLConfig

    def get_exploring_actor(self) -> OptimisticActor:
        return OptimisticActor(self.actor, get_critics(self.loss), self.vae, self.config)

    def compute_penalty(self, batch: TensorDictBase) -> Tensor:
        with torch.no_grad():
            indices = sample_categorical(self.vae_loss(batch)[:, None].expand(-1, self.constrained_rows))
        return self.config.constrained_fraction * super().compute_penalty(batch[indices])
