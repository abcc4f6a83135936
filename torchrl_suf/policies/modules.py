"""Policies in the environment's units, used for evaluation and returned by `load_policy`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchrl_suf.bases.chunks import ActionChunkQueue
from torchrl_suf.compilation.numpy_backend import convert_to_numpy_function
from torchrl_suf.core import arrays
from torchrl_suf.core.arrays import Array, Batch, EnvIndices
from torchrl_suf.core.spaces import Spaces
from torchrl_suf.data.normalizer import Normalizer
from torchrl_suf.errors import InputError
from torchrl_suf.networks.actors import Actor
from torchrl_suf.networks.mlp import MLP
from torchrl_suf.policies.residual import ResidualController
from torchrl_suf.policies.residual_inputs import ResidualInputs


class PolicyModule(nn.Module):
    """Maps flat observations to flat actions, both in the environment's units.

    Args:
        actor: The network. Its weights are shared, but this module uses a copy of it in `eval()` mode.
        scaling: Normalizes observations and rescales actions. With `None`, both pass through unchanged.
        explore: Whether to sample actions instead of acting deterministically.
    """

    def __init__(self, actor: Actor | nn.Module, scaling: Normalizer | None, explore: bool = False) -> None:
        super().__init__()
        shared = {id(tensor): tensor for tensor in (*actor.parameters(), *actor.buffers())}
        self.actor: Any = deepcopy(actor, shared).eval()
        self.scaling = scaling
        self.explore = explore
        self._numpy_functions: dict[tuple[int, ...], Callable[[np.ndarray], np.ndarray]] = {}  # keyed by input shape
        self._is_mlp = type(getattr(actor, "network", None)) is MLP

    def forward(self, observation: Tensor) -> Tensor:
        """Return the actions on the device of `observation`."""
        if self.scaling is None:
            return self.actor.act(observation.to(next(self.parameters()).device), self.explore).to(observation.device)
        normalized = self.scaling.normalize_observation(observation.to(self.scaling.observation_mean.device))
        return self.scaling.to_env_action(self.actor.act(normalized, self.explore)).to(observation.device)

    def act(self, observations: Array) -> Array:
        """Run `forward` without gradients on a float32 array or tensor, and return the same type."""
        if len(observations) == 1 and (not arrays.is_tensor(observations) or observations.is_cpu):
            numpy_function = self._numpy_functions.get(observations.shape) or self.prepare(observations.shape)
            if numpy_function is not None:
                return arrays.convert_array(numpy_function(arrays.to_numpy(observations)), observations)
        with torch.no_grad():
            return arrays.convert_array(self(torch.as_tensor(observations)), observations)

    def prepare(self, shape: tuple[int, ...]) -> Callable[[np.ndarray], np.ndarray] | None:
        """Build and cache a NumPy function for inputs of `shape`, if the actor is an MLP on the CPU.

        Building it takes about as long as 1,000 calls, so call this before a control loop starts.
        """
        if self._is_mlp and next(self.parameters()).is_cpu:
            self._numpy_functions[shape] = convert_to_numpy_function(self, shape)
        return self._numpy_functions.get(shape)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._numpy_functions = {}  # they are views of the old weight storage
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_numpy_functions": {}}


class Policy(ABC):
    """A trained policy that takes observations and returns actions in the environment's own format.

    Attributes:
        module: The trainable part, as a `torch` module.
        spaces: The observation and action spaces.
        as_base: For use as a base: a stateless function from observations to action chunks, and its history length.
    """

    as_base: tuple[Callable[[Batch], Array], int | None] | None = None

    module: PolicyModule
    spaces: Spaces

    @abstractmethod
    def __call__(self, observation: Batch) -> Array:
        """Return the action for one observation, or the actions for a batch: tensors for tensors, otherwise NumPy."""

    @abstractmethod
    def act(self, observations: Batch, env_indices: EnvIndices) -> Array:
        """Return the actions for the episodes at `env_indices`. The first call after `reset()` must list all."""

    @abstractmethod
    def reset(self, rows: Sequence[int] | np.ndarray | None = None) -> None:
        """Clear the per-episode state. Call this at the start of each episode.

        Args:
            rows: The indices or a boolean mask of the batch elements to reset. Defaults to all.
        """


def _compute_actions(module: PolicyModule, spaces: Spaces, observation: Batch) -> Array:
    flat = spaces.flatten(observation)
    return spaces.unflatten_action(module.act(flat.reshape(-1, flat.shape[-1])).reshape(*flat.shape[:-1], -1))


def _compute_chunks(module: PolicyModule, spaces: Spaces, histories: Batch) -> Array:
    return spaces.unflatten_action(module.act(spaces.flatten(histories)))


class ActorPolicy(Policy):
    """A stateless policy: one actor call per observation."""

    def __init__(self, module: PolicyModule, spaces: Spaces) -> None:
        self.module, self.spaces = module, spaces
        self.as_base = (partial(_compute_actions, module, spaces), None)

    def __call__(self, observation: Batch) -> Array:
        return _compute_actions(self.module, self.spaces, observation)

    def act(self, observations: Batch, env_indices: EnvIndices) -> Array:
        return self(observations)

    def reset(self, rows: Sequence[int] | np.ndarray | None = None) -> None:
        """Do nothing, because there is no state."""


class ChunkedPolicy(Policy):
    """Returns the actions in `queue` one per call, tracking each sub-environment's history and chunk index."""

    def __init__(self, spaces: Spaces, queue: ActionChunkQueue) -> None:
        self.spaces, self._queue = spaces, queue
        self._env_indices: EnvIndices | None = None
        self.max_parallel_episodes = queue.max_parallel_episodes

    def __call__(self, observation: Batch) -> Array:
        shape = self.spaces.get_batch_shape(observation)
        if len(shape) > 1:
            raise InputError(f"this policy takes one observation or a 1-D batch, not batch shape {shape}")
        if shape:
            batch = arrays.map_leaves(lambda leaf: arrays.convert_array(leaf, leaf), observation)
        else:
            batch = arrays.add_batch_dimension(observation)
        count = len(arrays.get_first_leaf(batch))
        if self._env_indices is not None and count != len(self._env_indices):
            raise InputError(f"the policy has {len(self._env_indices)} active episodes, not {count}: call reset()")
        actions = self.act(batch, np.arange(count))
        return actions if shape else actions[0]

    def act(self, observations: Batch, env_indices: EnvIndices) -> Array:
        if self._env_indices is None:
            self._env_indices = env_indices
            self._queue.resize(len(env_indices))
            self._queue.reset(env_indices)
        self._queue.observe(env_indices, observations)
        actions = self._get_next_actions(observations, env_indices)
        return self.spaces.unflatten_action(actions.reshape(len(env_indices), -1))

    def reset(self, rows: Sequence[int] | np.ndarray | None = None) -> None:
        if rows is None:
            self._env_indices = None
        elif self._env_indices is not None:
            selection = arrays.convert_array(rows, self._env_indices) if len(rows) else slice(0)
            self._queue.reset(self._env_indices[selection])

    def _get_next_actions(self, observations: Batch, env_indices: EnvIndices) -> Array:
        return self._queue.get_actions(env_indices)


