"""Gymnasium wrappers and a TorchRL transform that turn an action into a residual on a frozen base policy."""

from torchrl_suf.envs.transform import ResidualAction
from torchrl_suf.envs.wrappers import ResidualActionWrapper, VectorResidualActionWrapper
from torchrl_suf.policies.schedule import ExplorationSchedule

__all__ = ["ExplorationSchedule", "ResidualAction", "ResidualActionWrapper", "VectorResidualActionWrapper"]
