"""Stores nested state in one safetensors file, with the structure as JSON in its header. Nothing is pickled."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from torchrl_suf.errors import InputError

FORMAT_VERSION = 2

type StateDict = dict[str, Any]  # tensors and JSON values, nested in dicts, lists and tuples


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` so that a crash or a full disk leaves either the old file or the new one."""
    partial_path = get_partial_path(path)
    try:
        with partial_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial_path.unlink(missing_ok=True)


def get_partial_path(path: Path) -> Path:
    """Return the temporary path that `write_atomically` uses for `path`."""
    return path.with_name(f".{path.name}.partial")


def require_known_format(path: Path, version: object) -> None:
    """Raise `InputError` unless this release reads the format `version` of the file at `path`."""
    if str(version) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise InputError(f"{path} has format version {version}, but this release reads versions 1 to {FORMAT_VERSION}")


def save_state(path: Path, state: Mapping[str, object]) -> None:
    """Write `state` atomically. It may contain tensors and JSON values, nested in mappings, lists and tuples."""
    tensors: dict[str, torch.Tensor] = {}

    def encode(value: object, name: str) -> object:
        if isinstance(value, torch.Tensor):
            tensors[name] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            return {"tensor": name}
        if isinstance(value, Mapping):  # as pairs, because an optimizer's keys are integers
            return {"dict": [[key, encode(item, f"{name}/{key}")] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            items = [encode(item, f"{name}/{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        return value

    header = {key: json.dumps(encode(value, key)) for key, value in state.items()}
    write_atomically(path, save(tensors, header | {"format_version": str(FORMAT_VERSION)}))


def load_state(path: Path, only: str | None = None) -> StateDict:
    """Read a file written by `save_state`. If `only` is set, load only that top-level entry."""

    def decode(value: object) -> object:
        match value:
            case {"tensor": name}:
                return file.get_tensor(name).clone()
            case {"dict": pairs}:
                return {key: decode(item) for key, item in pairs}
            case {"tuple": items}:
                return tuple(map(decode, items))
            case list():
                return list(map(decode, value))
        return value

    try:
        with safe_open(path, framework="pt") as file:
            header = file.metadata() or {}
            require_known_format(path, header.pop("format_version", None))
            return {key: decode(json.loads(text)) for key, text in header.items() if only in (None, key)}
    except (SafetensorError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def load_weights(module: torch.nn.Module, weights: Mapping[str, object]) -> None:
    """Load `weights` into `module`, raising `InputError` if their names or shapes differ."""
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"the saved weights do not fit the networks: {' '.join(str(error).split())}") from error
