"""Reads the imitation library's trajectories: an `.npz` file or, since 1.0, a directory of Arrow streams."""

import json
import struct
from base64 import b64decode
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from torchrl_suf.data.episodic import SUCCESS_KEYS, EpisodeSelector, classify_endings
from torchrl_suf.data.formats.parquet import convert_numbers
from torchrl_suf.data.limits import read_metadata, require_plausible_size
from torchrl_suf.data.reader import DatasetReader, Steps, build_episode, read_flags, split_observations
from torchrl_suf.data.roles import ColumnSelection
from torchrl_suf.errors import InputError

TRUNCATION_KEY = "TimeLimit.truncated"
MESSAGE_HEADER_FIELD, BATCH_COMPRESSION_FIELD = 2, 3  # in Arrow's Message.fbs


class Trajectory(NamedTuple):
    name: str
    observations: np.ndarray  # one more than the actions
    actions: np.ndarray
    rewards: np.ndarray | None
    terminal: bool  # terminated or truncated
    success: np.ndarray | None = None
    truncated: bool | None = None  # None unless the `infos` specify it


def read_imitation_arrays(arrays: Mapping[str, np.ndarray], selection: ColumnSelection) -> DatasetReader:
    """Reads concatenated trajectories. `arrays["indices"]` holds the episode boundaries in the actions."""
    observations, actions, rewards = arrays["obs"], arrays["acts"], arrays.get("rews")
    boundaries = np.concatenate([[0], arrays["indices"], [len(actions)]]).astype(int)
    lengths = np.diff(boundaries)
    if (lengths < 0).any() or len(observations) != len(actions) + len(lengths):
        expected = f"{len(actions)} actions in {len(lengths)} episodes"
        raise InputError(f"{len(observations)} observations do not fit {expected}")
    terminal = read_flags("the terminal flags", arrays["terminal"], len(lengths))
    trajectories = []
    for index, (start, stop) in enumerate(pairwise(boundaries)):
        data = observations[start + index : stop + index + 1], actions[start:stop]
        episode_rewards = None if rewards is None else rewards[start:stop]
        trajectories.append(Trajectory(str(index), *data, episode_rewards, terminal[index]))
    return _build_reader(trajectories, EpisodeSelector(selection, None))


def read_imitation_directory(directory: Path, selection: ColumnSelection) -> DatasetReader:
    """Reads the output of Hugging Face's `Dataset.save_to_disk`: `state.json` lists files with a row per episode."""
    trajectories: list[Trajectory] = []
    for name in dict.fromkeys(entry["filename"] for entry in read_metadata(directory / "state.json")["_data_files"]):
        if name != Path(name).name:
            raise InputError(f"state.json names {name}, which is outside the directory")
        try:
            trajectories += _read_stream(directory / name, selection)
        except (pa.ArrowException, OSError, json.JSONDecodeError) as error:
            raise InputError(f"{name} cannot be read: {error}") from error
    return _build_reader(trajectories, EpisodeSelector(selection, None, ["success"]))


def _build_reader(trajectories: Sequence[Trajectory], selector: EpisodeSelector) -> DatasetReader:
    lengths = [len(trajectory.actions) for trajectory in trajectories]

    def read_steps(time_limit: int | None) -> Iterator[Steps]:
        rewards, successes = [t.rewards for t in trajectories], [t.success for t in trajectories]
        endings = classify_endings(lengths, rewards, successes, time_limit)
        for index, trajectory in enumerate(trajectories):
            is_explicit = trajectory.truncated is not None
            truncated = trajectory.truncated if is_explicit else endings.is_truncated[index]
            observations = split_observations(trajectory.name, trajectory.observations, lengths[index])
            data = (*observations, trajectory.actions, trajectory.rewards)
            terminated = trajectory.terminal and not truncated
            steps = build_episode(trajectory.name, *data, terminated, success=trajectory.success)
            yield endings.annotate_steps(steps, index, trajectory.terminal and not is_explicit)

    return selector.build_reader(sum(lengths), read_steps)


