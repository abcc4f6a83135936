"""Isolates the state of a base with `reset()` per episode, by copying the base or by replaying its calls."""

from __future__ import annotations

from copy import copy as shallow_copy
from copy import deepcopy
from weakref import WeakValueDictionary

from torch import nn

from torchrl_suf.bases.adapters import FunctionAdapter
from torchrl_suf.bases.resources import find_resources
from torchrl_suf.core.arrays import Array, Batch, copy, map_leaves
from torchrl_suf.core.seeds import preserve_rng_state
from torchrl_suf.errors import InputError

MAX_REPLAY_BYTES = 2**31  # a deployed policy may never be reset

# Maps the id of a base to the episode whose state it currently holds.
_active_episodes: WeakValueDictionary[int, SharedEpisode] = WeakValueDictionary()


def copy_adapter(adapter: FunctionAdapter) -> FunctionAdapter | None:
    """Return a deep copy that shares the weights, or `None` if the base holds a connection or cannot be copied."""
    if find_resources(adapter.policy).has_connection:  # its copy would share the state on the server
        return None
    weights = adapter.owner.parameters() if isinstance(adapter.owner, nn.Module) else ()
    try:
        replica = deepcopy(adapter, {id(weight): weight for weight in weights})
    except Exception:  # native objects raise errors of any type
        return None
    return None if replica.owner is adapter.owner else replica


class SharedEpisode:
    """One episode on an uncopyable base. If another episode has used the base, it resets it and replays its calls."""

    def __init__(self, adapter: FunctionAdapter) -> None:
        self._adapter = shallow_copy(adapter)
        self._calls: list[tuple[Batch, bool]] | None = []  # `None` after `MAX_REPLAY_BYTES` is exceeded
        self._byte_count = 0

    def reset(self) -> None:
        self._calls, self._byte_count = [], 0
        self._restore_state()

    def __call__(self, observation: Batch, batched: bool) -> Array:
        if _active_episodes.get(id(self._adapter.owner)) is not self:
            self._restore_state()
        self._record_call(observation, batched)
        return self._adapter(observation, batched)

    def _record_call(self, observation: Batch, batched: bool) -> None:
        if self._calls is None:
            return
        sizes: list[int] = []
        map_leaves(lambda leaf: sizes.append(leaf.nbytes), observation)
        self._byte_count += sum(sizes)
        self._calls.append((map_leaves(copy, observation), batched))  # the base may write to its input
        if self._byte_count > MAX_REPLAY_BYTES:
            self._calls = None

    def _restore_state(self) -> None:
        if self._calls is None:
            raise InputError(
                f"another episode has used the base, and this episode's observations exceed the {MAX_REPLAY_BYTES:,} "
                "bytes that are kept for replay: use envs=1 and eval_episodes=0"
            )
        _active_episodes.pop(id(self._adapter.owner), None)  # in case the replay fails
        self._adapter.reset()
        with preserve_rng_state(enabled=bool(self._calls)):
            for observation, batched in self._calls:
                self._adapter(map_leaves(copy, observation), batched)
        _active_episodes[id(self._adapter.owner)] = self
