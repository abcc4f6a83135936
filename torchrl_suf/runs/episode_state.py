"""Finds the attributes of an environment or a base that change while it runs, and so are not its parameters."""

from collections.abc import Iterator
from dis import Instruction
from functools import cached_property
from itertools import pairwise
from types import FunctionType

from torchrl_suf.bases.introspection import find_reachable_members, get_instructions

ENTRY_POINTS = ("reset", "step", "render", "close", "_reset", "_step", "__call__", "forward", "predict")


def find_state_attributes(cls: type) -> set[str]:
    """Return the attributes that `ENTRY_POINTS` modify, except those that `__init__` computes from its arguments."""
    members = [item for parent in cls.__mro__ for item in vars(parent).items()]
    cached = {name for name, member in members if isinstance(member, cached_property)}
    properties = [name for name, member in members if isinstance(member, property)]  # a getter may fill a cache
    methods = _find_methods(cls, [*ENTRY_POINTS, *properties])
    modified = {name for method in methods for name in _find_modified_attributes(method)}
    parameters = {name for method in _find_methods(cls, ["__init__"]) for name in _find_parameters(method)}
    return cached | (modified - parameters)


def _find_methods(cls: type, entry_points: list[str]) -> list[FunctionType]:
    members = find_reachable_members(cls, entry_points)
    return [member for member in members if isinstance(member, FunctionType) and member.__code__.co_argcount]


def _get_loaded_variables(instruction: Instruction) -> tuple[str, ...]:
    if "LOAD_FAST" not in instruction.opname and instruction.opname != "LOAD_DEREF":
        return ()
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _get_line(instruction: Instruction) -> int | None:
    return instruction.positions.lineno if instruction.positions else None


def _find_modified_attributes(method: FunctionType) -> Iterator[str]:
    instructions, self_name = get_instructions(method), method.__code__.co_varnames[0]
    for (load, access), (_, next_instruction) in pairwise(pairwise(instructions)):
        if _get_loaded_variables(load)[-1:] != (self_name,):
            continue
        if access.opname == "STORE_ATTR" or (access.opname == "LOAD_ATTR" and next_instruction.argval == "append"):
            yield access.argval
        elif access.opname == "COPY" and next_instruction.opname == "LOAD_ATTR":  # self.name += value
            yield next_instruction.argval


def _find_parameters(method: FunctionType) -> Iterator[str]:
    """Yield the attributes that `method` assigns on a line that reads any variable other than `self`."""
    instructions, self_name = get_instructions(method), method.__code__.co_varnames[0]
    reading_lines = {_get_line(item) for item in instructions if set(_get_loaded_variables(item)) - {self_name}}
    statement_lines: set[int | None] = set()  # a statement may span several lines
    for instruction in instructions:
        statement_lines.add(_get_line(instruction))
        if instruction.opname == "STORE_ATTR" and statement_lines & reading_lines:
            yield instruction.argval
        if instruction.opname.startswith("STORE_") or instruction.opname == "POP_TOP":
            statement_lines = set()
