"""Computes a base's features of an observation, as input for the residual policy."""

from copy import deepcopy

import gymnasium as gym
import numpy as np

from torchrl_suf.bases.adapters import UserPolicy
from torchrl_suf.bases.policy_adapter import PolicyAdapter
from torchrl_suf.core.arrays import Array, Batch, EnvIndices, add_batch_dimension, as_float32


class Features:
    """Maps each observation to a flat float32 vector with `function`, whose `reset()` is never called."""

    def __init__(self, function: UserPolicy) -> None:
        self._function = PolicyAdapter(function, lambda output: output.reshape(-1), uses_reset=False)

    def __call__(self, observations: Batch, env_indices: EnvIndices) -> Array:
        return as_float32(self._function(observations, env_indices))

    def compute_size(self, space: gym.Space) -> int:
        """Return the number of features, by calling the function on a sample of `space`."""
        return self(add_batch_dimension(deepcopy(space).sample()), np.arange(1)).shape[1]
