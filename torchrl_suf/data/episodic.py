"""Column selection, success flags and end classification for formats that store each episode separately."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torchrl_suf.data.columns import ConcatenatedColumn, is_flag_array
from torchrl_suf.data.final_rewards import classify_final_rewards
from torchrl_suf.data.reader import Column, ColumnTree, DatasetReader, Steps, flatten_tree, is_array, read_flags
from torchrl_suf.data.roles import ColumnSelection, Roles, find_permutation, match_patterns
from torchrl_suf.data.success import find_final_successes
from torchrl_suf.errors import InputError

SUCCESS_KEYS = ("success", "is_success")


class EpisodeSelector:
    """Applies the `columns` option to episodes.

    `example` is an observation, or a mapping with the same keys. `named_roles` are the roles that the format can read
    from a user-specified array.
    """

    def __init__(self, selection: ColumnSelection, example: ColumnTree | None, named_roles: Sequence[str] = ()) -> None:
        self._selection, columns = selection, selection.columns
        self._entries: list[str] = []
        if columns.get("observation") and isinstance(example, Mapping):
            entries = list(_flatten_entries(example))
            matches = match_patterns("observation", columns["observation"], entries, selection)
            self._entries = [matches[index] for index in find_permutation("observation", matches, selection)]
        supported = {*named_roles, *(role for role in ("reward", "success") if not columns.get(role))}
        self.ignored_roles = frozenset(columns.keys() - supported - ({"observation"} if self._entries else set()))
        self.column_names: Roles = {"observation": self._entries} if self._entries else {}

    def select_array(self, role: str, arrays: Mapping[str, ColumnTree], default: str) -> ColumnTree | None:
        if role not in self._selection.columns:
            return arrays.get(default)
        names = match_patterns(role, self._selection.columns[role], list(arrays), self._selection)
        return ConcatenatedColumn([arrays[name] for name in names]) if names else None

    def select_action(self, arrays: Mapping[str, ColumnTree]) -> ColumnTree:
        if (action := self.select_array("action", arrays, "actions")) is None:
            raise InputError("columns must name at least one column for the action")
        return action

    def select_success(self, arrays: Mapping[str, ColumnTree] | None, step_count: int) -> np.ndarray | None:
        """Returns one success flag per step. An extra first element, which Minari stores for the reset, is dropped."""
        arrays = arrays or {}
        key = next((key for key in SUCCESS_KEYS if key in arrays), SUCCESS_KEYS[0])
        if (column := self.select_array("success", arrays, key)) is None:
            return None
        values = np.asarray(column[:] if is_array(column) else column)
        values = values[1:] if values.shape[:1] == (step_count + 1,) else values
        if not values.shape:  # the outcome of the whole episode
            values = np.full(step_count, values)
        if "success" in self._selection.optional_roles and not is_flag_array(values):
            return None
        return read_flags("the success flags", values, step_count)

    def build_reader(self, row_count: int, read: Callable[[int | None], Iterable[Steps]]) -> DatasetReader:
        """Returns a reader that applies the selection to the episodes from `read`."""
        reader = DatasetReader(row_count, read, column_names=self.column_names, ignored_roles=self.ignored_roles)
        return replace(reader, read=lambda time_limit: map(self._select_entries, read(time_limit)))

    def _select_entries(self, steps: Steps) -> Steps:
        if not (columns := self._selection.columns):
            return steps
        return replace(
            steps,
            observation=self._join_entries(steps.observation),
            next_observation=None if steps.next_observation is None else self._join_entries(steps.next_observation),
            reward=steps.reward if columns.get("reward", True) else None,
            success=steps.success if columns.get("success", True) else None,
        )

    def _join_entries(self, observation: ColumnTree) -> ColumnTree:
        if not self._entries:
            return observation
        entries = _flatten_entries(observation)
        return ConcatenatedColumn([entries[name] for name in self._entries])


def restrict_selection(selection: ColumnSelection, version_1_roles: Sequence[str] = ()) -> ColumnSelection:
    """Keeps only `version_1_roles` under format version 1, whose stored policies were trained without the others."""
    if selection.format_version > 1:
        return selection
    columns = {role: names for role, names in selection.columns.items() if role in version_1_roles}
    return replace(selection, columns=columns)


class EpisodeEndings(NamedTuple):
    """Boolean arrays with one element per episode."""

    is_truncated: np.ndarray  # applies if one flag marks both termination and truncation
    has_outcome: np.ndarray  # a bonus, a penalty or a first success on the last row, before the time limit
    is_informative: np.ndarray

    def annotate_steps(self, steps: Steps, index: int, may_terminate: bool) -> Steps:
        last_row = np.flatnonzero(steps.ends)
        implied = last_row if may_terminate and self.has_outcome[index] else None
        informative = last_row if self.is_informative[index] else None
        return replace(steps, implied_terminations=implied, informative_ends=informative)


def classify_endings(
    lengths: list[int], rewards: Sequence[ColumnTree | None], successes: Sequence[np.ndarray | None], limit: int | None
) -> EpisodeEndings:
    """`limit` is the time limit. `successes` may be empty. Malformed rewards are left to `TransitionBuilder`."""
    counts = np.array(lengths, int)
    has_outcome, is_informative = np.zeros((2, len(counts)), bool)
    if not counts.any():
        return EpisodeEndings(has_outcome, has_outcome, is_informative)
    arrays = [np.ravel(column[:]) for column in rewards if is_array(column)]
    is_valid = list(map(len, arrays)) == lengths and all(array.dtype.kind in "fiub" for array in arrays)
    final = classify_final_rewards(np.concatenate(arrays) if is_valid else None, counts.cumsum()[counts > 0] - 1)
    has_outcome[counts > 0], is_informative[counts > 0] = (final.is_bonus | final.is_penalty, final.is_informative)
    for index, success in enumerate(successes):
        if success is not None and success.any():
            has_outcome[index] |= find_final_successes(success, np.arange(len(success)) == len(success) - 1)[0]
    has_outcome &= counts < (limit or np.inf)
    is_longest = counts == counts.max()  # several episodes of maximum length imply a time limit
    is_truncated = (counts >= (limit or np.inf)) | (is_longest & (is_longest.sum() > 1) & (counts > 1))
    return EpisodeEndings(is_truncated, has_outcome, is_informative)


def _flatten_entries(observation: ColumnTree) -> dict[str, Column]:
    """Names nested entries by their path, as in `agent/qpos`."""
    return {"/".join(key): leaf for key, leaf in flatten_tree(observation).items()}
