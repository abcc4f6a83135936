"""Assigns roles, such as observation or reward, to a file's columns by conventional or user-specified names."""

import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from torchrl_suf.errors import InputError

FORMAT_VERSION = 2
OBSERVATION_PATTERN = r"(observations?|obs|states?)"
VECTOR_ROLES = {  # each may span several columns, as in `obs_0`, `obs_1`
    "next_observation": rf"(next|new)_?{OBSERVATION_PATTERN}|{OBSERVATION_PATTERN}_next",
    "observation": OBSERVATION_PATTERN,
    "action": r"actions?|acts?",
}
SCALAR_ROLES = {
    "reward": r"(next_)?(rewards?|rews?)",
    "terminated": r"(next_)?(terminated|terminations?)",
    "truncated": r"(next_)?(truncated|truncations?|time_?outs?)",
    "done": r"(next_|is_)?dones?",
    "terminal": r"(is_)?terminals?",
    "episode": r"(episodes?|ep|traj|trajectory)(_?(ids?|index|idx|number|num|no))?",
    "step": r"(time_?)?steps?|(step|frame)_(index|idx|id)",
    "episode_starts": r"episode_starts?|is_first",
    "episode_terminals": r"episode_terminals|is_last",
    "episode_lengths": r"episode_lengths",
}
# Unrelated data often has these names, so an automatically matched column is used only if its values are valid.
OPTIONAL_ROLES = {  # patterns in order of priority
    "success": (r"(next_|infos?_)?success(es)?", r"(next_|infos?_)?is_?success", r"episode_success|succeeded"),
    "time": (r"time_?stamps?(_[mun]?s)?", r"date_?time", r"time(_[mun]?s)?"),
}
ROLES = (*VECTOR_ROLES, *SCALAR_ROLES, *OPTIONAL_ROLES)
EXCLUDED_SUFFIX_PATTERN = r"log_?probs?|next|.*_next|next_.*"
UNIT_PATTERN = r"[(\[]([^\d][^)\]]*)[)\]]\s*$"

Columns = Mapping[str, str | Sequence[str]]
Roles = dict[str, list[str]]  # the column names of each role, in order


@dataclass(frozen=True)
class ColumnSelection:
    """How a reader selects and orders columns."""

    columns: Columns = field(default_factory=dict)
    column_order: Mapping[str, Sequence[str]] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION
    order_source: str = "the stored run"  # the origin of `column_order` in messages

    def __post_init__(self) -> None:
        if unknown := self.columns.keys() - set(ROLES):
            raise InputError(f"columns has no role {min(unknown)}; the roles are {', '.join(ROLES)}")
        if self.columns.get("step") and self.columns.get("time"):
            raise InputError("columns names both a step and a time; specify only one of them to order the rows")

    @property
    def optional_roles(self) -> set[str]:
        return OPTIONAL_ROLES.keys() - self.columns.keys()


def find_roles(names: Sequence[str], selection: ColumnSelection, vector_names: Collection[str] = ()) -> Roles:
    """Returns the ordered column names of each role in the file. `vector_names` have several elements per row."""
    specified = {"step": [], **selection.columns} if selection.columns.get("time") else selection.columns
    roles = {role: match_patterns(role, patterns, names, selection) for role, patterns in specified.items()}
    assigned = {name for matched in roles.values() for name in matched}
    normalized = {name: normalize_name(name) for name in names}
    for role, pattern in (SCALAR_ROLES | VECTOR_ROLES).items():
        if role in specified:
            continue
        unassigned = [name for name in names if name not in assigned]
        exact = [name for name in unassigned if re.fullmatch(pattern, normalized[name])]
        if len(exact) > 1:
            raise InputError(f"{exact[0]} and {exact[1]} could both be the {role}: name one with --columns")
        parts = _find_components(role, unassigned, normalized) if role in VECTOR_ROLES else []
        if exact and parts and selection.format_version > 1:
            exact = [] if _prefer_components(role, exact[0], parts, exact[0] in vector_names) else exact
        stored = selection.column_order.get(role, ())
        fallback = list(stored) if set(stored) <= set(unassigned) else []
        roles[role] = exact or _order_components(role, parts) or fallback
        assigned.update(roles[role])
    # Format version 1 ignored timestamps, and one late sample would change the checksum of a stored run.
    # With a step counter, timestamps are needed only to find boundaries in data without an episode column.
    ignores_time = (roles["step"] and roles["episode"]) or selection.format_version == 1
    for role in selection.optional_roles - ({"time"} if ignores_time else set()):
        matched = (name for regex in OPTIONAL_ROLES[role] for name in names if re.fullmatch(regex, normalized[name]))
        roles[role] = [name for name in matched if name not in assigned and name not in vector_names][:1]
    for role in (*SCALAR_ROLES, *OPTIONAL_ROLES):
        if len(roles.get(role, ())) > 1:
            raise InputError(f"the {role} must be one column, not {', '.join(roles[role])}")
    return _align_vectors({role: roles[role] for role in ROLES if roles.get(role)}, selection)