class BasePolicy(ChunkedPolicy):
    """The base policy with a zero residual, clipped to the action bounds."""

    def __init__(self, spaces: Spaces, controller: ResidualController) -> None:
        super().__init__(spaces, controller)
        self._controller = controller

    def _get_next_actions(self, observations: Batch, env_indices: EnvIndices) -> Array:
        return self._controller.apply(env_indices, np.zeros((len(env_indices), self.spaces.action_size))).env_action


class ClonedPolicy(ChunkedPolicy):
    """A behavior cloning model that maps an observation history to an action chunk."""

    def __init__(self, module: PolicyModule, spaces: Spaces) -> None:
        self.module, self.as_base = module, (partial(_compute_chunks, module, spaces), module.actor.history)
        super().__init__(spaces, ActionChunkQueue(self, tuple(spaces.action_shape)))


class DecoratedPolicy(ChunkedPolicy):
    """The base policy plus its learned residual, which is always applied."""

    def __init__(
        self, module: PolicyModule, spaces: Spaces, controller: ResidualController, inputs: ResidualInputs
    ) -> None:
        super().__init__(spaces, controller)
        self.module, self._controller, self.inputs = module, controller, inputs
        self._residuals: Array = None

    def _get_next_actions(self, observations: Batch, env_indices: EnvIndices) -> Array:
        controller, chunks = self._controller, self._controller.chunks
        if self.inputs.is_per_step:
            inputs = self.inputs.build_actor_input(observations, env_indices, controller)
            return controller.apply(env_indices, self.module.act(inputs)).env_action
        is_due = controller.position[env_indices] == 0
        if is_due.sum() == len(controller.position):
            self._residuals = arrays.as_float32(arrays.get_array_namespace(chunks).zeros_like(chunks))
        if is_due.any():
            inputs = self.inputs.build_actor_input(arrays.take(observations, is_due), env_indices[is_due], controller)
            residuals = arrays.convert_array(self.module.act(inputs), chunks)
            if (length := residuals.shape[1] // self.spaces.action_size) != chunks.shape[1]:
                raise InputError(f"the run's base gave {length} actions at a time, but this one {chunks.shape[1]}")
            self._residuals[env_indices[is_due]] = residuals.reshape(-1, *chunks.shape[1:])
        return controller.apply(env_indices, self._residuals[env_indices, controller.position[env_indices]]).env_action
