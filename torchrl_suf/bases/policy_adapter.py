"""Calls a base for a batch of sub-environments, detecting its calling convention."""

from __future__ import annotations

import logging
from contextlib import suppress
from copy import copy as shallow_copy
from itertools import product
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch

from torchrl_suf.bases.adapters import Converter, FunctionAdapter, UserPolicy, create_adapter
from torchrl_suf.bases.resources import find_resources
from torchrl_suf.bases.sharing import SharedEpisode, copy_adapter
from torchrl_suf.core.arrays import (
    Array,
    Batch,
    EnvIndices,
    convert_array,
    copy,
    get_first_leaf,
    is_tensor,
    map_leaves,
    stack,
    take,
    to_numpy,
)
from torchrl_suf.core.seeds import preserve_rng_state
from torchrl_suf.errors import InputError

logger = logging.getLogger(__name__)

BATCH_CHECK_INTERVAL = 200

# Maps the id of a stateful base to the adapter that uses the original. All other adapters use copies.
_original_users: WeakValueDictionary[int, PolicyAdapter] = WeakValueDictionary()


class Convention(NamedTuple):
    """How a base takes its input: the array conversion, and whether one observation needs a batch dimension."""

    convert: Converter
    needs_batch: bool


class PolicyAdapter:
    """Maps a batch of observations to one output each. The first call detects the policy's calling convention.

    Args:
        policy: Any policy that `create_adapter` accepts.
        reshape_output: Converts one sub-environment's output to its standard shape, or raises `ValueError`.
        batched: Whether the policy accepts batches. `None` tests this for a local neural network, and means `False`
            for any other policy, because an invalid request could break a remote client.
        uses_reset: Whether a policy with `reset()` is treated as stateful.
    """

    def __init__(
        self, policy: UserPolicy, reshape_output: Converter, batched: bool | None = None, uses_reset: bool = True
    ) -> None:
        self._adapter = create_adapter(policy)
        self._reshape_output = reshape_output
        self._has_connection, has_network = find_resources(policy)
        self._may_probe = has_network and not self._has_connection
        self._requested_batched = batched
        self._batched = False if batched is None and not self._may_probe else batched
        self._convention: Convention | None = None
        self._is_stateful = uses_reset and self._adapter.is_stateful
        self._is_stochastic = False
        self._env_adapters: dict[int, FunctionAdapter | SharedEpisode] = {}
        self._call_count = 0
        self.is_single_episode = self._is_stateful and copy_adapter(self._adapter) is None

    def reset(self, env_indices: EnvIndices) -> None:
        """Reset the policy's state for the sub-environments at `env_indices`."""
        if self._is_stateful:
            for env_index in env_indices:
                self._get_env_adapter(env_index).reset()

    def __call__(self, observations: Batch, env_indices: EnvIndices) -> Array:
        if self._convention is None:
            with preserve_rng_state(enabled=len(env_indices) > 1):
                output = self._find_convention(take(observations, 0), env_indices[0])
            if len(env_indices) == 1:
                return convert_array(output[None], get_first_leaf(observations))
            self.reset(env_indices[:1])
        is_batched = len(env_indices) > 1 and not self._is_stateful and self._batched is not False
        if is_batched and self._requested_batched is None and not self._is_stochastic:
            if self._call_count % BATCH_CHECK_INTERVAL == 0:
                self._batched = self._check_batching(observations, env_indices)
            self._call_count += self._batched is not None
            is_batched = bool(self._batched)
        outputs = self._call_batched(observations) if is_batched else self._call_each(observations, env_indices)
        return convert_array(outputs, get_first_leaf(observations))

    def _get_env_adapter(self, env_index: int) -> FunctionAdapter | SharedEpisode:
        if not self._is_stateful:
            return self._adapter
        if env_index not in self._env_adapters:
            self._env_adapters[env_index] = self._create_env_adapter()
        return self._env_adapters[env_index]

    def _create_env_adapter(self) -> FunctionAdapter | SharedEpisode:
        """Return the stateful policy for the first sub-environment, then copies, or a `SharedEpisode` if uncopyable."""
        original = self._adapter
        if self.is_single_episode:
            return SharedEpisode(original)
        is_original_free = not self._env_adapters and _original_users.setdefault(id(original.owner), self) is self
        if is_original_free or not original.is_stateful:
            return shallow_copy(original)
        if (replica := copy_adapter(original)) is None:  # it has opened a connection since `__init__`
            raise InputError(
                "the base has reset() and can no longer be copied for another episode: "
                "connect it before passing it, or use envs=1 and eval_episodes=0"
            )
        return replica

    def _call_single(self, observation: Batch, env_index: int, convention: Convention) -> Array:
        observation = map_leaves(lambda leaf: convention.convert(copy(leaf)), observation)  # the base may modify it
        if not convention.needs_batch:
            return self._reshape_output(_copy_output(self._get_env_adapter(env_index)(observation, False)))
        (output,) = _copy_output(self._get_env_adapter(env_index)(take(observation, None), True))
        return self._reshape_output(output)

    def _call_each(self, observations: Batch, env_indices: EnvIndices) -> Array:
        assert self._convention is not None
        outputs = [self._call_single(take(observations, i), j, self._convention) for i, j in enumerate(env_indices)]
        return outputs[0][None] if len(outputs) == 1 else stack(outputs)

    def _call_batched(self, observations: Batch) -> Array:
        assert self._convention is not None
        convert, count = self._convention.convert, len(get_first_leaf(observations))
        outputs = _copy_output(self._adapter(map_leaves(lambda leaf: convert(copy(leaf)), observations), True))
        if len(outputs) != count:
            raise InputError(f"the base returned {len(outputs)} outputs for a batch of {count} observations")
        return outputs.reshape(count, *self._reshape_output(outputs[0]).shape)

    def _find_convention(self, observation: Batch, env_index: int) -> Array:
        """Try each convention, and return the first valid output so that a stochastic policy's sample is not lost."""
        leaf, errors, random_state = get_first_leaf(observation), [], torch.get_rng_state()
        batch_options = (True,) if self._requested_batched else (False, True)
        conversions = self._adapter.get_converters(leaf, self._has_connection)
        for convention in map(Convention._make, product(conversions, batch_options)):
            try:
                output = self._call_single(observation, env_index, convention)
            except Exception as error:
                errors.append(error)
                self.reset(np.array([env_index]))
                torch.set_rng_state(random_state)
                continue
            # If the chunk length equals the observation size, the base may have read the observation as a batch.
            is_ambiguous = output.ndim > 1 and len(output) > 1 and leaf.shape[:1] == output.shape[:1]
            if is_ambiguous and not convention.needs_batch and not self._is_stateful:
                with suppress(Exception), preserve_rng_state():
                    if self._may_probe or self._is_mapped_over_first_axis(observation, env_index, convention):
                        output = self._call_single(observation, env_index, convention._replace(needs_batch=True))
                        convention = convention._replace(needs_batch=True)
            self._convention = convention
            if self._adapter.recurrent_state is not None:  # the first call returned a recurrent state
                self._is_stateful, self._env_adapters[env_index] = True, shallow_copy(self._adapter)
                self._adapter.recurrent_state = None
            return output
        shapes = map_leaves(lambda leaf: tuple(leaf.shape), observation)
        causes = "; ".join(dict.fromkeys(f"{type(error).__name__}: {error}" for error in errors))
        raise InputError(f"the base fails on an observation of shape {shapes}: {causes}") from errors[0]

    def _is_mapped_over_first_axis(self, observation: Batch, env_index: int, convention: Convention) -> bool:
        """Return whether reversing the observation reverses the output. Both calls use the accepted input shape."""
        order = np.arange(len(get_first_leaf(observation)))[::-1].copy()
        perturbed = map_leaves(_make_entries_distinct, observation)
        output = to_numpy(self._call_single(perturbed, env_index, convention))
        reversed_output = to_numpy(self._call_single(take(perturbed, order), env_index, convention))
        return bool((output != output[0]).any()) and np.allclose(output[order], reversed_output)

    def _check_batching(self, observations: Batch, env_indices: EnvIndices) -> bool | None:
        """Return whether a batched call equals per-observation calls, or `None` if `observations` cannot show it."""
        with preserve_rng_state():
            expected = to_numpy(self._call_each(observations, env_indices))
            try:
                actual = to_numpy(self._call_batched(observations))
            except Exception:
                return False
            if actual.shape != expected.shape:
                return False
            if np.allclose(actual, expected, rtol=1e-3, atol=1e-4):
                varies: list[bool] = []
                map_leaves(lambda leaf: varies.append(bool((leaf != leaf[0]).any())), observations)
                return True if any(varies) else self._batched
            self._is_stochastic = not np.array_equal(to_numpy(self._call_each(observations, env_indices)), expected)
        if self._batched and not self._is_stochastic:
            logger.warning("the base's outputs depend on the batch, so it is now called on single observations")
        return self._is_stochastic and self._adapter.is_network


def _make_entries_distinct(leaf: Array) -> Array:
    """Add distinct offsets, because a constant initial observation would equal its reverse."""
    values = to_numpy(leaf)
    offsets = 0.01 * np.arange(values.size).reshape(values.shape)
    return convert_array((values + offsets).astype(values.dtype), leaf)


def _copy_output(output: Array) -> Array:
    """Copy `output` to float32 or wider, because a policy may reuse its output array."""
    if is_tensor(output):
        return output.detach().to(torch.promote_types(output.dtype, torch.float32), copy=True)
    array = np.asarray(output)
    return array.astype(float if array.dtype == float else np.float32)
