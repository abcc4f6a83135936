"""DIPO (Yang et al., 2023): gradient ascent on Q improves the stored actions, and the diffusion policy clones them."""

from typing import Annotated

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_suf.config.validation import POSITIVE
from torchrl_suf.data import MixedReplayBuffer
from torchrl_suf.errors import InputError
from torchrl_suf.methods.action_adapter import ActionAdapter
from torchrl_suf.methods.config import Count, NonNegative, Positive, TunedBaseConfig
from torchrl_suf.methods.critics import q_values
from torchrl_suf.methods.diffusion import DiffusionPolicy
from torchrl_suf.methods.residual_adapters import TunedBaseAdapter
from torchrl_suf.methods.td3 import TD3, TD3Config
from torchrl_suf.networks.actors import DeterministicActor

ROW_INDEX = "row"


class DIPOConfig(TD3Config, TunedBaseConfig):
    batch_size: int = 256
    max_grad_norm: Annotated[float | None, POSITIVE] = 2.0
    bound: tuple[float, ...] | None = (1.0,)
    exploration_std: NonNegative = 0.0  # the diffusion policy's own sampling explores
    policy_noise: NonNegative = 0.0
    ascent_steps: Count = 20
    ascent_lr: Positive = 0.03
    ascent_norm_per_dimension: Positive = 0.1


class _DiffusionActor(DeterministicActor):
    def forward(self, observation: Tensor, *critic_inputs: Tensor) -> Tensor:
        return self.network(observation)


class _ActionOffsets(nn.Module):
    """The accumulated ascent of each stored action. A checkpoint holds those of the rows stored so far."""

    def __init__(self, offsets: Tensor) -> None:
        super().__init__()
        self.offsets, self.row_count = offsets, 0

    def get_extra_state(self) -> Tensor:
        return self.offsets[: self.row_count]

    def set_extra_state(self, state: Tensor) -> None:
        self.offsets[: len(state)] = state


class DIPO(TD3):
    config_class = DIPOConfig
    config: DIPOConfig
    adapter: TunedBaseAdapter

    @classmethod
    def build_actor(cls, adapter: ActionAdapter) -> _DiffusionActor:
        if not (isinstance(adapter, TunedBaseAdapter) and isinstance(adapter.base.model, DiffusionPolicy)):
            raise InputError("dipo needs a Diffusion Policy from `imitate` as its base, for the denoising loss")
        if (adapter.bound != 1).any():
            raise InputError("dipo takes no bound: the tuned base acts over the whole range")
        network = adapter.base.create_trainable_copy(adapter.config.lora_rank, adapter.device)
        return _DiffusionActor(network, adapter.config.exploration_std).to(adapter.device)

    def build_buffer(self, dataset: TensorDictBase, capacity: int) -> MixedReplayBuffer:
        offsets = self.adapter.bound.new_zeros(len(dataset) + capacity, self.adapter.action_size)
        self.loss.ascents = _ActionOffsets(offsets)
        return super().build_buffer(dataset, capacity)

    def prepare_transitions(self, transitions: TensorDictBase) -> TensorDictBase:
        first = self.loss.ascents.row_count
        self.loss.ascents.row_count += len(transitions)
        return transitions.set(ROW_INDEX, first + torch.arange(len(transitions)))

    def actor_loss(self, batch: TensorDictBase) -> Tensor:
        offsets = self.loss.ascents.offsets
        improved = self._improve_actions(batch, batch["action"] + offsets[batch[ROW_INDEX]])
        offsets[batch[ROW_INDEX]] = improved - batch["action"]
        return self.actor.network.compute_denoising_loss(batch["observation"], improved)

    def _improve_actions(self, batch: TensorDictBase, action: Tensor) -> Tensor:
        config, action = self.config, action.clone()
        max_norm = config.ascent_norm_per_dimension * action.shape[-1]
        mean, square = torch.zeros_like(action), torch.zeros_like(action)
        for step in range(1, config.ascent_steps + 1):
            (gradient,) = torch.autograd.grad(q_values(self.loss, batch, action.requires_grad_()).amin(0).sum(), action)
            gradient = gradient * (max_norm / (gradient.norm() + 1e-6)).clamp(max=1)
            # Adam, written out because `Adam.step` would modify in place the tensors that autograd has recorded.
            mean, square = mean.lerp(gradient, 0.1), square.lerp(gradient.square(), 0.001)
            direction = mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-5)
            action = (action.detach() + config.ascent_lr * direction).clamp(-1, 1)
        return action
