"""Derives independent seeds from a run's seed, and saves and restores torch's RNG state."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum

import numpy as np
import torch


class Stream(IntEnum):
    """The purpose of a derived seed. Changing a value changes the results of existing runs."""

    PRETRAINING = 0
    FINETUNING = 1
    COLLECTION = 2
    EVALUATION = 3
    DIAGNOSTICS = 4
    POST_TRAINING = 5
    INITIAL_WEIGHTS = 6
    TRIALS = 7
    REPORT = 8


def derive_seed(seed: int, stream: Stream, *indices: int) -> int:
    """Return a seed that is unique to `stream` and `indices`, and below 2**31 so that every simulator accepts it."""
    return int(np.random.SeedSequence(seed, spawn_key=(stream, *indices)).generate_state(1)[0]) >> 1


def preserve_rng_state(enabled: bool = True) -> AbstractContextManager[None]:
    """Restore torch's CPU and CUDA RNG states on exit, without initializing CUDA."""
    gpu_indices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return torch.random.fork_rng(devices=gpu_indices, enabled=enabled)


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed torch within the context, and restore its RNG state on exit."""
    with preserve_rng_state():
        torch.manual_seed(seed)
        yield
