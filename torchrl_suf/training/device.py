"""Applies the device, precision and thread settings of a run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch

from torchrl_suf.config.settings import RunSettings
from torchrl_suf.errors import InputError, TrainingError
from torchrl_suf.networks.mlp import has_native_bf16

SIZE_SETTINGS = {"batch_size", "hidden", "width", "critics", "cql_samples", "critic_width", "history", "envs", "steps"}
CPU_ALLOCATION_FAILURE = re.compile(r"DefaultCPUAllocator|std::bad_alloc|Cannot allocate memory")


def resolve_device(settings: RunSettings) -> tuple[torch.device, torch.dtype]:
    """Return the training device and the dtype of the hidden layers.

    Raises:
        InputError: `settings.device` is unavailable, or the package of `settings.logger` is not installed.
    """
    if settings.logger is not None and find_spec(settings.logger) is None:
        raise InputError(f"--logger {settings.logger} needs that package: pip install {settings.logger}")
    name = settings.device if settings.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"the device {name} cannot be used: {str(error).splitlines()[0]}") from error
    uses_bf16 = settings.precision == "bf16" or (settings.precision == "auto" and has_native_bf16(device))
    return device, torch.bfloat16 if uses_bf16 else torch.float32


@contextmanager
def apply_resource_settings(settings: RunSettings) -> Iterator[None]:
    """Apply `settings.threads` temporarily, and convert an allocation failure into a `TrainingError`.

    The error lists the settings that determine memory use.
    """
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(settings.threads or previous_thread_count)
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # The CPU allocator raises a plain RuntimeError.
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or CPU_ALLOCATION_FAILURE.search(str(error))):
            raise
        values = {name.replace("_", "-"): value for name, value in vars(settings).items() if name in SIZE_SETTINGS}
        flags = (f"--{name}" if value is None else f"--{name} ({value})" for name, value in values.items())
        raise TrainingError(f"out of memory: lower one of {', '.join(flags)}") from error
    finally:
        torch.set_num_threads(previous_thread_count)
