"""Exceptions that the CLI prints as one line without a traceback, and helpers that raise or format them."""

from collections.abc import Collection
from importlib import import_module
from pathlib import Path
from types import ModuleType

PYTHON_OBJECT_PLACEHOLDER = "<object>"  # replaces a Python object in a run's JSON settings


class InputError(ValueError):
    """A setting, file or environment is invalid. The message names the cause."""


class TrainingError(RuntimeError):
    """Training cannot continue. The last checkpoint is intact."""


class EnvironmentFailure(TrainingError):
    """The environment raised an exception, lost a worker process or returned a non-finite value."""


def format_exception(error: BaseException) -> str:
    """Return `"Type: message"` on one line, with the message truncated to 500 characters."""
    return ": ".join(filter(None, [type(error).__name__, " ".join(str(error).split())[:500]]))


def describe_error(error: BaseException) -> str:
    """Format `error` on one line, omitting the type name for this package's own exceptions."""
    return " ".join(str(error).split()) if isinstance(error, InputError | TrainingError) else format_exception(error)


def require_new_directory(path: Path, allowed_paths: Collection[Path] = ()) -> None:
    """Raise `InputError` unless `path` is absent or contains only a lock file and the paths in `allowed_paths`."""
    if path.exists() and (not path.is_dir() or set(path.iterdir()) - {path / ".lock", *allowed_paths}):
        raise InputError(f"{path} already exists and is never overwritten: choose another --out")


def import_extra(module: str, purpose: str, extra: str) -> ModuleType:
    """Import the optional `module`, or raise an `InputError` that names `purpose` and the `extra` to install."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(f"{purpose} needs an extra: pip install 'torchrl-suf[{extra}]'") from error