def _read_stream(path: Path, selection: ColumnSelection) -> Iterator[Trajectory]:
    with pa.memory_map(str(path)) as file:
        # Arrow allocates whatever size a compressed batch declares. `save_to_disk` never compresses.
        if any(map(_may_be_compressed, pa.ipc.MessageReader.open_stream(file))):
            raise InputError(f"{path.name} is compressed: save it with imitation's serialize.save")
        file.seek(0)
        table = pa.ipc.open_stream(file).read_all()
    if missing := {"obs", "acts", "terminal"} - set(table.column_names):
        raise InputError(f"{path.name} has no column {min(missing)}, which imitation trajectories require")
    table.validate(full=True)
    for column in table.columns:
        for values in column.chunks:
            while pa.types.is_nested(values.type) and not pa.types.is_struct(values.type):
                values = values.flatten()
                require_plausible_size(8 * len(values), path.stat().st_size)  # a list of nulls takes no bytes
    for index in range(len(table)):
        row = {name: table[name][index] for name in table.column_names}
        yield _read_trajectory(f"{index} of {path.name}", row, selection)


def _may_be_compressed(message: pa.ipc.Message) -> bool:
    """pyarrow does not expose `Message.header.compression`, so it is looked up in the FlatBuffers metadata."""
    if message.type != "record batch":
        return message.type != "schema"
    metadata = message.metadata.to_pybytes()

    def find_field(pointer: int, field_index: int) -> int | None:
        table = pointer + struct.unpack_from("<I", metadata, pointer)[0]
        vtable = table - struct.unpack_from("<i", metadata, table)[0]
        offsets = struct.unpack_from(f"<{struct.unpack_from('<H', metadata, vtable)[0] // 2}H", metadata, vtable)[2:]
        return table + offsets[field_index] if field_index < len(offsets) and offsets[field_index] else None

    header = find_field(0, MESSAGE_HEADER_FIELD)
    return header is None or find_field(header, BATCH_COMPRESSION_FIELD) is not None


def _read_trajectory(name: str, row: Mapping[str, pa.Scalar], selection: ColumnSelection) -> Trajectory:
    arrays = {column: _convert_steps(row[column], column, name) for column in ("obs", "acts", "rews") if column in row}
    infos = (row["infos"].as_py() if "infos" in row else None) or []
    keys = selection.columns.get("success", SUCCESS_KEYS)
    success = _read_info_flags(infos, [keys] if isinstance(keys, str) else keys)
    if success is not None:
        success = read_flags(f"episode {name}'s infos", success, len(arrays["acts"]))
    elif selection.columns.get("success"):
        raise InputError(f"the infos of episode {name} have no {keys}")
    truncations = _read_info_flags(infos[-1:], [TRUNCATION_KEY])
    truncated = None if truncations is None else bool(truncations[0])
    terminal = bool(row["terminal"].as_py())
    return Trajectory(name, arrays["obs"], arrays["acts"], arrays.get("rews"), terminal, success, truncated)


def _convert_steps(cell: pa.Scalar, column: str, episode: str) -> np.ndarray:
    """Converts nested lists to an array of the same shape and dtype, with one row per step."""
    if not isinstance(cell, pa.ListScalar) or not cell.is_valid or not len(cell):
        raise InputError(f"episode {episode} has no list of steps in column {column}")
    convert_numbers(cell.values, column, lambda row: f"step {row} of episode {episode}")  # rejects ragged rows
    shape, leaves = [len(cell)], cell.values
    while pa.types.is_nested(leaves.type):
        shape.append(len(leaves[0]))
        leaves = leaves.flatten()
    return leaves.to_numpy(zero_copy_only=False).reshape(shape)


def _read_info_flags(infos: Sequence[str], keys: Sequence[str]) -> np.ndarray | None:
    """Reads the first of `keys` that occurs. The jsonpickle `infos` are parsed as plain JSON, so no code runs."""
    for key in keys:
        quoted = json.dumps(key)
        values = [json.loads(info).get(key) if quoted in info else None for info in infos]
        if any(value is not None for value in values):
            return np.array(list(map(_parse_flag, values)))
    return None


def _parse_flag(value: object) -> bool:
    """jsonpickle writes a NumPy scalar with its `value`, or as a constructor whose last argument is its bytes."""
    match value:
        case None | bool() | int() | float():
            return bool(value)
        case {"value": bool() | int() | float() as number}:
            return bool(number)
        case {"py/reduce": [_, {"py/tuple": [_, {"py/b64": str(content)}]}, *_]}:
            return any(b64decode(content))
    raise InputError(f"""unsupported info flag {str(value)[:80]}: skip it with --columns '{{"success": []}}'""")
