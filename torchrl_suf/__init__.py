"""Offline-to-online reinforcement learning on TorchRL."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchrl_suf.commands.decorate import decorate
    from torchrl_suf.commands.export import export
    from torchrl_suf.commands.finetune import finetune
    from torchrl_suf.commands.imitate import imitate
    from torchrl_suf.commands.inspect import inspect
    from torchrl_suf.commands.resume import resume
    from torchrl_suf.commands.rollouts import collect, evaluate
    from torchrl_suf.data.loading import load_dataset
    from torchrl_suf.inference.policy_loader import load_policy, policy_decorator
    from torchrl_suf.methods.reach_loss import ReachLoss
    from torchrl_suf.networks import Networks
    from torchrl_suf.reports.report import report
    from torchrl_suf.sweeps.sweep import sweep

__all__ = [
    "Networks",
    "ReachLoss",
    "collect",
    "decorate",
    "evaluate",
    "export",
    "finetune",
    "imitate",
    "inspect",
    "load_dataset",
    "load_policy",
    "policy_decorator",
    "report",
    "resume",
    "sweep",
]

# Imported on first use, so that `--help` does not import torch. Any other name is in `commands.<name>`.
_MODULES = {
    "Networks": "networks",
    "ReachLoss": "methods.reach_loss",
    "collect": "commands.rollouts",
    "evaluate": "commands.rollouts",
    "load_dataset": "data.loading",
    "load_policy": "inference.policy_loader",
    "policy_decorator": "inference.policy_loader",
    "report": "reports.report",
    "sweep": "sweeps.sweep",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module_name = _MODULES.get(name, f"commands.{name}")
    return getattr(import_module(f"{__name__}.{module_name}"), name)
