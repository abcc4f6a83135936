"""Parses a study file, and expands its grid into the settings of each run."""

import json
import math
import re
import tomllib
import zlib
from collections import Counter
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import Any

from torchrl_suf.config.settings import TRAINING_COMMANDS, DecorateSettings, FinetuneSettings
from torchrl_suf.config.validation import validate_settings
from torchrl_suf.errors import InputError
from torchrl_suf.inference.algorithms import resolve_hyperparameters
from torchrl_suf.methods.registry import find_decorate_method, find_finetune_method

MAX_FILE_BYTES, MAX_RUNS = 2**20, 10_000
MAX_LABEL_LENGTH, MAX_NAME_BYTES = 40, 200
TOP_LEVEL_TYPES = {"command": str, "out": str, "settings": dict, "grid": dict}
HYPERPARAMETER_TABLES = ("hyperparameters", "pretrain_hyperparameters")
SEQUENCE_SETTINGS = ("dataset", "hidden", "bound", "action_low", "action_high", "residual_keys")

type TomlTable = dict[str, Any]


@dataclass(frozen=True)
class Study:
    """An expanded study file.

    Attributes:
        command: The training command of every run.
        out: The default output directory.
        runs: The keyword arguments of each run, by directory name.
        legacy_names: Each directory name in release 0.1.0, which included the values of `env_kwargs`.
    """

    command: str
    out: Path
    runs: dict[str, TomlTable]
    legacy_names: dict[str, str] = field(default_factory=dict)


def restore_legacy_names(study: Study, directory: Path) -> Study:
    """Return `study` with the legacy name for each run that release 0.1.0 started in `directory`."""
    existing = {name: legacy for name, legacy in study.legacy_names.items() if (directory / legacy).exists()}
    return replace(study, runs={existing.get(name, name): settings for name, settings in study.runs.items()})


def read_study(path: Path) -> Study:
    """Read the TOML file at `path`, and expand its grid.

    Raises:
        InputError: The file is missing or malformed, or the settings of a run are invalid.
    """
    if not path.is_file():
        raise InputError(f"the study {path} does not exist")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"the file exceeds the limit of {MAX_FILE_BYTES:,} bytes")
        content, default_out = tomllib.loads(path.read_text("utf-8-sig")), Path("runs", path.stem)
        study, legacy_study = (_expand_study(content, default_out, is_legacy) for is_legacy in (False, True))
        return replace(study, legacy_names=dict(zip(study.runs, legacy_study.runs, strict=True)))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8, which TOML requires") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply") from error
    except (tomllib.TOMLDecodeError, InputError) as error:
        raise InputError(f"{path}: {error}") from error


def _expand_study(content: TomlTable, default_out: Path, is_legacy: bool) -> Study:
    for key, value in content.items():
        if key not in TOP_LEVEL_TYPES:
            raise InputError(f"{key} belongs under [settings] or [grid]; the other top-level keys are command and out")
        if not isinstance(value, TOP_LEVEL_TYPES[key]):
            raise InputError(f"{key} must be a {'table' if TOP_LEVEL_TYPES[key] is dict else 'string'}")
    command = content.get("command", "finetune")
    if command not in TRAINING_COMMANDS:
        raise InputError(f"command must be one of {', '.join(TRAINING_COMMANDS)}, not {command!r}")
    grid = _flatten_hyperparameters(content.get("grid", {}))
    axes = [_parse_axis(name, grid[name], is_legacy) for name in sorted(grid)]
    if (run_count := math.prod(map(len, axes))) > MAX_RUNS:
        raise InputError(f"the grid has {run_count:,} runs, but the limit is {MAX_RUNS:,}")
    runs = {}
    for point in product(*(axis.items() for axis in axes)):
        overrides = [item for _, group in point for item in group.items()]
        if duplicates := [key for key, count in Counter(key for key, _ in overrides).items() if count > 1]:
            raise InputError(f"two axes of the grid both set {duplicates[0]}")
        name = ",".join(label for label, _ in point) or "run"
        if len(name.encode()) > MAX_NAME_BYTES:
            name = f"{name[: MAX_NAME_BYTES // 4]}-{compute_digest(name)}"
        runs[name] = _nest_hyperparameters(_normalize_settings(content.get("settings", {})) | dict(overrides))
        _validate_run_settings(command, runs[name])
    return Study(command, Path(content.get("out", default_out)).expanduser(), runs)


