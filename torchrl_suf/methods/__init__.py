"""The algorithms, their registry, and the parts from which a custom method is built."""

from torchrl_suf.methods.action_adapter import ActionAdapter
from torchrl_suf.methods.algorithm import Algorithm
from torchrl_suf.methods.config import AlgorithmConfig
from torchrl_suf.methods.critics import q_values
from torchrl_suf.methods.presets import DecorateMethod, FinetuneMethod, Method
from torchrl_suf.methods.registry import list_methods, register_method
from torchrl_suf.methods.residual_adapters import ChunkAdapter, ClippedSumAdapter, ResidualAdapter, TunedBaseAdapter
from torchrl_suf.methods.sac import SAC, SACConfig
from torchrl_suf.methods.td3 import TD3, TD3Config

__all__ = [
    "SAC",
    "TD3",
    "ActionAdapter",
    "Algorithm",
    "AlgorithmConfig",
    "ChunkAdapter",
    "ClippedSumAdapter",
    "DecorateMethod",
    "FinetuneMethod",
    "Method",
    "ResidualAdapter",
    "SACConfig",
    "TD3Config",
    "TunedBaseAdapter",
    "list_methods",
    "q_values",
    "register_method",
]
