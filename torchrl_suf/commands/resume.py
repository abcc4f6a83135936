"""`resume`: continues a run of any command."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from torchrl_suf.commands.decorate import plan_resumed_decoration
from torchrl_suf.commands.finetune import plan_resumed_finetuning
from torchrl_suf.commands.imitate import plan_imitation
from torchrl_suf.commands.inputs import RuntimeObjects
from torchrl_suf.config.validation import validate_settings
from torchrl_suf.core.storage import write_atomically
from torchrl_suf.errors import PYTHON_OBJECT_PLACEHOLDER, InputError
from torchrl_suf.networks import Networks
from torchrl_suf.runs.directory import Config, Run
from torchrl_suf.runs.migrations import FORMAT_1_TIME_LIMIT
from torchrl_suf.training.device import apply_resource_settings
from torchrl_suf.training.loop import run_training

logger = logging.getLogger(__name__)


def resume(
    run: str | os.PathLike[str],
    *,
    steps: int | None = None,
    env: object = None,
    networks: Networks | None = None,
    base: object = None,
) -> Run:
    """Continues a run from its last checkpoint, and returns it.

    Args:
        run: The run directory.
        steps: Extends the run to this many online steps, or decisions if it counts those.
        env: The environment, if the run was given a Python object.
        networks: The custom networks, if the run used any.
        base: The base, if the run was given a Python object.
    """
    run, keywords = Run.open(run), {"env": env}
    objects = RuntimeObjects.extract_from(keywords, networks=networks)
    with run.lock_directory(), objects.resources:
        config = run.read_config()
        if steps is not None:
            config = _extend_budget(config, steps)
        if config.original_format_version == 1:
            config = replace(config, default_time_limit=FORMAT_1_TIME_LIMIT)
        if base is not None and config.command != "decorate":
            raise InputError(f"{run.path} is a run of {config.command}, which has no base")
        # The stored environment is not passed as a setting, because that would count as the user's trust in its code.
        settings = replace(config.settings, env=keywords["env"] if config.env else config.settings.env, env_kwargs={})
        with apply_resource_settings(settings):
            if config.command == "decorate":
                plan = plan_resumed_decoration(run, config, settings, objects, base)
            else:
                plan_training = plan_resumed_finetuning if config.command == "finetune" else plan_imitation
                plan = plan_training(run, config, replace(settings, dataset=()), objects)
            _require_unchanged(config, plan.config)
            with _restore_on_failure(run):
                run.write_config(config)
                run_training(run, plan)
    return run


@contextmanager
def _restore_on_failure(run: Run) -> Iterator[None]:
    """A command that fails before it has collected anything leaves the budget, and a finished run, as they were."""
    is_finished = run.summary_file.exists() and run.checkpoint.exists()
    contents = {path: path.read_bytes() for path in [run.config] + [run.checkpoint] * is_finished}

    def list_collected_files() -> set[tuple[str, int]]:
        return {(path.name, path.stat().st_mtime_ns) for path in run.collected.glob("[0-9]*")}

    collected_files = list_collected_files()
    try:
        yield
    except Exception:
        if list_collected_files() <= collected_files:
            for path, content in contents.items():
                if path.read_bytes() != content:
                    write_atomically(path, content)
        raise


def _extend_budget(config: Config, steps: int) -> Config:
    name = "decisions" if config.settings.steps is None else "steps"
    budget = getattr(config.settings, name)
    if steps < budget:
        raise InputError(f"steps can only extend the run, which has {budget}")
    if steps > budget and config.command == "imitate":
        raise InputError("a run of imitate cannot be extended: its learning rate follows its length")
    if steps > budget and config.env is None:
        raise InputError("the run has no environment: continue with finetune --pretrained RUN --env ID")
    return replace(config, settings=validate_settings(replace(config.settings, **{name: steps})))


def _require_unchanged(stored: Config, current: Config) -> None:
    if current.dataset_checksum != stored.dataset_checksum:
        names = ", ".join(stored.settings.dataset)
        if stored.original_format_version > 1:
            raise InputError(f"the dataset {names} has changed since the run began")
        # Format 1 dropped final rewards and misread some endings, so its checksum cannot tell the two apart.
        logger.warning("the dataset %s has changed, or was misread when the run began: it continues as read now", names)
    stored_env, current_env = stored.settings.env, current.settings.env
    if stored_env != PYTHON_OBJECT_PLACEHOLDER and current_env.split(":")[-1] != stored_env.split(":")[-1]:
        raise InputError(f"the run's environment is {stored_env}, not {current_env}")
    if current.spaces != stored.spaces:
        raise InputError(f"the observations or actions of {stored_env} have changed since the run began")
    if current.residual_sizes != stored.residual_sizes:
        change = f"{stored.residual_sizes} is {current.residual_sizes}"
        raise InputError(f"the base has changed since the run began: {change}")
    for package, version in current.versions.items():
        if version != stored.versions.get(package):
            logger.warning("the run began with %s %s, not %s", package, stored.versions.get(package), version)
