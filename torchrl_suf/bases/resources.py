"""Finds the connections and the neural networks that a base refers to, without calling or copying it."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import NamedTuple
from weakref import ProxyTypes

from torch import nn

from torchrl_suf.bases.introspection import (
    find_references,
    get_attributes,
    get_closure,
    get_instructions,
    get_package,
    get_used_names,
    has_base_class,
    is_library_code,
    unwrap_member,
)

ENTRY_POINTS = ("__call__", "forward", "predict", "reset")
# A client that connects for each request holds no socket in between, but its code refers to one of these.
CONNECTION_PACKAGES = {"_socket", "_thread", "http", "multiprocessing", "socket", "subprocess", "urllib", "xmlrpc"}
CONNECTION_PACKAGES |= {"aiohttp", "grpc", "httpx", "requests", "urllib3", "websocket", "websockets", "zmq"}
CONNECTION_PACKAGES |= {"ray", "rclpy", "redis", "rospy", "serial"}
# Their locks and streams are not connections of the base.
LOCAL_PACKAGES = {"gymnasium", "logging", "numpy", "tensordict", "torch", "torchrl", "tqdm"}


class Resources(NamedTuple):
    """Whether a base refers to a connection (a socket, a pipe, a lock or a client) and to a neural network."""

    has_connection: bool
    has_network: bool


def is_connection(value: object) -> bool:
    """Return whether `value` has a file descriptor or is an instance of a class in `CONNECTION_PACKAGES`."""
    return any(get_package(cls) in CONNECTION_PACKAGES or "fileno" in vars(cls) for cls in type(value).__mro__)


def find_resources(policy: object) -> Resources:
    """Searches the attributes of `policy`, and the code that a call or a reset can reach."""
    has_connection = has_network = False
    pending, used_names = [policy], set(ENTRY_POINTS)
    visited: dict[int, object] = {}  # it keeps the objects alive, so that their ids stay unique
    classes: set[type] = set()
    while pending:
        value = pending.pop()
        if id(value) not in visited and type(value) not in ProxyTypes:  # `isinstance` raises for a dead proxy
            visited[id(value)] = value
            if _is_inference_engine(value):
                has_network = True
            elif is_connection(value) or _is_networking_object(value) or _imports_networking_package(value):
                has_connection = True
            else:
                has_network |= isinstance(value, nn.Module)
                pending += _get_children(value)
                used_names.update(get_used_names(value) if isinstance(value, FunctionType) else ())
                classes.add(value if isinstance(value, type) else type(value))
        if not pending:
            pending = [member for member in _get_members(classes, used_names) if id(member) not in visited]
    return Resources(has_connection, has_network)


def _get_members(classes: set[type], names: set[str]) -> Iterator[object]:
    for cls in {parent for child in classes for parent in child.__mro__}:
        if get_package(cls) not in {*LOCAL_PACKAGES, "builtins"}:
            yield from (unwrap_member(member) for name, member in vars(cls).items() if name in names)


def _is_inference_engine(value: object) -> bool:
    """These are not traversed: a Stable-Baselines3 model holds the pipes of its training environments."""
    classes = (("stable_baselines3", "BaseAlgorithm"), ("onnxruntime", "InferenceSession"))
    return any(has_base_class(value, package, name) for package, name in classes)


def _imports_networking_package(value: object) -> bool:
    if not isinstance(value, FunctionType) or get_package(value) in LOCAL_PACKAGES:
        return False
    imports = (item.argval for item in get_instructions(value) if item.opname == "IMPORT_NAME")
    return any(name.partition(".")[0] in CONNECTION_PACKAGES for name in imports)


def _get_children(value: object) -> Iterable[object]:
    if isinstance(value, str | bytes | int | float | ModuleType | type):
        return ()
    if isinstance(value, FunctionType):
        return _get_function_children(value)
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, BuiltinMethodType):
        return [value.__self__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if get_package(type(value)) in LOCAL_PACKAGES and not isinstance(value, nn.Module):
        return ()
    return get_attributes(value).values()


def _get_function_children(function: FunctionType) -> list[object]:
    if get_package(function) in {*LOCAL_PACKAGES, "torchrl_suf"}:  # a decorator's closure holds the user's function
        return [value for value in get_closure(function).values() if callable(value)]
    references = list(find_references(function).values())
    if is_library_code(function):  # following its globals would reach most of the process
        references = [*filter(_is_networking_object, references), *get_closure(function).values()]
    return [*references, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def _is_networking_object(value: object) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in CONNECTION_PACKAGES
    return get_package(value if isinstance(value, FunctionType | type) else type(value)) in CONNECTION_PACKAGES
