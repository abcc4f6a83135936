"""Moving averages of network parameters."""

from copy import deepcopy

import torch
from tensordict import TensorDictBase
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torchrl.objectives import LossModule, SoftUpdate

MAX_DECAY = 0.9999


class SoftUpdateOf(SoftUpdate):
    """A `SoftUpdate` restricted to the target of one network.

    With one instance per network, TD3's target critics and target actor can be updated at different rates.

    Args:
        loss_module: The loss that holds the network and its target.
        network: The name of the network in `loss_module`, such as `"qvalue_network"`.
        tau: The Polyak averaging coefficient.
    """

    _sources: TensorDictBase

    def __init__(self, loss_module: LossModule, network: str, *, tau: float) -> None:
        super().__init__(loss_module, tau=tau)
        self._sources = self._sources.select(f"{network}_params")


class WeightAverage:
    """An exponential moving average of a module's parameters, with the decay warmup of `diffusers.EMAModel`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = deepcopy(module).requires_grad_(False)
        self._parameter_lists = list(self.module.parameters()), list(module.parameters())
        self._step_count = 0

    @torch.no_grad()
    def step(self) -> None:
        """Move the averaged parameters toward the source parameters."""
        decay = min((1 + self._step_count) / (10 + self._step_count), MAX_DECAY) if self._step_count else 0.0
        get_ema_multi_avg_fn(decay)(*self._parameter_lists, None)
        self._step_count += 1

    def state_dict(self) -> dict[str, int]:
        """Return the step count. The owner of `module` saves the averaged parameters."""
        return {"steps": self._step_count}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Restore the step count."""
        self._step_count = state["steps"]