def require_roles(roles: Roles, names: Sequence[str]) -> None:
    for role in ("observation", "action"):
        if role not in roles:
            example = f"""--columns '{{"{role}": ["NAME", "NAME"]}}'"""
            raise InputError(f"found no {role}s among {', '.join(names[:30]) or '0 columns'}; name them with {example}")


def get_column_names(roles: Roles) -> Roles:
    """Returns the component names of vectors concatenated from columns. A name such as `obs` has no component."""
    names = {role: roles.get(role, []) for role in ("observation", "action")}
    return {role: names[role] for role in names if any(map(_get_component_key, names[role]))}


def find_permutation(role: str, names: Sequence[str], selection: ColumnSelection) -> list[int]:
    """Returns the indices that put `names` in the order of `selection.column_order`."""
    expected, identity = selection.column_order.get(role), list(range(len(names)))
    if not expected or list(expected) == list(names):
        return identity
    keys, expected_keys = list(map(_get_component_key, names)), list(map(_get_component_key, expected))
    for actual, reference in ((names, expected), (keys, expected_keys)):
        indices = {key: index for index, key in enumerate(actual)}
        if len(indices) == len(actual) and sorted(actual) == sorted(reference):
            return [indices[key] for key in reference]
    if selection.format_version == 1 or _is_positional(keys) or _is_positional(expected_keys):
        return identity
    mismatch = f"{', '.join(names[:30])}, but those of {selection.order_source} are {', '.join(expected[:30])}"
    raise InputError(f"the {role} columns are {mismatch}: columns are matched by name")


def require_same_units(sources: Iterable[tuple[str, Mapping[str, Sequence[str]]]]) -> None:
    """`sources` holds each source's label and aligned column names. A name without a unit matches any unit."""
    first_seen: dict[tuple[str, int], tuple[str, str, str]] = {}
    for label, roles in sources:
        for role in (*VECTOR_ROLES, "reward"):
            for index, name in enumerate(roles.get(role, ())):
                if not (match := re.search(UNIT_PATTERN, name)):
                    continue
                unit = re.sub(r"[\s*·]", "", match[1]).casefold()
                key = (role.removeprefix("next_"), index)
                first_unit, first_name, first_label = first_seen.setdefault(key, (unit, name, label))
                if unit != first_unit:
                    raise InputError(
                        f"{label}: the unit of column {name} differs from that of {first_name} of {first_label}: "
                        "convert the values and the name to one unit, or select other columns with --columns"
                    )


def match_patterns(role: str, patterns: object, names: Sequence[str], selection: ColumnSelection) -> list[str]:
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(patterns, list | tuple) or not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(f"columns[{role!r}] must be a name or a list of names, not {patterns!r}")
    matched: list[str] = []
    for pattern in patterns:
        glob_matches = (name for name in names if fnmatchcase(name.casefold(), pattern.casefold().replace("[", "[[]")))
        matches = [pattern] if pattern in names else list(glob_matches)
        if not matches:
            raise InputError(f"found no column {pattern} for the {role}; the columns are {', '.join(names[:30])}")
        matched += matches if selection.format_version == 1 else _sort_numbered(matches)
    return matched


