"""Makes `torch.optim` optimizers traceable without permanently changing their hyperparameters."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.optim import Adam, Optimizer

MIN_LEARNING_RATE = 1e-30  # capturable Adam divides by the learning rate


class TraceableOptimizer:
    """Holds the learning rates of `optimizer` in tensors, so that they are graph inputs rather than constants."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        # Adam and AdamW accept a tensor learning rate. Other optimizers are retraced when it changes.
        self.has_tensor_learning_rate = isinstance(optimizer, Adam)
        self._learning_rates = [torch.zeros((), device=group["params"][0].device) for group in optimizer.param_groups]
        self.sync_learning_rates()
        for parameter, state in optimizer.state.items():
            if torch.is_tensor(state.get("step")):
                state["step"] = state["step"].to(parameter.device)

    def sync_learning_rates(self) -> None:
        """Copy the current learning rate of each parameter group into its tensor."""
        for tensor, group in zip(self._learning_rates, self._optimizer.param_groups, strict=True):
            tensor.fill_(max(group["lr"], MIN_LEARNING_RATE))

    @contextmanager
    def enable_tracing(self) -> Iterator[None]:
        """Temporarily select the capturable, single-tensor implementation of the optimizer."""
        groups = self._optimizer.param_groups
        originals = [dict(group) for group in groups]
        for group, learning_rate in zip(groups, self._learning_rates, strict=True):
            overrides = {"capturable": True, "foreach": False, "fused": False}
            group.update({key: value for key, value in overrides.items() if key in group})
            if self.has_tensor_learning_rate:
                group["lr"] = learning_rate
        try:
            yield
        finally:
            for group, original in zip(groups, originals, strict=True):
                group.update(original)
