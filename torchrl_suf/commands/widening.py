"""Plans the repetition of a pre-training whose logged actions span less than the environment allows.

An actor's tanh is tied to its action range, so no change of its weights widens the range and preserves its actions.
"""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from torchrl_suf.commands.finetune_task import Task, prepare_task
from torchrl_suf.commands.inputs import RuntimeObjects
from torchrl_suf.config.settings import FinetuneSettings
from torchrl_suf.errors import InputError
from torchrl_suf.runs.directory import Config, Run

logger = logging.getLogger(__name__)

MACHINE_SETTINGS = ("device", "precision", "compile", "threads", "progress")


def plan_widened_pretraining(
    task: Task, pretrained: Run, objects: RuntimeObjects, output_directory: Path
) -> Task | None:
    """The task of `pretrained` within the action bounds of `task`, or `None` if its own bounds stay."""
    stored, env_spaces = pretrained.read_config(), task.config.spaces
    if not stored.spaces.from_data:
        return None
    low, high = stored.spaces.action_low, stored.spaces.action_high
    if not stored.settings.action_low:
        low = np.minimum(low, env_spaces.action_low).tolist()
    if not stored.settings.action_high:
        high = np.maximum(high, env_spaces.action_high).tolist()
    if stored.spaces.spans_actions(low, high):
        return None
    machine = {name: getattr(task.config.settings, name) for name in MACHINE_SETTINGS}
    settings = replace(
        stored.settings, **machine, out=output_directory, logger=None, action_low=tuple(low), action_high=tuple(high)
    )
    widened = _prepare_on_stored_dataset(settings, pretrained, stored, task, objects)
    logger.info(
        "the actions in the dataset of %s span less than the environment's bounds, so its %d pre-training steps are "
        "repeated within those; a pre-training with --action-low and --action-high is used as it is",
        pretrained.path,
        settings.pretrain_steps,
    )
    return widened


def _prepare_on_stored_dataset(
    settings: FinetuneSettings, pretrained: Run, stored: Config, task: Task, objects: RuntimeObjects
) -> Task:
    """Another dataset would give another policy, so the new one is used only if it is a copy."""
    stored_objects = RuntimeObjects(networks=objects.networks, resources=objects.resources)
    try:
        return prepare_task(settings, stored_objects, (pretrained, stored))
    except InputError as error:
        current = task.config.settings
        settings = replace(settings, dataset=current.dataset, columns=current.columns)
        widened = prepare_task(settings, replace(objects, env=None), (pretrained, stored))
        if widened.config.dataset_checksum != stored.dataset_checksum:
            raise InputError(
                f"{pretrained.path} must be pre-trained again on its own dataset, whose actions span less than the "
                f"environment's bounds, but {error}: restore it, or omit --pretrained"
            ) from error
        return widened
