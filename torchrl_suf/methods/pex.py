"""PEX (Zhang, Xu and Yu, 2023): the IQL policy is frozen, a new one learns beside it, and Q selects between them."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_suf.data.normalizer import ACTION_LIMIT
from torchrl_suf.methods.action_adapter import ActionAdapter, Weights
from torchrl_suf.methods.algorithm import Algorithm
from torchrl_suf.methods.config import Positive
from torchrl_suf.methods.iql import IQL, IQLConfig
from torchrl_suf.networks.actors import Actor, DeterministicActor, GaussianActor, GaussianHead, sample_categorical
from torchrl_suf.networks.views import get_critics


class PEXConfig(IQLConfig):
    warmup_steps: int = 5000
    inverse_temperature: Positive = 10.0  # of the softmax over the two policies' Q


class ExpandedPolicy(nn.Module):
    is_expanded: Tensor

    def __init__(self, frozen: Actor, new: Actor, critics: nn.ModuleList, inverse_temperature: float) -> None:
        super().__init__()
        self.frozen, self.new, self.critics, self._inverse_temperature = frozen, new, critics, inverse_temperature
        self.register_buffer("is_expanded", next(new.parameters()).new_ones((), dtype=torch.bool))

    def act(self, observation: Tensor, explore: bool) -> Tensor:
        old, new = self.frozen.act(observation, explore=False), self.new.act(observation, explore)
        candidates = observation.expand(2, *observation.shape), torch.stack([old, new])
        values = torch.stack([critic(*candidates) for critic in self.critics]).amin(0)
        choice = sample_categorical(self._inverse_temperature * values) if explore else values.argmax(0)
        return new.where(self.is_expanded & (choice == 1), old)


class PEX(IQL):
    config_class = PEXConfig
    policy_networks = ("actor", "critic", "value")
    start_policy_frames = -1

    config: PEXConfig

    def __init__(self, adapter: ActionAdapter) -> None:
        super().__init__(adapter)
        frozen = adapter.build_actor(self.actor_class).eval()
        self._policy = ExpandedPolicy(frozen, self.actor, get_critics(self.loss), self.config.inverse_temperature)

    @classmethod
    def build_actor(cls, adapter: ActionAdapter) -> GaussianActor:
        """A state-dependent standard deviation would collapse at once while imitating the frozen policy's mode."""
        log_std = torch.zeros(adapter.action_size, device=adapter.device)
        return GaussianActor(GaussianHead(adapter.build_actor(DeterministicActor).network, log_std))

    @classmethod
    def build_inference_actor(cls, adapter: ActionAdapter) -> ExpandedPolicy:
        return cls(adapter).get_acting_actor()

    def get_acting_actor(self) -> ExpandedPolicy:
        return self._policy

    def load_pretrained_weights(self, offline: Algorithm) -> None:
        critics = {name: values for name, values in offline.loss.state_dict().items() if "actor_network" not in name}
        self.loss.load_state_dict(self.loss.state_dict() | critics)
        self._policy.frozen.load_state_dict(offline.actor.state_dict())

    def get_starting_weights(self, weights: Weights) -> Weights:
        return weights | {"actor.is_expanded": torch.tensor(False)}

    def actor_loss(self, batch: TensorDictBase) -> Tensor:
        with torch.no_grad():
            action = self._policy.act(batch["observation"], explore=True).clamp(-ACTION_LIMIT, ACTION_LIMIT)
        return super().actor_loss(batch.copy().set("action", action))
