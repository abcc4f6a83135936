"""How a network's output becomes an action, and so what the actor and the critics read."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.modules import ValueOperator

from torchrl_suf.core.spaces import Spaces
from torchrl_suf.data.normalizer import Normalizer
from torchrl_suf.data.transitions import create_empty_transitions
from torchrl_suf.errors import InputError
from torchrl_suf.methods.config import AlgorithmConfig
from torchrl_suf.networks import Networks
from torchrl_suf.networks.actors import Actor, DeterministicActor
from torchrl_suf.networks.mlp import MLP

Weights = dict[str, Tensor]


class ActionAdapter(ABC):
    """Builds an algorithm's networks for one action parameterization: direct, residual, or through a tuned base.

    Attributes:
        input_size: The width of the policy's input.
        action_size: The width of the actor's output, which lies in [-1, 1].
        normalizer: Applied around the actor by the policy, if there is one.
    """

    config_class: ClassVar[type[AlgorithmConfig]] = AlgorithmConfig
    critic_keys: ClassVar[tuple[str, ...]] = ("observation", "action")  # the arguments of `compute_critic_input`
    has_fp32_input_layer: ClassVar[bool] = False
    start_policy_explores: ClassVar[bool] = True  # when it collects in order to be measured

    input_size: int
    action_size: int
    normalizer: Normalizer | None = None

    def __init__(self, config: AlgorithmConfig, hidden_dtype: torch.dtype, device: torch.device | str) -> None:
        self.config, self.hidden_dtype, self.device = config, hidden_dtype, device

    @abstractmethod
    def build_actor(self, actor_class: type[Actor]) -> Actor: ...

    def build_critics(self) -> list[TensorDictModule]:
        """One module per critic: a loss that is given a single module reinitializes the weights of its copies."""
        layout = self.create_empty_transitions().to(self.device)
        input_size = self.compute_critic_input(*(layout[key] for key in self.critic_keys)).shape[-1]
        networks = (self.build_critic_network(input_size) for _ in range(self.config.critics))
        return [ValueOperator(_Critic(each, self.compute_critic_input), list(self.critic_keys)) for each in networks]

    def build_critic_network(self, input_size: int) -> nn.Module:
        return initialize_head(self.build_network("critic", input_size, 1), self.config.critic_head_gain, 1)

    def build_value(self) -> TensorDictModule:
        return ValueOperator(self.build_network("value", self.input_size, 1), ["observation"])

    def build_network(self, role: str, input_size: int, output_size: int) -> nn.Module:
        config = self.config
        layer_norm = config.layer_norm == "all" or (config.layer_norm == "critics" and role != "actor")
        layer_norm |= config.force_critic_layer_norm and role == "critic"
        network = MLP(input_size, output_size, config.hidden, self.hidden_dtype, self.has_fp32_input_layer, layer_norm)
        return network.to(self.device)

    def compute_critic_input(self, *columns: Tensor) -> Tensor:
        return torch.cat(columns, dim=-1)

    def create_empty_transitions(self) -> TensorDictBase:
        """The layout of the stored transitions."""
        return create_empty_transitions(self.action_size, observation=self.input_size)

    def prepare_transitions(self, transitions: TensorDictBase) -> TensorDictBase:
        """Applied once to each transition, before the replay buffer stores it."""
        return transitions

    def get_starting_weights(self, weights: Weights) -> Weights:
        """From the initial policy's weights, those that act as the pre-trained policy or the base does."""
        return weights

    @property
    def is_warmup_on_start_policy(self) -> bool:
        """Whether the warm-up's episodes measure the starting policy."""
        return True


class DirectAdapter(ActionAdapter):
    """The actor's output is the action. Observations, actions and rewards are normalized before they are stored."""

    normalizer: Normalizer

    def __init__(
        self,
        config: AlgorithmConfig,
        spaces: Spaces,
        normalizer: Normalizer,
        networks: Networks,
        hidden_dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(config, hidden_dtype, device)
        self.input_size, self.action_size = spaces.observation_size, spaces.action_size
        self.normalizer, self._networks = normalizer, networks

    def build_actor(self, actor_class: type[Actor]) -> Actor:
        network = self.build_network("actor", self.input_size, actor_class.outputs_per_action * self.action_size)
        if issubclass(actor_class, DeterministicActor):
            return actor_class(network, self.config.exploration_std).to(self.device)
        return actor_class(network)

    def build_network(self, role: str, input_size: int, output_size: int) -> nn.Module:
        if (factory := getattr(self._networks, role)) is None:
            return super().build_network(role, input_size, output_size)
        if isinstance(factory, nn.Module):
            raise InputError(f"the {role} network must be a factory (input_size, output_size) -> module, not a module")
        network = factory(input_size, output_size).to(self.device)
        with torch.no_grad():
            shape = tuple(network.eval()(torch.zeros(2, input_size, device=self.device)).shape)
        if shape != (2, output_size):
            raise InputError(f"the {role} network must give {output_size} outputs per row, not shape {shape}")
        return network.train()

    def prepare_transitions(self, transitions: TensorDictBase) -> TensorDictBase:
        return self.normalizer(transitions)


class _Critic(nn.Module):
    def __init__(self, network: nn.Module, compute_input: Callable[..., Tensor]) -> None:
        super().__init__()
        self.network, self._compute_input = network, compute_input

    def forward(self, *columns: Tensor) -> Tensor:
        return self.network(self._compute_input(*columns))


def initialize_head(network: nn.Module, gain: float | None, block_size: int) -> nn.Module:
    """Initializes each block of `block_size` outputs of an `MLP` orthogonally, with a bias of zero."""
    if gain is not None and isinstance(network, MLP):
        for weight in network.head.weight.detach().split(block_size):
            nn.init.orthogonal_(weight, gain)
        nn.init.zeros_(network.head.bias)
    return network
