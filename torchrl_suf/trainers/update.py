"""The declarative description of a gradient step."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from functools import lru_cache
from typing import cast

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchrl.objectives import SoftUpdate
from torchrl.objectives.utils import TargetNetUpdater

from torchrl_suf.errors import InputError

LossOutput = Tensor | tuple[Tensor, Mapping[str, Tensor]] | TensorDictBase
LossFunction = Callable[[TensorDictBase], LossOutput]


@dataclass(frozen=True)
class Update:
    """A loss function, the optimizer that minimizes it, and the number of gradient steps per environment step.

    Attributes:
        loss: Maps a batch to a loss tensor, to `(loss, metadata)` like the terms of TorchRL's losses, or to a
            TensorDict whose `loss*` entries are summed. Only the optimizer's parameters receive its gradient.
        optimizer: The optimizer, stepped once per update.
        rate: Updates per environment step, or a function that maps the environment step count to that rate.
        targets: A target network updater, stepped after each update.
        scheduler: A learning rate scheduler, stepped after each update.
        max_grad_norm: The norm to which the gradient is clipped, or `None` for no clipping.
        stacked: Whether the parameters' first dimension indexes an ensemble, whose members are clipped separately.
    """

    loss: LossFunction
    optimizer: Optimizer
    rate: float | Callable[[int], float] = 1
    _: KW_ONLY
    targets: TargetNetUpdater | None = None
    scheduler: LRScheduler | None = None
    max_grad_norm: float | None = None
    stacked: bool = False

    def __post_init__(self) -> None:
        if not callable(self.rate) and not 0 < self.rate < math.inf:
            raise InputError(f"an update's rate must be a finite number above zero, not {self.rate}")

    @property
    def soft_targets(self) -> SoftUpdate | None:
        """`targets` if it is a `SoftUpdate`, which has no Python-side counter and can be traced, otherwise `None`."""
        return self.targets if isinstance(self.targets, SoftUpdate) else None

    @property
    def has_counters(self) -> bool:
        """Whether the update has a scheduler or a target updater that must run outside the traced graph."""
        return self.scheduler is not None or self.targets is not self.soft_targets

    def get_rate(self, env_steps: int) -> Fraction:
        """Return the number of updates per environment step after `env_steps` steps, as an exact fraction."""
        rate = self.rate(env_steps) if callable(self.rate) else self.rate
        if not 0 <= rate < math.inf:
            raise InputError(f"the rate schedule returned {rate} at step {env_steps}; expected a finite number >= 0")
        return _convert_to_fraction(float(rate))

    def apply_gradient_step(self, batch: TensorDictBase, priority_key: str | None = None) -> list[Tensor]:
        """Run the traceable part of one update: the loss, its gradient, the optimizer and any soft target update.

        Returns:
            The detached loss, followed by the new priorities if `priority_key` is set and the loss provides them.
        """
        parameters = [p for group in self.optimizer.param_groups for p in group["params"] if p.requires_grad]
        with torch.enable_grad():
            loss, metadata = _unpack_loss(self.loss(batch))
            gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            # Optimizers with `fused=True` assume, without checking, that a gradient has the strides of its parameter.
            parameter.grad = None if gradient is None else torch.empty_like(parameter).copy_(gradient)
        if self.max_grad_norm is not None and self.stacked:
            _clip_ensemble_gradients([p.grad for p in parameters if p.grad is not None], self.max_grad_norm)
        elif self.max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(parameters, self.max_grad_norm, foreach=False)
        self.optimizer.step()
        for parameter in parameters:
            parameter.grad = None
        if self.soft_targets is not None:
            self.soft_targets.step()
        return [loss.detach()] + ([] if priority_key is None else _extract_priorities(batch, metadata, priority_key))

    def advance_counters(self) -> None:
        """Step the scheduler and any non-soft target updater, whose Python-side counters cannot be traced."""
        if self.targets is not None and self.soft_targets is None:
            self.targets.step()
        if self.scheduler is not None:
            self.scheduler.step()


@lru_cache(maxsize=64)
def _convert_to_fraction(rate: float) -> Fraction:
    """Round `rate` to a fraction, so that ten steps at a rate of 0.1 give exactly one update."""
    return Fraction(rate).limit_denominator(10**9)


def _clip_ensemble_gradients(gradients: list[Tensor], max_norm: float) -> None:
    norms = torch.stack([gradient.reshape(len(gradient), -1).square().sum(1) for gradient in gradients]).sum(0).sqrt()
    factors = (max_norm / (norms + 1e-6)).clamp(max=1)
    for gradient in gradients:
        gradient.mul_(factors.reshape(-1, *[1] * (gradient.ndim - 1)))


def _unpack_loss(output: LossOutput) -> tuple[Tensor, Mapping[str, Tensor]]:
    if isinstance(output, Tensor | tuple):
        loss, metadata = output if isinstance(output, tuple) else (output, {})
        return loss.mean(), metadata
    terms = [value.mean() for key, value in output.items() if key.startswith("loss")]
    return torch.stack(cast(list[Tensor], terms)).sum(), {}


def _extract_priorities(batch: TensorDictBase, metadata: Mapping[str, Tensor], key: str) -> list[Tensor]:
    """Read priorities from the metadata of a loss term, or from `batch`, where `LossModule.forward` writes them."""
    td_errors = metadata.get("td_error", None)
    if td_errors is None:
        return [batch[key].detach()] if key in batch else []
    is_per_critic = td_errors.shape[1:] == batch.shape
    return [(td_errors.amax(0) if is_per_critic else td_errors).detach()]
