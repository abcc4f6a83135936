"""Finds the episode boundaries in flat columns, and classifies each as a termination or a truncation."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import h5py
import numpy as np

from torchrl_suf.data.final_rewards import FinalRewards, classify_final_rewards
from torchrl_suf.data.jumps import find_discontinuities, find_jumps, is_mostly_jumps, is_sequential
from torchrl_suf.data.lengths import Lengths, Segments, find_flagged_time_limits, measure_lengths
from torchrl_suf.data.ordering import compute_period, find_clock_breaks, find_pauses
from torchrl_suf.data.reader import ColumnTree, Steps, is_array, is_numeric_array, read_flags, read_scalar_column
from torchrl_suf.data.success import find_final_successes
from torchrl_suf.errors import InputError

logger = logging.getLogger(__name__)

FLAG_ROLES = ("terminated", "truncated", "done", "terminal", "episode_starts", "episode_terminals")
MIN_FILE_LIMIT_EPISODES = 3  # this many episodes of maximum length imply a per-file time limit


@dataclass(frozen=True)
class SplitSource:
    """A source with known episode boundaries, before the ambiguous ones are classified."""

    steps: Steps
    segments: Segments
    may_terminate: np.ndarray  # per segment: the file does not distinguish termination from truncation
    has_ambiguous_flag: bool
    rewards: np.ndarray | None  # read only if terminations must be inferred


def split_episodes(columns: Mapping[str, ColumnTree], row_count: int) -> SplitSource:
    """Finds the boundaries in sorted `columns`. An optional `stream_ends` marks each sub-environment's last row."""
    flags = {role: read_flags(f"the {role} flags", columns[role], row_count) for role in FLAG_ROLES if role in columns}
    if "episode_starts" in flags:  # each start follows a `done`
        flags.setdefault("done", np.append(flags["episode_starts"][1:], True))
        flags["episode_starts"] = np.roll(flags["episode_starts"], -1)
    # If `done` exists, `terminated` does not end an episode, because some recorders continue after a success.
    flagged = np.zeros(row_count, bool)
    for role in flags.keys() - ({"terminated"} if "done" in flags else set()):
        flagged |= flags[role]
    explicit_ends, clock = _find_explicit_ends(columns, row_count), read_clock(columns, row_count)
    pauses = np.zeros(row_count, bool)
    has_both_clocks = columns.keys() >= {"step", "time"}
    if has_both_clocks and clock is not None and explicit_ends is None and (np.diff(clock) > 0).all():
        pauses = find_pauses(_read_clock_column("time", columns["time"], row_count))  # a global counter never resets
    ends = _find_ends(columns, flags, flagged.copy(), explicit_ends, clock, pauses)
    last_rows = np.flatnonzero(ends)

    done, truncated = flags.get("terminal", flags.get("done")), flags.get("truncated")
    may_terminate = np.zeros(len(last_rows), bool)
    has_ambiguous_flag = done is not None and flags.keys().isdisjoint({"terminated", "truncated", "episode_terminals"})
    lacks_next = "next_observation" not in columns
    rewards = None
    if "reward" in columns and (lacks_next or has_ambiguous_flag):
        rewards = _read_rewards(columns["reward"], row_count)
    if "terminated" in flags:
        terminated = flags["terminated"]
    elif done is None:
        terminated = np.zeros(row_count, bool)
        may_terminate[:] = lacks_next if truncated is None else lacks_next & ~truncated[last_rows]
    elif truncated is not None:
        includes_truncations = not (truncated & ~done).any()
        terminated = done & ~truncated if includes_truncations else done
    elif has_ambiguous_flag:
        terminated, may_terminate = done & ends, done[ends]
    else:
        terminated = done

    data = columns["observation"], columns.get("next_observation"), columns["action"], columns.get("reward")
    steps = Steps(*data, ends, terminated, truncated, success=_read_success(columns.get("success"), ends))
    first_rows, no_clock = np.append(0, last_rows[:-1] + 1), np.full(len(last_rows), np.nan)
    is_boundary = (pauses if explicit_ends is None else explicit_ends)[first_rows - 1]
    segments = Segments(
        row_counts=last_rows - first_rows + 1,
        is_flagged=flagged[last_rows],
        shares_id=~is_boundary & (explicit_ends is not None),
        starts_episode=is_boundary & (first_rows > 0),  # a file may start in mid-episode
        first_clock=no_clock if clock is None else clock[first_rows],
        last_clock=no_clock if clock is None else clock[last_rows],
        period=no_clock if clock is None else np.full(len(last_rows), compute_period(clock, ends)),
        is_counter=np.full(len(last_rows), "step" in columns),
    )
    return SplitSource(steps, segments, may_terminate, has_ambiguous_flag, rewards)


