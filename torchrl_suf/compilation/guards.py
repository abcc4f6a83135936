"""Detects changes to Python values that a trace recorded as constants."""

from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType

from torch import nn
from torch.optim import Optimizer

MAX_DEPTH = 3  # function, object in its closure, attribute of that object
MAX_ENTRIES = 100  # a longer list or dict is assumed to hold data rather than settings

NamedGetter = tuple[str, Callable[[], object]]


class Guards:
    """A snapshot of the Python values that a trace depends on.

    Args:
        optimizer: Its state object, parameter addresses and hyperparameters are guarded.
        roots: The numbers, flags and strings reachable from these objects within `MAX_DEPTH` are guarded.
        ignored_keys: Hyperparameters of `optimizer` that may change.
    """

    def __init__(self, optimizer: Optimizer, roots: Iterable[object], ignored_keys: Container[str]) -> None:
        groups = optimizer.param_groups
        state = optimizer.state  # `load_state_dict` replaces this object and every tensor in it
        visited_ids = {id(optimizer)}
        getters: list[NamedGetter] = [
            ("the optimizer state", lambda: optimizer.state is state and len(optimizer.param_groups)),
            *(("a parameter's address", parameter.data_ptr) for group in groups for parameter in group["params"]),
            *((name, get) for group in groups for name, get in _iterate_members(group) if name not in ignored_keys),
            *(getter for root in roots for getter in _iterate_reachable(root, MAX_DEPTH, visited_ids)),
        ]
        self._snapshot = [(name, get, get()) for name, get in getters if _is_primitive(get())]

    def find_change(self) -> str | None:
        """Return the name of the first value that differs from the snapshot, or `None`."""
        return next((name for name, get, recorded in self._snapshot if not _is_unchanged(get(), recorded)), None)


def _is_primitive(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_primitive, value))
    return isinstance(value, int | float | str)


def _is_unchanged(current: object, recorded: object) -> bool:
    return current is recorded or (_is_primitive(current) and current == recorded)


def _iterate_reachable(root: object, depth: int, visited_ids: set[int]) -> Iterator[NamedGetter]:
    if depth == 0 or id(root) in visited_ids or isinstance(root, ModuleType | type):
        return
    visited_ids.add(id(root))
    if isinstance(root, MethodType | partial):
        wrapped = (root.__func__, root.__self__) if isinstance(root, MethodType) else (root.func, *root.args)
        for child in (*wrapped, getattr(root, "keywords", None)):
            yield from _iterate_reachable(child, depth, visited_ids)
        return
    for name, get in _iterate_members(root):
        yield name, get
        is_submodule = isinstance(get(), nn.Module)
        yield from _iterate_reachable(get(), depth if is_submodule else depth - 1, visited_ids)


def _iterate_members(owner: object) -> Iterator[NamedGetter]:
    if isinstance(owner, FunctionType):
        for name, cell in zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True):
            yield name, partial(getattr, cell, "cell_contents")
        for name in owner.__globals__.keys() & owner.__code__.co_names:
            yield name, partial(owner.__globals__.get, name)
    elif isinstance(owner, list | dict):
        if len(owner) > MAX_ENTRIES:
            return
        if isinstance(owner, dict):
            yield from ((key, partial(owner.get, key)) for key in owner if isinstance(key, str))
        else:
            yield "a list", lambda: tuple(filter(_is_primitive, owner))
    elif hasattr(owner, "__dict__"):
        attributes = vars(owner)
        yield from ((key, partial(attributes.get, key)) for key in attributes if not key.startswith("_"))
        if isinstance(owner, nn.Module):
            yield from ((key, partial(owner._modules.get, key)) for key in owner._modules)
