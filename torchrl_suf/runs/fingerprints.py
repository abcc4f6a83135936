"""Identifies the environment and the base of a run by their content, where its settings cannot.

A fingerprint is a SHA-256 digest of the user's code, parameters and weights, without seeds and episode state. Nothing
is reset, stepped or called to compute it.
"""

import hashlib
import logging
import os
import random
import socket
import types
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from functools import partial
from inspect import isfunction, ismemberdescriptor

import gymnasium as gym
import numpy as np
import torch

from torchrl_suf.bases.adapters import OnnxModel
from torchrl_suf.bases.introspection import (
    find_references,
    get_attributes,
    get_closure,
    has_base_class,
    is_library_code,
    unwrap_member,
)
from torchrl_suf.bases.resources import is_connection
from torchrl_suf.core.storage import load_state
from torchrl_suf.policies.modules import PolicyModule
from torchrl_suf.runs.directory import BASE_ONNX, BASE_RUN, Run
from torchrl_suf.runs.episode_state import find_state_attributes

INCOMPLETE_SUFFIX = "-incomplete"  # part of the object was unreadable, so equal digests do not prove equality
SEED_NAMES = {"seed", "_seed", "_np_random", "_np_random_seed"}
GENERATED_MEMBERS = {"_abc_impl", "__annotate_func__"}
STATE_TYPES = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator, torch.device)
HANDLE_TYPES = (logging.Logger, weakref.ref, *weakref.ProxyTypes)
SCALAR_TYPES = (type(None), bool, int, float, complex, str, range, slice, type(...), np.dtype, torch.dtype, Enum)


def compute_fingerprints(env: object = None, base: object = None) -> dict[str, str]:
    """Return a fingerprint under the name of each argument that is not `None`.

    Args:
        env: An environment instance or factory.
        base: A base policy.
    """
    objects = {"env": env, "base": base}
    return {role: _Hasher(role).compute_fingerprint(value) for role, value in objects.items() if value is not None}


def compute_stored_base_fingerprint(run: Run) -> str | None:
    """Return the fingerprint of the base that is stored in `run`, or `None` if it stores none."""
    if (run.path / BASE_ONNX).is_file():
        return hashlib.sha256((run.path / BASE_ONNX).read_bytes()).hexdigest()
    if not (base_run := Run(run.path / BASE_RUN)).checkpoint.is_file():
        return None
    weights = load_state(base_run.checkpoint, only="policies")["policies"]["last"]
    return _Hasher("base").compute_fingerprint([weights, compute_stored_base_fingerprint(base_run)])


