"""Inspects the attributes and references of a Python object without running any of its code."""

import dis
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import PurePath
from types import CodeType, FunctionType, MemberDescriptorType

IMMUTABLE_TYPE_FLAG = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, which no class statement sets

type Instructions = list[dis.Instruction]


def get_package(definition: type | FunctionType) -> str:
    """Return the top-level package that defines `definition`."""
    return str(definition.__module__).partition(".")[0]


def is_library_code(definition: type | FunctionType) -> bool:
    """Whether `definition` belongs to this package, an installed package, the standard library or C code."""
    if isinstance(definition, type) and definition.__flags__ & IMMUTABLE_TYPE_FLAG:
        return True
    if (package := get_package(definition)) == "__main__":
        return False
    path = getattr(sys.modules.get(definition.__module__), "__file__", None) or ""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(PurePath(path).parts)
    return is_installed or package == "torchrl_suf" or package in sys.stdlib_module_names


def has_base_class(value: object, package: str, name: str) -> bool:
    """`isinstance` for a class of an optional package, which is not imported."""
    return any(cls.__name__ == name and get_package(cls) == package for cls in type(value).__mro__)


def get_attributes(value: object) -> dict[str, object]:
    """The entries of `__dict__` and `__slots__`. It bypasses `__getattr__`, which a proxy would send to its server."""
    attributes: dict[str, object] = {}
    with suppress(AttributeError):
        attributes |= object.__getattribute__(value, "__dict__")
    for cls in type(value).__mro__:
        for name, member in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(member, MemberDescriptorType):
                with suppress(AttributeError):
                    attributes[name] = member.__get__(value)
    return attributes


def unwrap_member(member: object) -> object:
    """The function behind a property, a static method or a class method. Other class members are returned as is."""
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    if isinstance(member, property):
        return member.fget
    return member.func if isinstance(member, cached_property) else member


def find_reachable_members(cls: type, entry_points: Iterable[str]) -> list[object]:
    """The members of `cls` and its base classes that are named in `entry_points`, or transitively by their code."""
    members, pending, visited = [], list(entry_points), set()
    while pending:
        if (name := pending.pop()) in visited:
            continue
        visited.add(name)
        for member in (unwrap_member(vars(parent)[name]) for parent in cls.__mro__ if name in vars(parent)):
            while isinstance(member, FunctionType) and "__wrapped__" in vars(member):
                member = vars(member)["__wrapped__"]
            members.append(member)
            if isinstance(member, FunctionType):
                pending += get_used_names(member)
    return members


def get_used_names(function: FunctionType) -> list[str]:
    """Return the global and attribute names in the code of `function` and of the functions nested in it."""
    return [name for code in _iterate_code(function.__code__) for name in code.co_names]


def get_instructions(function: FunctionType) -> Instructions:
    """The bytecode of `function` and of the functions nested in it."""
    instructions = (item for code in _iterate_code(function.__code__) for item in dis.get_instructions(code))
    return [instruction for instruction in instructions if instruction.opname != "EXTENDED_ARG"]


def get_closure(function: FunctionType) -> dict[str, object]:
    """Return the assigned closure variables of `function` by name."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable is not assigned yet
            variables[name] = cell.cell_contents
    return variables


def find_references(function: FunctionType) -> dict[str, object]:
    """The global and closure variables that `function` reads. For `args.gain` that is the attribute, not `args`."""
    closure, instructions, references = get_closure(function), get_instructions(function), {}
    for index, instruction in enumerate(instructions):
        scope = {"LOAD_GLOBAL": function.__globals__, "LOAD_DEREF": closure}.get(instruction.opname, {})
        if scope and instruction.argval in scope:
            path, value = _follow_lookups(instruction.argval, scope[instruction.argval], instructions, index + 1)
            references[path] = value
    return references


def _follow_lookups(path: str, value: object, instructions: Instructions, index: int) -> tuple[str, object]:
    """Resolves the `.name`, `["name"]` and `.get("name")` lookups that start at `instructions[index]`."""
    while index + 1 < len(instructions):
        first, second = instructions[index : index + 2]
        if isinstance(value, dict) or value is os.environ:
            is_subscript = second.argrepr == "[]" or second.opname == "BINARY_SUBSCR"  # the latter before Python 3.14
            is_get = first.opname == "LOAD_ATTR" and first.argval == "get"
            key = first if is_subscript else second
            if not (is_subscript or is_get) or key.opname != "LOAD_CONST" or not isinstance(key.argval, str):
                break
            path, value, index = f"{path}.{key.argval}", value.get(key.argval), index + 2
        elif first.opname == "LOAD_ATTR" and not isinstance(value, type) and first.argval in get_attributes(value):
            path, value, index = f"{path}.{first.argval}", get_attributes(value)[first.argval], index + 1
        else:
            break
    return path, value


def _iterate_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code(constant)