def infer_terminations(sources: Sequence[SplitSource], time_limit: int | None) -> list[Steps]:
    """Classifies ambiguous episode ends. Statistics pool all `sources`, so file boundaries have no effect."""
    if not sources:
        return []
    all_lengths = measure_lengths([source.segments for source in sources])
    at_limits, all_final_rewards = _find_time_limits(sources, all_lengths, time_limit), _classify_rewards(sources)
    results, truncation_count = [], 0
    for source, lengths, at_limit, final in zip(sources, all_lengths, at_limits, all_final_rewards, strict=True):
        steps, rewards = source.steps, source.rewards
        last_rows, terminated = np.flatnonzero(steps.ends), steps.terminated.copy()
        truncated_rows = last_rows[at_limit]
        if rewards is not None:  # demonstrations that end at their first reward may be equally long by chance
            truncated_rows = truncated_rows[~((rewards[truncated_rows] > 0) & (rewards[truncated_rows - 1] == 0))]
        truncation_count += len(truncated_rows)
        terminated[truncated_rows] = False
        has_outcome = final.is_bonus | final.is_penalty | find_final_successes(steps.success, steps.ends)
        implied_rows = last_rows[source.may_terminate & has_outcome & ~lengths.match_length(time_limit or np.inf)]
        steps = replace(steps, terminated=terminated, implied_terminations=implied_rows)
        results.append(replace(steps, informative_ends=last_rows[final.is_informative]))
    if truncation_count:
        logger.info("the end flag is ambiguous; the %d longest episodes are treated as truncated", truncation_count)
    return results


def read_clock(columns: Mapping[str, ColumnTree], row_count: int) -> np.ndarray | None:
    """Returns the step counter, or else the timestamps, as float64."""
    role = "step" if "step" in columns else "time"
    return _read_clock_column(role, columns[role], row_count) if role in columns else None


def _read_clock_column(role: str, column: ColumnTree, row_count: int) -> np.ndarray:
    clock = read_scalar_column(f"the {role} values", column, row_count)
    if clock.dtype.kind in "mM":
        clock = (clock - clock[0]) / np.timedelta64(1, "s")
    if clock.dtype.kind not in "fiu" or not np.isfinite(clock).all():
        raise InputError(f"the {role} values must be finite numbers or dates")
    return clock.astype(float)


def _find_ends(
    columns: Mapping[str, ColumnTree],
    flags: Mapping[str, np.ndarray],
    flagged: np.ndarray,
    explicit_ends: np.ndarray | None,
    clock: np.ndarray | None,
    pauses: np.ndarray,
) -> np.ndarray:
    row_count = len(flagged)
    is_torchrl_layout = flags.keys() >= {"done", "terminated", "truncated"}
    # A D4RL file with timeout flags needs no inference, and searching it for jumps would read it twice.
    is_d4rl_layout = isinstance(columns["action"], h5py.Dataset) and "truncated" in flags and flags["truncated"].any()
    if is_d4rl_layout and explicit_ends is None and clock is None:
        flagged[-1] = True
        return flagged

    ends = np.zeros(row_count, bool) if explicit_ends is None else explicit_ends.copy()
    if "stream_ends" in columns:
        ends |= np.asarray(columns["stream_ends"])
    ends[-1] = True
    restarts = gaps = np.zeros(row_count, bool)
    if clock is not None:
        restarts, gaps = find_clock_breaks(clock, ends | flagged, "step" in columns)
        gaps = gaps | pauses
    if explicit_ends is not None:
        flagged &= ~_find_trailing_flags(flagged, explicit_ends)
    jumps = None
    if "next_observation" in columns and not is_torchrl_layout:
        jumps = find_jumps(columns["observation"], columns["next_observation"], row_count)
    if explicit_ends is None and clock is None and not flags and "stream_ends" not in columns and jumps is None:
        hint = "add a column `episode`, `step` or `timestamp`, or `terminated` and `truncated`"
        raise InputError(f"no column marks the episode boundaries: {hint}")

    if jumps is not None:
        gaps = gaps & jumps  # a late sample, if the observations are continuous
        restarts = restarts if "step" in columns else restarts & jumps
    if explicit_ends is not None and not is_torchrl_layout and (jumps is not None or "step" in columns):
        flagged &= restarts | gaps if jumps is None else jumps  # otherwise the episode demonstrably continues
    has_exact_flags = is_torchrl_layout or not flags.keys().isdisjoint({"episode_starts", "episode_terminals"})
    if explicit_ends is None and not has_exact_flags:
        flagged &= ~_find_latched_flags(flagged, restarts | gaps, jumps, columns["observation"])
    ends |= flagged | restarts | gaps
    if jumps is not None:
        has_order = explicit_ends is not None or clock is not None
        may_be_shuffled = not has_order and flags.keys().isdisjoint({"episode_terminals", "truncated"})
        if not is_mostly_jumps(jumps, ends) or (
            may_be_shuffled and not is_sequential(columns["observation"], columns["next_observation"], row_count)
        ):
            ends |= jumps
    return ends