def normalize_name(name: str) -> str:
    """Returns `name` in lower case, without a bracketed unit, and with `_` for every separator."""
    return re.sub(r"[\W_]+", "_", re.sub(UNIT_PATTERN, "", name).casefold()).strip("_")


def _sort_numbered(names: list[str]) -> list[str]:
    """Sorts numerically the names that differ only in their digits. All other names keep their index."""
    templates = {name: re.sub(r"\d+", "0", normalize_name(name)) for name in names}
    groups: dict[str, deque[str]] = defaultdict(deque)
    for name in sorted(names, key=lambda name: list(map(int, re.findall(r"\d+", name)))):
        groups[templates[name]].append(name)
    return [groups[templates[name]].popleft() for name in names]


class _Component(NamedTuple):
    name: str
    stem: str
    suffix: str


def _find_components(role: str, names: Sequence[str], normalized: Mapping[str, str]) -> list[_Component]:
    pattern = re.compile(rf"(?P<stem>{VECTOR_ROLES[role]})(_|(?=\d))(?P<suffix>.+)")
    matches = [(name, match) for name in names if (match := pattern.fullmatch(normalized[name]))]
    components = (_Component(name, match["stem"], match["suffix"]) for name, match in matches)
    return [part for part in components if not re.fullmatch(EXCLUDED_SUFFIX_PATTERN, part.suffix)]


def _prefer_components(role: str, exact: str, components: list[_Component], is_vector: bool) -> bool:
    """Whether columns such as `obs_0` take priority over `exact`. A scalar `state` is then a controller's mode."""
    if not is_vector and "state" in normalize_name(exact) and all("obs" in part.stem for part in components):
        return True
    is_numbered = all(part.suffix.isdecimal() for part in components)
    if is_numbered or (not is_vector and role != "action" and len(components) > 1):
        name_list = ", ".join(part.name for part in components[:30])
        raise InputError(f"either {exact} or {name_list} could be the {role}: select with --columns")
    return False


def _order_components(role: str, components: list[_Component]) -> list[str]:
    if len({part.stem for part in components}) > 1 or len({part.suffix.isdecimal() for part in components}) > 1:
        name_list = ", ".join(part.name for part in components)
        raise InputError(f"the {role} is ambiguous among {name_list}: select with --columns")
    if components and components[0].suffix.isdecimal():
        components = sorted(components, key=lambda part: int(part.suffix))
        numbers = [int(part.suffix) for part in components]
        if numbers != list(range(numbers[0], numbers[0] + len(numbers))):
            raise InputError(f"the indices of the {role} columns have a gap or a duplicate: {numbers}")
    return [part.name for part in components]


def _get_component_key(name: str) -> str:
    """Returns `x` for `obs_x`, `State.X` and `next_obs_x`, and an empty string for `obs`."""
    key = re.sub(rf"^({'|'.join(VECTOR_ROLES.values())})(_|(?=\d)|$)", "", normalize_name(name))
    return re.sub(r"^(next|new)_|_next$", "", key)


def _is_positional(keys: Sequence[str]) -> bool:
    return all(not key or key.isdecimal() for key in keys)


def _align_vectors(roles: Roles, selection: ColumnSelection) -> Roles:
    """Orders the next observation like the observation, and then every vector like `selection.column_order`."""
    if "observation" in roles and "next_observation" in roles:
        keys = list(map(_get_component_key, roles["observation"]))
        next_names = {_get_component_key(name): name for name in roles["next_observation"]}
        is_inferred = "next_observation" not in selection.columns
        if len(next_names) == len(roles["next_observation"]) and next_names.keys() >= set(keys):
            roles["next_observation"] = [next_names[key] for key in keys]
        elif is_inferred and not _is_positional(keys) and not _is_positional(list(next_names)):
            actual, expected = (", ".join(roles[role][:30]) for role in ("next_observation", "observation"))
            hint = "give the next_observation with --columns"
            raise InputError(f"the columns {actual} do not match {expected} by name: {hint}")
    for role in ("observation", "action"):
        if role in roles:
            permutation = find_permutation(role, roles[role], selection)
            for target in (role, f"next_{role}"):
                if len(roles.get(target, ())) == len(permutation):
                    roles[target] = [roles[target][index] for index in permutation]
    return roles
