"""Behavior cloning: the interface of its models, and the MLP."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler

from torchrl_suf.config.settings import ImitateSettings
from torchrl_suf.core.spaces import Spaces
from torchrl_suf.networks.mlp import MLP


class ModelSize(NamedTuple):
    steps: int
    batch_size: int
    lr: float
    width: int


class BehaviorCloningModel(nn.Module, ABC):
    """Maps standardized observations of shape `[batch, history, observation_size]` to actions in [-1, 1]."""

    sizes: ClassVar[dict[str, ModelSize]]
    history: ClassVar[int] = 1
    action_offsets: ClassVar[range] = range(1)  # of the target actions, relative to the latest observation
    acts_with_average: ClassVar[bool] = False

    def __init__(self, spaces: Spaces, settings: ImitateSettings, hidden_dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.hidden_dtype = hidden_dtype
        self.build_networks(spaces.observation_size, spaces.action_size, settings)

    @abstractmethod
    def build_networks(self, input_size: int, output_size: int, settings: ImitateSettings) -> None: ...

    def fit_actions(self, actions: Tensor) -> None:
        """Called with all actions of the dataset, before training."""

    @abstractmethod
    def compute_loss(self, observations: Tensor, actions: Tensor) -> Tensor: ...

    @abstractmethod
    def act(self, observations: Tensor, explore: bool) -> Tensor:
        """A chunk of actions for each history."""

    @abstractmethod
    def build_optimizer(self, settings: ImitateSettings) -> tuple[Optimizer, LRScheduler | None]: ...

    def autocast_hidden(self, reference: Tensor) -> torch.autocast:
        enabled = self.hidden_dtype != torch.float32
        return torch.autocast(reference.device.type, self.hidden_dtype, enabled=enabled, cache_enabled=False)


class MLPCloningModel(BehaviorCloningModel):
    """Three hidden layers, trained on the squared error. The Policy Decorator paper gives no size for it."""

    sizes: ClassVar = {"small": ModelSize(10_000, 256, 1e-3, 256), "paper": ModelSize(100_000, 1024, 3e-4, 256)}

    def build_networks(self, input_size: int, output_size: int, settings: ImitateSettings) -> None:
        self.network = MLP(input_size, output_size, [settings.width or 0] * 3, self.hidden_dtype)

    def compute_loss(self, observations: Tensor, actions: Tensor) -> Tensor:
        return nn.functional.mse_loss(self.network(observations), actions)

    def act(self, observations: Tensor, explore: bool) -> Tensor:
        return self.network(observations)

    def build_optimizer(self, settings: ImitateSettings) -> tuple[Optimizer, LRScheduler | None]:
        optimizer = AdamW(self.parameters(), settings.lr or 0)
        return optimizer, CosineAnnealingLR(optimizer, settings.steps or 0)
