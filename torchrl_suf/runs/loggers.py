"""The TensorBoard or W&B logger of a run. It receives the metrics, and nothing that can hold `env_kwargs`."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from types import ModuleType

from torchrl.record.loggers import Logger, get_logger

from torchrl_suf.core.storage import write_atomically
from torchrl_suf.errors import import_extra
from torchrl_suf.runs.directory import Run

# Matches the label of an `env_kwargs` axis in a study's directory names, also inside the label of a `base` axis.
ENV_KWARGS_IN_PATH = re.compile(r"env[-_]kwargs[=_][^,/\\]*")
WANDB_ID_FILE = "wandb_run_id"
WANDB_SETTINGS = {
    "console": "off",  # warnings and tracebacks quote the arguments of the environment
    "x_disable_meta": True,  # the command line
    "x_disable_machine_info": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
    "save_code": False,  # the script or the notebook
    "disable_code": True,
    "disable_git": True,  # the diff
    "disable_job_creation": True,
}


@contextmanager
def open_logger(name: str | None, run: Run) -> Iterator[Logger | None]:
    """Open the TorchRL logger `name` in the `logs` directory of `run`, or yield `None` if `name` is `None`."""
    if name is None:
        yield None
        return
    directory, run_name = run.path / "logs", ENV_KWARGS_IN_PATH.sub("env_kwargs", run.path.resolve().name)
    logger = _open_wandb(directory, run_name) if name == "wandb" else get_logger(name, str(directory), run_name)
    with closing(logger):
        yield logger


def _open_wandb(directory: Path, run_name: str) -> Logger:
    wandb = import_extra("wandb", "logger=wandb", "wandb")
    has_active_run = wandb.run is not None
    options = {
        "project": "torchrl-suf",
        "id": _read_wandb_id(directory),
        "reinit": "create_new",  # by default, `wandb.init` returns or finishes the user's active run
        "settings": WANDB_SETTINGS | ({"silent": True} if has_active_run else {}),  # that run records the console
        "log_env_packages": False,
    }
    with _clear_process_run_id(wandb) if has_active_run else nullcontext():
        logger = get_logger("wandb", str(directory), run_name, wandb_kwargs=options)
    write_atomically(directory / WANDB_ID_FILE, str(logger.experiment.id).encode())
    return logger


def _read_wandb_id(directory: Path) -> str | None:
    """Return the id of the W&B run to resume, if there is one."""
    with suppress(FileNotFoundError):
        return (directory / WANDB_ID_FILE).read_text().strip()
    # Release 0.1.0 left the id only in the name of W&B's directory: [offline-]run-DATE_TIME-ID.
    sessions = sorted(path.name.partition("run-")[2] for path in directory.glob("wandb/*run-*-*"))
    return sessions[-1].partition("-")[2] if sessions else None


@contextmanager
def _clear_process_run_id(wandb: ModuleType) -> Iterator[None]:
    """Unset the process-wide run id of `WANDB_RUN_ID`, a sweep agent or Launch, which the user's active run has."""
    settings = wandb.setup().settings
    previous_values = settings.run_id, settings.sweep_id, settings.launch
    settings.run_id, settings.sweep_id, settings.launch = None, None, False
    try:
        yield
    finally:
        settings.run_id, settings.sweep_id, settings.launch = previous_values
