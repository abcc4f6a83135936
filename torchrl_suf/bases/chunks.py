"""Queues a base's action chunks, and keeps the observation history, for each sub-environment."""

import math
from functools import partial

import numpy as np

from torchrl_suf.bases.adapters import UserPolicy
from torchrl_suf.bases.policy_adapter import PolicyAdapter
from torchrl_suf.core import arrays
from torchrl_suf.core.arrays import Array, Batch, EnvIndices
from torchrl_suf.errors import InputError


class ActionChunkQueue:
    """Serves a base's actions step by step, and calls the base whenever a chunk is exhausted.

    Call `resize` first, `reset` at the start of each episode, and `observe` with every observation.

    Args:
        base: Any policy that `create_adapter` accepts.
        action_shape: The shape of one action.
        history: The number of observations to stack as the base's input. `None` passes only the latest, unstacked.
        batched: Whether the base accepts batches. See `PolicyAdapter`.

    Attributes:
        chunks: The current chunks, of shape `[env_count, chunk_length, *action_shape]`, or `None` before any call.
        position: The index of each sub-environment's current action in its chunk.
        steps: The step index in each current episode. It is reliable only if `tracks_steps` is set.
        tracks_steps: Whether to disable the fast path, which does not update `steps`.
    """

    chunks: Array
    tracks_steps = False

    def __init__(
        self, base: UserPolicy, action_shape: tuple[int, ...], history: int | None = None, batched: bool | None = None
    ) -> None:
        if getattr(base, "as_base", None) is not None:  # a `Policy` of this package returns batched chunks
            (base, history), batched = base.as_base, True
        if history is not None and history < 1:
            raise InputError(f"history must be at least 1, not {history}")
        self._base = PolicyAdapter(base, partial(_as_chunk, action_shape), batched)
        self._history_length = history
        self.resize(0)

    @property
    def max_parallel_episodes(self) -> int | None:
        """1 for a stateful base that cannot be copied, and otherwise `None` for no limit.

        Exceeding the limit works, but each call then replays its episode from the start.
        """
        return 1 if self._base.is_single_episode else None

    def require_capacity(self, env_count: int) -> None:
        """Raise `InputError` if `env_count` exceeds `max_parallel_episodes`."""
        if env_count > (self.max_parallel_episodes or env_count):
            raise InputError(
                "the base has reset() and holds a connection or cannot be copied, so it serves one episode at a time, "
                f"not {env_count}: use one environment (envs=1), with any number of eval_episodes"
            )

    def resize(self, count: int) -> None:
        """Discard the queued chunks and the history, and allocate state for `count` sub-environments."""
        self.position = np.zeros(count, int)
        self.steps = np.zeros(count, int)
        self.chunks = None
        self._is_first = np.ones(count, bool)
        self._frames: Batch = None
        self._is_single_step = False  # the fast path: chunk length 1, no history and no step counts

    def reset(self, env_indices: EnvIndices) -> None:
        """Mark the start of new episodes, and reset the base's state for them."""
        self._is_first[env_indices] = True
        self._base.reset(env_indices)

    def observe(self, env_indices: EnvIndices, observations: Batch) -> None:
        """Advance by one step, and call the base for the sub-environments whose chunk is exhausted."""
        if self._is_single_step and len(env_indices):
            self._store_chunks(env_indices, self._base(observations, env_indices))
            return
        is_exhausted = self.advance(env_indices, observations)
        if is_exhausted.any():
            observations = observations if is_exhausted.all() else arrays.take(observations, is_exhausted)
            self.request_chunks(env_indices[is_exhausted], observations)

    def advance(self, env_indices: EnvIndices, observations: Batch) -> np.ndarray:
        """Advance by one step without calling the base. Return a mask of the `env_indices` that need a new chunk."""
        is_first = self._is_first[env_indices]
        self._is_first[env_indices] = False
        if self._history_length is not None:
            self._append_history(env_indices, observations, is_first, self._history_length)
        self.position[env_indices] += 1
        self.steps[env_indices] = (self.steps[env_indices] + 1) * ~is_first
        return is_first if self.chunks is None else is_first | (self.position[env_indices] == self.chunks.shape[1])

    def request_chunks(self, env_indices: EnvIndices, latest_observations: Batch) -> None:
        """Replace the chunks at `env_indices` by calling the base."""
        self.position[env_indices] = 0
        inputs = latest_observations if self._history_length is None else self.get_history(env_indices)
        self._store_chunks(env_indices, self._base(inputs, env_indices))

    def get_history(self, env_indices: EnvIndices) -> Batch:
        """Return the stacked observations, oldest first."""
        return arrays.take(self._frames, env_indices)

    def get_actions(self, env_indices: EnvIndices) -> Array:
        """Return a copy of the current base action of each sub-environment in `env_indices`."""
        if self._is_single_step and len(env_indices) == len(self.position):
            return arrays.copy(self.chunks[:, 0])
        return self.chunks[env_indices, self.position[env_indices]]

    def _append_history(self, env_indices: EnvIndices, observations: Batch, is_first: np.ndarray, length: int) -> None:
        """Append `observations` to the history. An episode's first observation also pads the earlier frames."""
        if self._frames is None:
            self._frames = arrays.map_leaves(partial(self._allocate, length), observations)

        def push_frame(frames: Array, newest: Array) -> None:
            window = arrays.get_array_namespace(newest).concatenate([frames[env_indices, 1:], newest[:, None]], axis=1)
            window[is_first] = newest[is_first][:, None]
            frames[env_indices] = window

        arrays.map_leaves(push_frame, self._frames, observations)

    def _allocate(self, length: int, example: Array) -> Array:
        shape = (len(self.position), length, *example.shape[1:])
        return arrays.get_array_namespace(example).zeros(shape, dtype=example.dtype, device=example.device)

    def _store_chunks(self, env_indices: EnvIndices, chunks: Array) -> None:
        if self.chunks is None:
            self.chunks = self._allocate(chunks.shape[1], chunks[:, 0])
            self._is_single_step = chunks.shape[1] == 1 and self._history_length is None and not self.tracks_steps
        if chunks.shape[1] != self.chunks.shape[1]:
            raise InputError(f"the base's chunks changed from {self.chunks.shape[1]} actions to {chunks.shape[1]}")
        self.chunks[... if len(env_indices) == len(self.position) else env_indices] = chunks


def _as_chunk(action_shape: tuple[int, ...], output: Array) -> Array:
    if output.shape == action_shape:
        return output[None]
    is_scalar = output.ndim == 0 and math.prod(action_shape) == 1
    if 0 in output.shape or not (is_scalar or action_shape == output.shape[1:]):
        raise ValueError(f"it returned shape {tuple(output.shape)}, not an action {action_shape} or a chunk of them")
    return output.reshape(-1, *action_shape)


class MidpointPolicy:
    """Outputs a constant action: a placeholder when there is no base, or when a fine-tuned copy replaces it."""

    def __init__(self, action: np.ndarray, chunk_length: int = 1, history: int | None = None) -> None:
        self._chunk = np.stack([action] * chunk_length)
        self.as_base = (self._repeat_chunk, history)

    def _repeat_chunk(self, observations: Batch) -> np.ndarray:
        return np.stack([self._chunk] * len(arrays.get_first_leaf(observations)))
