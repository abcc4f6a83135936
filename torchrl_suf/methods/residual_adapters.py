"""The action adapters of `decorate`: the actor's output, times `bound`, is added to the base's action."""

import math
from typing import ClassVar, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_suf.core.spaces import Spaces
from torchrl_suf.data.normalizer import Normalizer
from torchrl_suf.data.transitions import create_empty_transitions
from torchrl_suf.errors import InputError
from torchrl_suf.methods.action_adapter import ActionAdapter, Weights, initialize_head
from torchrl_suf.methods.config import ResidualConfig, TunedBaseConfig
from torchrl_suf.methods.tunable_base import BaseNetwork
from torchrl_suf.networks.actors import Actor, DeterministicActor, GaussianActor, GaussianHead, ResidualActor
from torchrl_suf.networks.residual_mlp import ResidualMLP
from torchrl_suf.policies.residual_inputs import InputMode

MAX_TANH_OUTPUT = 0.999


class ResidualSizes(NamedTuple):
    inputs: int  # the width of the state; the names are keys of `config.json`
    chunk_length: int


class ResidualAdapter(ActionAdapter):
    """A residual at each step. The policy reads the state and the base's action; the critics also the residual.

    Attributes:
        bound: For each output of the actor, the residual at an output of 1, in units of half the action range.
        base: The base as a differentiable network, if `input_mode` is `"history"`.
    """

    config_class = ResidualConfig
    has_fp32_input_layer = True  # bf16 would round a small residual out of the summed action
    start_policy_explores = False
    input_mode: ClassVar[InputMode] = "step"

    config: ResidualConfig

    def __init__(
        self,
        config: ResidualConfig,
        sizes: ResidualSizes,
        bound: Tensor,
        base: BaseNetwork | None = None,
        hidden_dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(config, hidden_dtype, device)
        self.state_size, self.base = sizes.inputs, base
        self.bound = bound.repeat(sizes.chunk_length if self.input_mode in ("chunk", "history") else 1).to(device)
        self.action_size = len(self.bound)
        added_size = {"step": self.action_size, "timed step": self.action_size + 1}.get(self.input_mode, 0)
        self.input_size = self.state_size * (1 if base is None else base.history) + added_size

    def build_actor(self, actor_class: type[Actor]) -> Actor:
        """An actor whose initial residual is zero, or nearly zero if it is Gaussian."""
        input_size = self.create_empty_transitions()["observation"].shape[-1]
        network = self.build_network("actor", input_size, actor_class.outputs_per_action * self.action_size)
        if not issubclass(actor_class, DeterministicActor):
            return ResidualActor(initialize_head(network, self.config.actor_head_gain, self.action_size))
        actor = actor_class(network, self.config.exploration_std).to(self.device)
        actor.load_state_dict(self.get_starting_weights(actor.state_dict()))
        return actor

    def build_critic_network(self, input_size: int) -> nn.Module:
        config = self.config
        if not config.critic_blocks:
            return super().build_critic_network(input_size)
        sizes = (input_size, 1, config.critic_width, config.critic_blocks)
        return ResidualMLP(*sizes, self.hidden_dtype, config.layer_norm != "none").to(self.device)

    def build_normalizer(self) -> Normalizer:
        """The identity on the policy's inputs and outputs, until it is fitted."""
        ones = [1.0] * self.action_size
        spaces = Spaces([self.input_size], [self.action_size], "float32", [-1.0] * self.action_size, ones)
        return Normalizer(spaces).to(self.device)

    def get_state(self, observation: Tensor) -> Tensor:
        return observation[..., : self.state_size]

    def create_empty_transitions(self) -> TensorDictBase:
        chunk = {"base_action": self.action_size} if self.input_mode == "chunk" else {}
        decisions = create_empty_transitions(self.action_size, observation=self.input_size, **chunk)
        return self.convert_decisions(decisions.set(("next", "success"), decisions["next", "done"]))

    def convert_decisions(self, decisions: TensorDictBase) -> TensorDictBase:
        """From collected or demonstrated decisions to the transitions that the run stores."""
        config, transitions = self.config, decisions.copy()
        if config.reward == "success":
            success, terminated = transitions["next", "success"], transitions["next", "terminated"]
            reward = success.float()
            if config.success_reward == "step_penalty":  # a failure pays it forever, or failing early would be optimal
                reward = reward - 1 - (terminated & ~success) * config.gamma / (1 - config.gamma)
            transitions["next", "reward"] = reward
        return transitions

    def get_starting_weights(self, weights: Weights) -> Weights:
        return {name: torch.zeros_like(values) if ".head." in name else values for name, values in weights.items()}

    @property
    def is_warmup_on_start_policy(self) -> bool:
        """Uniform residuals are rarely applied while the exploration schedule is still rising."""
        config = self.config
        return config.warmup_action != "uniform" or (config.horizon or 0) > config.warmup_steps


class ClippedSumAdapter(ResidualAdapter):
    """A residual at each step. The critics read the state and the executed action."""

    def compute_critic_input(self, *columns: Tensor) -> Tensor:
        observation, residual = columns
        state, base_action = observation.tensor_split([self.state_size], dim=-1)
        return torch.cat([state, (base_action + self.bound * residual).clamp(-1, 1)], dim=-1)


class NarrowedBoundAdapter(ResidualAdapter):
    """A residual at each step, whose bound the normalizer's action range narrows in each action dimension."""

    normalizer: Normalizer

    def compute_critic_input(self, *columns: Tensor) -> Tensor:
        observation, residual = columns
        state, base_action = observation.tensor_split([self.state_size], dim=-1)
        return torch.cat([state, base_action + self.bound * self.normalizer.action_high * residual, residual], dim=-1)


class ChunkAdapter(ResidualAdapter):
    """A residual for each chunk of the base, as in Policy Decorator. The critics read the summed chunk."""

    critic_keys = ("observation", "base_action", "action")
    input_mode = "chunk"

    def compute_critic_input(self, *columns: Tensor) -> Tensor:
        observation, base_action, residual = columns
        return torch.cat([observation, base_action + self.bound * residual], dim=-1)


class RollInAdapter(ResidualAdapter):
    """Stores each step as the state and the executed action, for an actor that replaces the base within an episode."""

    input_mode = "timed step"

    def convert_decisions(self, decisions: TensorDictBase) -> TensorDictBase:
        transitions = super().convert_decisions(decisions)
        base_action = transitions["observation"][..., -self.action_size :]
        for key in ("observation", ("next", "observation")):
            transitions[key] = self.get_state(transitions[key])
        action = base_action + self.bound.to(base_action.device) * transitions["action"]
        return transitions.set("action", action.clamp(-1, 1))


class TunedBaseAdapter(ResidualAdapter):
    """The actor is a trainable copy of the base, and its output is a residual on the midpoint of the action range."""

    config_class = TunedBaseConfig
    input_mode = "history"

    config: TunedBaseConfig
    base: BaseNetwork

    def build_actor(self, actor_class: type[Actor]) -> Actor:
        config = self.config
        if (self.bound <= 1).any():
            raise InputError(f"a tuned base acts over the whole range, so bound must be above 1, not {config.bound}")
        network = _PreTanhNetwork(self.base.create_trainable_copy(config.lora_rank, self.device), self.bound)
        if issubclass(actor_class, DeterministicActor):
            return actor_class(network, config.exploration_std / self.bound.max().item()).to(self.device)
        return GaussianActor(GaussianHead(network, torch.full_like(self.bound, math.log(config.initial_std))))

    def get_state(self, observation: Tensor) -> Tensor:
        return observation[..., -self.state_size :]

    def compute_critic_input(self, *columns: Tensor) -> Tensor:
        observation, action = columns
        return torch.cat([self.get_state(observation), self.bound * action], dim=-1)

    def get_starting_weights(self, weights: Weights) -> Weights:
        return weights


class _PreTanhNetwork(nn.Module):
    _bound: Tensor

    def __init__(self, base: BaseNetwork, bound: Tensor) -> None:
        super().__init__()
        self.base = base
        self.register_buffer("_bound", bound, persistent=False)

    def forward(self, observation: Tensor) -> Tensor:
        return (self.base(observation) / self._bound).clamp(-MAX_TANH_OUTPUT, MAX_TANH_OUTPUT).atanh()
