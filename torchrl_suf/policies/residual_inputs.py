"""Builds the inputs of the residual actor and critic of `decorate`."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from torchrl_suf.bases.adapters import UserPolicy
from torchrl_suf.bases.chunks import ActionChunkQueue
from torchrl_suf.bases.features import Features
from torchrl_suf.core.arrays import Array, Batch, EnvIndices
from torchrl_suf.core.spaces import Shapes, Spaces
from torchrl_suf.errors import InputError

IMAGE_DIMENSIONS = 3

# "chunk": the state, once per chunk. "step": the state and the base action, at each step. "timed step": the state, the
# step index and the base action, at each step. "history": the base's whole observation history, once per chunk.
InputMode = Literal["chunk", "step", "timed step", "history"]
PER_STEP_MODES = ("step", "timed step")


class ResidualInputs:
    """Builds flat network inputs from the observation, the base's features and the base's actions.

    Args:
        spaces: The environment's spaces.
        keys: The observation entries to use. Defaults to all but images, or to none if `features` is set.
        base: The base policy.
        features: The name of a method of `base` that encodes an observation.
        input_mode: Which inputs are used, and whether once per chunk or at each step.
    """

    def __init__(
        self, spaces: Spaces, keys: Sequence[str] | None, base: UserPolicy, features: str | None, input_mode: InputMode
    ) -> None:
        self._spaces, self._input_mode, self.is_per_step = spaces, input_mode, input_mode in PER_STEP_MODES
        self.includes_step_index = input_mode == "timed step"
        shapes = spaces.observation_shapes
        if input_mode == "history":
            if keys is not None or features is not None:
                raise InputError("this method uses the base's inputs, and takes no --residual-keys or --features")
            self.paths = [path for path, _ in list_leaves(shapes)]
        elif keys is not None:
            available_keys = list(shapes) if isinstance(shapes, dict) else []
            if missing := [key for key in keys if key not in available_keys]:
                raise InputError(f"the observation has no entry {missing[0]}; it has {available_keys or 'no names'}")
            self.paths = [path for path, _ in list_leaves(shapes) if path[0] in keys]
        else:
            leaves = [] if features else list_leaves(shapes)
            self.paths = [path for path, shape in leaves if len(shape) < IMAGE_DIMENSIONS]
        if features is not None and not callable(getattr(base, features, None)):
            raise InputError(f"the base has no method {features} to give features")
        if features is None and not self.paths:
            raise InputError("the observation is all images: name the base's method that encodes them in --features")
        self._features = None if features is None else Features(getattr(base, features))
        self._center = torch.as_tensor(spaces.action_range.center).float()
        half_range = torch.as_tensor(spaces.action_range.half_range).float()
        self._half_range = half_range.where(half_range > 0, 1)

    def build_columns(self, observations: Batch, env_indices: EnvIndices, queue: ActionChunkQueue) -> dict[str, Tensor]:
        """Return the replay buffer columns for the current step."""
        columns = {"observation": self.build_actor_input(observations, env_indices, queue)}
        if self._input_mode == "chunk":
            columns["base_action"] = self.normalize_actions(queue.chunks[env_indices])
        return columns

    def build_actor_input(self, observations: Batch, env_indices: EnvIndices, queue: ActionChunkQueue) -> Tensor:
        """Return the actor's input for the current step."""
        if self._input_mode == "history":
            return torch.as_tensor(self._spaces.flatten(queue.get_history(env_indices))).flatten(1)
        state = self.build_state(observations, env_indices)
        if not self.is_per_step:
            return state
        return self.concatenate_step_input(state, queue.get_actions(env_indices)[:, None], queue.steps[env_indices])

    def concatenate_step_input(self, state: Tensor, base_action: Array, step: Array) -> Tensor:
        """Concatenate `state`, the step index if it is used, and the normalized `base_action`."""
        steps = [torch.as_tensor(step)[:, None].to(state)] if self.includes_step_index else []
        return torch.cat([state, *steps, self.normalize_actions(base_action).to(state.device)], dim=1)

    def build_state(self, observations: Batch, env_indices: EnvIndices) -> Tensor:
        """Return the selected observation entries and the base's features, flattened and concatenated."""
        return self.concatenate_state(observations, self._features and self._features(observations, env_indices))

    def concatenate_state(self, observations: Batch, features: Array) -> Tensor:
        """Concatenate the selected observation entries and the precomputed `features`, which may be `None`."""
        parts = [_get_leaf(observations, path) for path in self.paths] + ([] if features is None else [features])
        return torch.cat([torch.as_tensor(part).float().reshape(part.shape[0], -1) for part in parts], dim=1)

    def normalize_actions(self, chunks: Array) -> Tensor:
        """Map `chunks` from the action range to [-1, 1], and flatten them."""
        chunks = torch.as_tensor(chunks).float()
        return ((chunks - self._center.to(chunks.device)) / self._half_range.to(chunks.device)).flatten(1)


def list_leaves(shapes: Shapes, path: tuple[str, ...] = ()) -> list[tuple[tuple[str, ...], list[int]]]:
    """Return the key path and the shape of each leaf of `shapes`."""
    if isinstance(shapes, dict):
        return [leaf for key, child in shapes.items() for leaf in list_leaves(child, (*path, key))]
    return [(path, shapes)]


def _get_leaf(observations: Batch, path: tuple[str, ...]) -> Array:
    return _get_leaf(observations[path[0]], path[1:]) if path else observations