def _parse_axis(name: str, values: object, is_legacy: bool) -> dict[str, TomlTable]:
    """Return the settings of each option, by label. `values` lists values of `name`, or names groups of settings."""
    if isinstance(values, list) and values:
        is_secret = name.replace("-", "_") == "env_kwargs" and not is_legacy
        groups = [(compute_digest(x) if is_secret else _format_label(name, x), {name: x}) for x in values]
    elif isinstance(values, dict) and values and all(isinstance(group, dict) for group in values.values()):
        groups = list(values.items())
    else:
        raise InputError(f"grid.{name} must be a list of values, or a table of tables of settings, and not empty")
    options = [(label, _normalize_settings(group)) for label, group in groups]
    labels = [f"{_sanitize_label(name)}={_sanitize_label(label)}" for label, _ in options]
    label_counts = Counter(label.casefold() for label in labels)  # some file systems are case-insensitive
    axis = {
        label if label_counts[label.casefold()] == 1 else f"{label}-{compute_digest(option)}": option[1]
        for label, option in zip(labels, options, strict=True)
    }
    if len(axis) < len(options):
        raise InputError(f"grid.{name} has a duplicate value")
    return axis


def _format_label(name: str, value: object) -> str:
    if isinstance(value, list):
        return "+".join(_format_label(name, item) for item in value)
    return Path(value).stem if isinstance(value, str) and name in ("dataset", "base", "pretrained") else str(value)


def _sanitize_label(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text)[:MAX_LABEL_LENGTH].strip(".")


def compute_digest(value: object) -> str:
    """Return the CRC-32 of `value` as JSON, in hexadecimal. The names of existing study directories depend on it."""
    return f"{zlib.crc32(json.dumps(value, sort_keys=True, default=str).encode()):08x}"


def _normalize_settings(settings: TomlTable) -> TomlTable:
    """Accept the conventions of flags: hyphens in names, and a scalar for a sequence."""
    items = ((key.replace("-", "_"), value) for key, value in _flatten_hyperparameters(settings).items())
    return {key: [value] if key in SEQUENCE_SETTINGS and not isinstance(value, list) else value for key, value in items}


def _flatten_hyperparameters(table: TomlTable) -> TomlTable:
    """Give each hyperparameter a dotted key, so that it can be an axis, and be overridden, by itself."""
    flat: TomlTable = {}
    for key, value in table.items():
        is_nested = key.replace("-", "_") in HYPERPARAMETER_TABLES and isinstance(value, dict)
        flat |= {f"{key}.{name}": item for name, item in value.items()} if is_nested else {key: value}
    return flat


def _nest_hyperparameters(settings: TomlTable) -> TomlTable:
    nested: TomlTable = {}
    for key, value in settings.items():
        table, _, name = key.partition(".")
        if table in HYPERPARAMETER_TABLES and name:
            nested[table] = nested.get(table, {}) | {name: value}
        else:
            nested[key] = value
    return nested


def _validate_run_settings(command: str, settings: TomlTable) -> None:
    settings_class = TRAINING_COMMANDS[command]
    known_keys = [setting.name for setting in fields(settings_class) if setting.name != "out"]
    for key in settings:
        if key not in known_keys:
            suggestion = "".join(f"; did you mean {match}?" for match in get_close_matches(key, known_keys, n=1))
            hint = f" (for a hyperparameter with no flag, write hyperparameters.{key})" * (command != "imitate")
            raise InputError(f"{key} is not a setting of {command} in a study{suggestion}{hint}")
    try:
        json.dumps(settings)
    except TypeError as error:
        raise InputError("no setting accepts a date or a time: quote the value") from error
    validated = validate_settings(settings_class(**settings, out=Path()))
    if isinstance(validated, FinetuneSettings | DecorateSettings):
        (find_finetune_method if command == "finetune" else find_decorate_method)(validated.method)
        if settings.keys() & HYPERPARAMETER_TABLES:  # otherwise an invalid backbone fails only its own run
            resolve_hyperparameters(validated)