def _find_explicit_ends(columns: Mapping[str, ColumnTree], row_count: int) -> np.ndarray | None:
    ends = None
    if "episode" in columns:
        episode_ids = read_scalar_column("the episode ids", columns["episode"], row_count)
        ends = np.append(episode_ids[1:] != episode_ids[:-1], True)
    if "episode_lengths" in columns:
        lengths = np.ravel(column[:] if is_array(column := columns["episode_lengths"]) else [])
        if lengths.sum() != row_count or (lengths < 1).any():
            raise InputError(f"episode_lengths must be positive and sum to {row_count} actions, not {lengths.sum()}")
        length_ends = np.bincount(lengths.cumsum().astype(int) - 1).astype(bool)
        ends = length_ends if ends is None else ends | length_ends
    return ends


def _find_trailing_flags(flagged: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Marks the rows from which every row up to the episode's last one is flagged."""
    last_rows = np.flatnonzero(ends)
    unflagged_counts = (~flagged & ~ends).cumsum()
    return unflagged_counts == np.repeat(unflagged_counts[last_rows], np.diff(last_rows, prepend=-1))


def _find_latched_flags(
    flagged: np.ndarray, clock_breaks: np.ndarray, jumps: np.ndarray | None, observation: ColumnTree
) -> np.ndarray:
    """Marks the flagged rows whose episode continues into another flagged row, in data without episode ids.

    A one-step episode differs from a latched flag in that a reset precedes it, which the clock or the observations show
    as they do for the file's other resets.
    """
    is_repeated = flagged & np.append(flagged[1:], False)
    if not is_repeated.any() or flagged.all():
        return np.zeros_like(flagged)
    resets = np.flatnonzero((flagged & ~is_repeated)[:-1])
    if 2 * clock_breaks[resets].sum() > len(resets):
        return is_repeated & ~clock_breaks
    if jumps is None or is_mostly_jumps(jumps, flagged):
        jumps = find_discontinuities(observation, flagged | clock_breaks)
    if jumps is None or (len(resets) and 2 * jumps[resets].sum() <= len(resets)):
        return np.zeros_like(flagged)
    return is_repeated & ~jumps & ~clock_breaks


def _read_rewards(column: ColumnTree, row_count: int) -> np.ndarray | None:
    """Returns None for malformed rewards, which `TransitionBuilder` reports."""
    shapes = ((row_count,), (row_count, 1))
    return column[:].reshape(row_count) if is_numeric_array(column) and column.shape in shapes else None


def _read_success(column: ColumnTree | None, ends: np.ndarray) -> np.ndarray | None:
    """Returns one flag per row. `column` has one flag per row or one per episode."""
    if column is None:
        return None
    if getattr(column, "shape", ())[:1] != (episode_count := int(ends.sum()),):
        return read_flags("the success flags", column, len(ends))
    success = np.zeros(len(ends), bool)
    success[ends] = read_flags("the success flags", column, episode_count)
    return success


def _find_time_limits(
    sources: Sequence[SplitSource], lengths: Sequence[Lengths], time_limit: int | None
) -> list[np.ndarray]:
    """Returns, for each source, a mask of the segments whose flag marks a truncation."""
    results = [np.zeros_like(source.may_terminate) for source in sources]
    if not (indices := [index for index, source in enumerate(sources) if source.has_ambiguous_flag]):
        return results
    pooled = Lengths(*map(np.concatenate, zip(*(lengths[index] for index in indices), strict=True)))
    is_flagged = np.concatenate([sources[index].may_terminate for index in indices])
    boundaries = np.cumsum([len(results[index]) for index in indices])[:-1]
    parts = np.split(find_flagged_time_limits(pooled, is_flagged, time_limit), boundaries)
    for index, part in zip(indices, parts, strict=True):
        source_lengths = lengths[index]
        has_file_limit = (source_lengths.certain == source_lengths.certain.max()).sum() >= MIN_FILE_LIMIT_EPISODES
        is_flagged = sources[index].may_terminate
        results[index] = find_flagged_time_limits(source_lengths, is_flagged, time_limit) if has_file_limit else part
    return results


def _classify_rewards(sources: Sequence[SplitSource]) -> list[FinalRewards]:
    results = [classify_final_rewards(None, source.segments.row_counts) for source in sources]
    if rewards := {index: source.rewards for index, source in enumerate(sources) if source.rewards is not None}:
        row_counts = [sources[index].segments.row_counts for index in rewards]
        pooled = classify_final_rewards(np.concatenate(list(rewards.values())), np.concatenate(row_counts).cumsum() - 1)
        boundaries = np.cumsum(list(map(len, row_counts)))[:-1]
        for index, *fields in zip(rewards, *(np.split(values, boundaries) for values in pooled), strict=True):
            results[index] = FinalRewards(*fields)
    return results
