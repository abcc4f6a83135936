"""A base as a network with gradients, for the methods that change its weights."""

import math
from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchrl_suf.bases.adapters import create_adapter
from torchrl_suf.core.seeds import preserve_rng_state
from torchrl_suf.core.spaces import Spaces
from torchrl_suf.errors import InputError, format_exception, import_extra
from torchrl_suf.policies.modules import ActorPolicy, ClonedPolicy
from torchrl_suf.policies.residual_inputs import list_leaves

LORA_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d)


class BaseNetwork(nn.Module):
    """From flat histories of observations to flat chunks, with the action range as [-1, 1].

    With `is_format_1`, the base reads the flat observation by position and keeps its own action range.
    """

    centre: Tensor  # TorchRL stores non-persistent buffers too, so their names are checkpoint keys
    half_range: Tensor
    _example: Tensor

    def __init__(self, base: Any, spaces: Spaces, history: int | None, is_format_1: bool = False) -> None:
        super().__init__()
        if not spaces.is_bounded:
            raise InputError("a method that changes the base's weights needs actions with bounds")
        self._is_builtin = isinstance(base, ActorPolicy | ClonedPolicy)
        if self._is_builtin:
            history, frame = base.as_base[1], [spaces.observation_size]
        else:
            _require_differentiable(base, spaces)
            frame = spaces.observation_shapes  # type: ignore[assignment]
        self.network = deepcopy(base.module if self._is_builtin else base).cpu().eval()
        self._entry_slices: list[slice] | None = None
        self.correction: nn.Linear | None = None
        if self._is_builtin:
            # TorchRL stores every buffer with the tuned weights, and format-1 checkpoints lack this one.
            self.network.scaling.unregister_limit()
        if self._is_builtin and not is_format_1:
            self._entry_slices = _compute_entry_slices(spaces, base.spaces)
            if isinstance(base, ActorPolicy) and not base.spaces.spans_actions(spaces.action_low, spaces.action_high):
                # The actor's tanh confines it to the logged range, whatever its weights.
                self.correction = _build_zero_layer(spaces.observation_size + spaces.action_size, spaces.action_size)
        self.history, self._shape = history or 1, [history, *frame] if history else frame
        actions = spaces.action_range
        self.register_buffer("centre", torch.as_tensor(actions.center).float().flatten(), persistent=False)
        half = torch.as_tensor(actions.half_range).float().flatten()
        self.register_buffer("half_range", half.where(half > 0, 1), persistent=False)
        self.register_buffer("_example", torch.zeros(2, self.history * spaces.observation_size), persistent=False)
        self.chunk_length = self.requires_grad_()._check_gradient().shape[1] // spaces.action_size

    @property
    def model(self) -> Any:
        """The model that `imitate` or `finetune` trained, or `None` for a user's module."""
        return self.network.actor if self._is_builtin else None

    def forward(self, histories: Tensor) -> Tensor:
        observations = histories.unflatten(-1, self._shape)
        if self._is_builtin:  # unclipped, so that an action at a bound keeps its gradient
            observations = self._standardize(observations)
            outputs = self.model.act(observations, explore=False)
            actions = self.network.scaling.denormalize_action(outputs)
            if self.correction is not None:
                actions = actions + self.half_range * self.correction(torch.cat([observations, outputs], dim=-1))
        else:
            actions = create_adapter(self.network).act(observations, batched=True)
        return ((actions.reshape(histories.shape[0], -1, len(self.centre)) - self.centre) / self.half_range).flatten(1)

    def train(self, mode: bool = True) -> Self:
        """Stays in `eval()` mode like the frozen base, so that batch normalization keeps its statistics."""
        return super().train(False)

    def create_trainable_copy(self, lora_rank: int, device: torch.device | str) -> Self:
        """A copy in which only the LoRA weights are trainable, or all weights if `lora_rank` is 0."""
        copy = deepcopy(self)
        if lora_rank:
            peft = import_extra("peft", "LoRA", "baselines")
            adaptable = getattr(self.model, "is_adaptable", lambda name: True)
            layers = [name for name, part in copy.named_modules() if type(part) in LORA_LAYERS and adaptable(name)]
            if not layers:
                raise InputError("the base has no linear or convolutional layer for LoRA: give --lora-rank 0")
            lora_config = peft.LoraConfig(r=lora_rank, lora_alpha=lora_rank, target_modules=layers)
            peft.inject_adapter_in_model(lora_config, copy)
        copy.to(device)._check_gradient()
        return copy

    def compute_denoising_loss(self, histories: Tensor, chunks: Tensor) -> Tensor:
        actions = self.centre + self.half_range * chunks.unflatten(1, (-1, len(self.centre)))
        observations = self._standardize(histories.unflatten(-1, self._shape))
        return self.model.compute_executed_loss(observations, self.network.scaling.normalize_action(actions))

    def _standardize(self, observations: Tensor) -> Tensor:
        if self._entry_slices is not None:
            observations = torch.cat([observations[..., columns] for columns in self._entry_slices], dim=-1)
        return self.network.scaling.normalize_observation(observations)

    def _check_gradient(self) -> Tensor:
        with preserve_rng_state(), torch.enable_grad():
            try:
                chunks = self(self._example)
            except Exception as error:
                where = "" if self._example.is_cpu else f" on {self._example.device}, so give --device cpu"
                cause = f"it fails on a batch of tensors with gradients{where} ({format_exception(error)})"
                raise _create_error(cause) from error
        if not chunks.requires_grad:
            raise _create_error("no gradient leads from its actions to its weights")
        return chunks


def _compute_entry_slices(source: Spaces, target: Spaces) -> list[slice] | None:
    """The columns of a flat `source` observation that hold each entry of `target`. `None` if the orders agree."""
    slices, start = {}, 0
    for path, shape in list_leaves(source.observation_shapes):
        slices[path] = slice(start, start := start + math.prod(shape))
    paths = [path for path, _ in list_leaves(target.observation_shapes)]
    return None if paths == list(slices) else [slices[path] for path in paths]


def _build_zero_layer(input_size: int, output_size: int) -> nn.Linear:
    with preserve_rng_state():
        layer = nn.Linear(input_size, output_size)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _require_differentiable(base: object, spaces: Spaces) -> None:
    if not isinstance(base, nn.Module) or hasattr(base, "predict"):
        raise _create_error(f"it is a {type(base).__name__}, not a torch module or a run of imitate or finetune")
    if create_adapter(base).is_stateful:
        raise _create_error("it has reset(), and so an internal state that the stored transitions lack")
    if isinstance(spaces.observation_shapes, dict):
        raise _create_error("a module of your own can be tuned on Box observations only")


def _create_error(cause: str) -> InputError:
    return InputError(f"this method changes the base's weights, but cannot differentiate the base: {cause}")
