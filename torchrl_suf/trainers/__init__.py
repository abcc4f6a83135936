"""Hooks for TorchRL's `Trainer`."""

from torchrl_suf.trainers.handover import hand_over
from torchrl_suf.trainers.targets import SoftUpdateOf
from torchrl_suf.trainers.update import Update
from torchrl_suf.trainers.update_ratio import UpdateRatioHook

__all__ = ["SoftUpdateOf", "Update", "UpdateRatioHook", "hand_over"]
