"""Resets a subset of a vector environment's sub-environments without interrupting the others."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorObservationWrapper, VectorWrapper
from gymnasium.wrappers.vector import NormalizeObservation

from torchrl_suf.core.arrays import Batch, copy, map_leaves, take, to_numpy
from torchrl_suf.errors import InputError
from torchrl_suf.simulation.from_torchrl import FromTorchRL

KNOWN_VECTOR_TYPES = (SyncVectorEnv, AsyncVectorEnv, FromTorchRL)  # they accept `reset_mask` and a list of seeds


def is_maniskill(env: object) -> bool:
    """Return whether `env` derives from a ManiSkill class, without importing ManiSkill."""
    return any(cls.__module__.startswith("mani_skill.") for cls in type(env).mro())


def reset_sub_environments(
    env: VectorEnv, mask: np.ndarray, seeds: Sequence[int | None], latest: Batch | None
) -> Batch:
    """Reset the sub-environments in `mask`, or all if `latest` is `None`, and return the observations of all.

    `seeds` has one entry per sub-environment. `latest` is used to verify that the unmasked ones were not reset.
    """
    takes_seed_list = isinstance(env.unwrapped, KNOWN_VECTOR_TYPES)
    seed = list(seeds) if takes_seed_list else seeds[int(mask.argmax())]
    if latest is None or mask.all():
        return map_leaves(copy, env.reset(seed=seed)[0])  # type: ignore[arg-type]
    options: dict[str, object] = {"reset_mask": mask}
    if not takes_seed_list:  # ManiSkill's equivalent of `reset_mask`
        options["env_idx"] = torch.as_tensor(np.flatnonzero(mask), device=getattr(env, "device", None))
    with _allow_partial_normalization(env):
        observations = map_leaves(copy, env.reset(seed=seed, options=options)[0])  # type: ignore[arg-type]
    is_known = takes_seed_list or is_maniskill(env.unwrapped)
    if not (is_known or are_equal(take(observations, ~mask), take(latest, ~mask))):
        raise InputError(
            f"{type(env.unwrapped).__name__} ignores options['reset_mask'], and resets episodes that have not ended: "
            "give a function that makes one environment, or a SyncVectorEnv"
        )
    return observations


def require_partial_resets(env: VectorEnv) -> None:
    """Reset a vector environment of an unknown class twice, to reject it before training if it ignores the mask."""
    if env.num_envs > 1 and not isinstance(env.unwrapped, KNOWN_VECTOR_TYPES):
        mask, seeds = np.arange(env.num_envs) == 0, np.zeros(env.num_envs, int)
        first = reset_sub_environments(env, mask, seeds.tolist(), None)
        reset_sub_environments(env, mask, (seeds + 1).tolist(), first)


def are_equal(first: Batch, second: Batch) -> bool:
    """Return whether all corresponding leaves of two batches are equal."""
    results: list[bool] = []
    map_leaves(lambda left, right: results.append(np.array_equal(to_numpy(left), to_numpy(right))), first, second)
    return all(results)


@contextmanager
def _allow_partial_normalization(env: VectorEnv) -> Iterator[None]:
    """Freeze each `NormalizeObservation`, which rejects partial resets to avoid counting observations twice."""
    with ExitStack() as exit_stack:
        while isinstance(env, VectorWrapper):
            if isinstance(env, NormalizeObservation):
                exit_stack.callback(setattr, env, "update_running_mean", env.update_running_mean)
                exit_stack.callback(delattr, env, "reset")
                env.update_running_mean, vars(env)["reset"] = False, partial(VectorObservationWrapper.reset, env)
            env = env.env
        yield