class _Hasher:
    def __init__(self, role: str) -> None:
        self._role = role
        self._digests: dict[int, tuple[object, bytes]] = {}  # references the objects, so that ids stay unique
        self._state_attributes: dict[type, set[str]] = {}
        self._is_complete = True

    def compute_fingerprint(self, value: object) -> str:
        try:
            return self._hash(value).hex() + ("" if self._is_complete else INCOMPLETE_SUFFIX)
        except Exception:  # user objects can raise any error, and a fingerprint is optional
            return INCOMPLETE_SUFFIX

    def _hash(self, value: object) -> bytes:
        if isinstance(value, SCALAR_TYPES):
            return hashlib.sha256(repr(value).encode(errors="backslashreplace")).digest()
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(value).digest()
        if id(value) not in self._digests:
            self._digests[id(value)] = value, b"cycle"
            digests = [self._hash(part) for part in [type(value).__qualname__, *self._get_parts(value)]]
            self._digests[id(value)] = value, hashlib.sha256(b"".join(digests)).digest()
        return self._digests[id(value)][1]

    def _get_parts(self, value: object) -> Iterable[object]:
        """Return the components that identify `value`, in an order that is the same in every process."""
        match value:
            case torch.Tensor():
                content = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
                return [value.dtype, tuple(value.shape), content.tobytes()]
            case np.ndarray() | np.generic():
                return [value.dtype, value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
            case list() | tuple() | deque():
                return value
            case set() | frozenset():
                return sorted(map(self._hash, value))
            case dict() | types.MappingProxyType():
                return [(key, item) for key, item in value.items() if key not in SEED_NAMES]
            case os.PathLike():
                return [os.fspath(value)]
            case types.ModuleType():
                return [value.__name__]
            case np.ufunc(__name__=name) if getattr(np, name, None) is value:
                return [name]
            case types.CodeType():
                return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
            case types.FunctionType():
                return self._get_function_parts(value)
            case types.MethodType():
                return [value.__func__, value.__self__]
            case types.BuiltinMethodType():
                return [value.__qualname__, value.__self__]
            case partial():
                return [value.func, value.args, dict(sorted(value.keywords.items()))]
            case type():
                return _get_class_parts(value)
        return self._get_instance_parts(value)

    def _get_function_parts(self, function: types.FunctionType) -> list[object]:
        is_library = is_library_code(function)
        variables = get_closure(function) if is_library else find_references(function)
        code = function.__code__
        argument_names = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(reversed(argument_names), reversed(function.__defaults__ or ()), strict=False))
        # The seed that a factory passes on is not part of the task. A base may select its weights by it.
        ignored_names = SEED_NAMES if self._role == "env" else ()
        named_values = (variables | defaults | (function.__kwdefaults__ or {})).items()
        values = sorted((name, value) for name, value in named_values if name.rpartition(".")[2] not in ignored_names)
        return [(function.__module__, function.__qualname__) if is_library else code, values]

    def _get_instance_parts(self, value: object) -> Iterable[object]:
        cls = type(value)
        if isinstance(value, socket.socket):
            with suppress(OSError):
                return [value.getpeername()]
        if isinstance(value, STATE_TYPES + HANDLE_TYPES) or is_connection(value) or cls.__name__ == "MjData":
            return []
        if isinstance(value, OnnxModel):
            return [value.content]
        attributes = get_attributes(value)
        if isinstance(value, PolicyModule):
            return [value.state_dict(), value.explore]
        if has_base_class(value, "stable_baselines3", "BaseAlgorithm"):  # the rest is training state
            normalizer = get_attributes(attributes["_vec_normalize_env"])
            names = ("norm_obs", "obs_rms", "clip_obs", "epsilon")
            return [cls, attributes["policy"], *(normalizer.get(name) for name in names)]
        if has_base_class(value, "onnxruntime", "InferenceSession"):
            return [attributes["_model_bytes"] or OnnxModel(str(attributes["_model_path"])).content]
        if not attributes and (is_library_code(cls) or "__dict__" not in dir(cls)):
            return self._get_native_parts(value)
        if cls not in self._state_attributes:
            self._state_attributes[cls] = find_state_attributes(cls) | {"training"}
        parameters = {name: item for name, item in attributes.items() if name not in self._state_attributes[cls]}
        was_complete, digest = self._is_complete, self._hash(dict(sorted(parameters.items())))
        if isinstance(value, gym.Env) and (attributes.get("spec") is not None or "_ezpickle_args" in attributes):
            self._is_complete = was_complete  # its recorded arguments determine its native simulator
        return [cls, digest]

    def _get_native_parts(self, value: object) -> Iterable[object]:
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # native types raise errors of any type
            self._is_complete = False
            return []
        return [reduced] if isinstance(reduced, str) else reduced[1:3]


def _get_class_parts(cls: type) -> list[object]:
    if is_library_code(cls):
        return [cls.__module__, cls.__qualname__]
    members = {name: unwrap_member(member) for name, member in vars(cls).items() if name not in GENERATED_MEMBERS}
    defined_members = {
        name: member
        for name, member in sorted(members.items())
        if isfunction(member) or not (name.startswith("__") or ismemberdescriptor(member))
    }
    return [cls.__name__, cls.__bases__, defined_members]
