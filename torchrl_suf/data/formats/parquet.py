"""Reads Parquet tables, whose columns hold numbers or lists of numbers, and LeRobot datasets."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from torchrl_suf.data.formats.tables import RowLocator, read_table
from torchrl_suf.data.limits import MAX_COLUMNS, read_metadata, require_at_most, require_plausible_size
from torchrl_suf.data.reader import DatasetReader
from torchrl_suf.data.roles import ColumnSelection, find_permutation, find_roles, require_roles
from torchrl_suf.errors import InputError

ROWS_PER_BATCH = 8192
LEROBOT_STATE = ("observation.state", "observation.environment_state")


def read_parquet(paths: Sequence[Path], selection: ColumnSelection) -> DatasetReader:
    with _label_errors(paths[0]):
        schema = pq.read_schema(paths[0])
    require_at_most(len(schema.names), MAX_COLUMNS, "columns")
    # LeRobot stores scalars, such as its timestamps, as lists of length 1.
    vector_names = {f.name for f in schema if pa.types.is_nested(f.type) and getattr(f.type, "list_size", 0) != 1}
    roles = find_roles(schema.names, selection, vector_names)
    require_roles(roles, schema.names)
    selected = list(dict.fromkeys(name for names in roles.values() for name in names))
    row_count = 0
    for path in paths:
        with _label_errors(path):
            metadata = pq.read_metadata(path)
            if missing := set(selected) - set(metadata.schema.to_arrow_schema().names):
                raise InputError(f"{path.name} has no column {min(missing)}, which {paths[0].name} has")
        groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        chunks = (group.column(i) for group in groups for i in range(group.num_columns))
        declared_bytes = sum(max(4 * chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks)
        require_plausible_size(max(declared_bytes, 4 * metadata.num_rows), path.stat().st_size)
        row_count += metadata.num_rows

    def read_batches() -> Iterator[tuple[pa.RecordBatch, RowLocator]]:
        for path in paths:
            offset = 0
            with _label_errors(path), pq.ParquetFile(path) as file:
                for batch in file.iter_batches(ROWS_PER_BATCH, columns=selected):
                    yield batch, partial(_locate_row, path, offset)
                    offset += len(batch)

    return read_table(read_batches(), roles, row_count, convert_numbers, selection.optional_roles, convert_numbers)


def _locate_row(path: Path, offset: int, row: int) -> str:
    return f"row {offset + row} of {path.name}"


def read_lerobot(directory: Path, selection: ColumnSelection) -> DatasetReader:
    """Reads the state features of a LeRobot dataset of version 2 or 3. Videos are ignored."""
    info, paths = read_metadata(directory / "meta" / "info.json"), sorted((directory / "data").rglob("*.parquet"))
    if not paths:
        raise InputError("found no Parquet files under data/")
    features = info["features"]
    state = [name for prefix in LEROBOT_STATE for name in features if f"{name}.".startswith(f"{prefix}.")]
    selection = replace(selection, columns={"observation": state, "episode": "episode_index", **selection.columns})
    with _label_errors(paths[0]):
        roles = find_roles(pq.read_schema(paths[0]).names, replace(selection, column_order={}))
    components = {role: _get_component_names(features, roles.get(role, [])) for role in ("observation", "action")}
    components = {role: names for role, names in components.items() if names}
    column_order = {role: names for role, names in selection.column_order.items() if role not in components}
    reader = read_parquet(paths, replace(selection, column_order=column_order))
    if reader.row_count < info.get("total_frames", 0):
        raise InputError(f"found {reader.row_count} of the {info['total_frames']} frames that meta/info.json counts")
    for role, names in components.items():
        reader = _permute_components(reader, role, names, find_permutation(role, names, selection))
    return reader


def _get_component_names(features: Mapping[str, Mapping[str, object]], columns: list[str]) -> list[str]:
    """Returns the name of each element of `columns`, such as a motor name, or `[]` if any is unnamed."""
    components = []
    for column in columns:
        feature = features.get(column, {})
        names = feature.get("names")
        if isinstance(names, dict):  # as in {"motors": [...]}
            names = next(iter(names.values()), None)
        if not isinstance(names, list) or feature.get("shape") != [len(names)]:
            return []
        components += [str(name) if len(columns) == 1 else f"{column}.{name}" for name in names]
    return components


def _permute_components(reader: DatasetReader, role: str, names: list[str], permutation: list[int]) -> DatasetReader:
    column_names = reader.column_names | {role: [names[index] for index in permutation]}
    if permutation == sorted(permutation):
        return replace(reader, column_names=column_names)
    columns = dict(reader.columns or {})
    if (width := np.asarray(columns[role]).shape[1]) != len(names):
        raise InputError(f"meta/info.json names {len(names)} elements in the {role}, but the data has {width}")
    columns |= {name: np.asarray(columns[name])[:, permutation] for name in (role, f"next_{role}") if name in columns}
    return replace(reader, columns=columns, column_names=column_names)


@contextmanager
def _label_errors(path: Path) -> Iterator[None]:
    """Adds the file name to Arrow's error messages, which omit it."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path.name} cannot be read: {error}") from error


def convert_numbers(column: pa.Array, name: str, locate_row: RowLocator) -> np.ndarray:
    row_count = len(column)
    while isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        if len(ragged := np.flatnonzero(lengths != lengths[0])):
            location = locate_row(int(ragged[0]) * row_count // len(column))
            raise InputError(f"{location} has {lengths[ragged[0]]} elements in column {name}; expected {lengths[0]}")
        column = column.flatten()
    if not any(is_type(column.type) for is_type in (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)):
        raise InputError(f"the column {name} has the non-numeric type {column.type}")
    values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return values.reshape(row_count, len(column) // row_count)
