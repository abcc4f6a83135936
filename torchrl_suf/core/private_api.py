"""The private APIs of libraries that are used outside `compilation`, except for the protected members of subclasses."""

from collections.abc import Iterable

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import ReplayBuffer
from torchrl.objectives import LossModule
from torchrl.objectives.utils import _vmap_func as vmap_module  # noqa: F401
from torchrl.trainers import Trainer

set_grad_enabled = torch._C._set_grad_enabled  # the public context manager costs more than a small network


def clear_trainer_logs(trainer: Trainer) -> None:
    """A `Trainer` keeps every logged value in memory."""
    trainer._log_dict.clear()


def unshare_log_counters(trainer: Trainer) -> None:
    """They are a class attribute, which all trainers would otherwise share."""
    trainer._last_log = dict(trainer._last_log)


def get_trainer_modules(trainer: Trainer) -> Iterable[object]:
    return trainer._modules.values()


def has_target_updaters(loss: LossModule) -> bool:
    return all(loss._has_update_associated.values())


def has_sample_unit(buffer: ReplayBuffer) -> bool:
    return buffer._sample_unit is not None


def set_buffer_counts(buffer: ReplayBuffer, length: int, write_count: int) -> None:
    buffer.storage._len, buffer.writer._write_count = length, write_count


def set_unvalidated(tensordict: TensorDictBase, key: str, values: Tensor) -> None:
    """`set` without its validation of the shape and the device."""
    tensordict._set_str(key, values, inplace=False, validated=True)
