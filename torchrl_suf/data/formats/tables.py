"""Builds a `DatasetReader` from Arrow record batches, for the CSV, Excel and Parquet readers."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchrl_suf.data.columns import read_role_columns
from torchrl_suf.data.endings import FLAG_ROLES
from torchrl_suf.data.formats.dates import STRING_TYPES, parse_local_dates, require_sequential_times, select_date_order
from torchrl_suf.data.limits import MAX_ROW_ELEMENTS, MAX_ROWS, require_at_most
from torchrl_suf.data.memory import allocate_array
from torchrl_suf.data.reader import DatasetReader
from torchrl_suf.data.roles import VECTOR_ROLES, Roles
from torchrl_suf.errors import InputError

logger = logging.getLogger(__name__)

RowLocator = Callable[[int], str]  # maps a row index in a batch to its file location, for error messages
Batches = Iterable[tuple[pa.RecordBatch, RowLocator]]
Converter = Callable[[pa.Array, str, RowLocator], np.ndarray]  # converts a named column to a 2-D numeric array


def read_table(
    batches: Batches, roles: Roles, max_rows: int, convert: Converter, optional: set[str], convert_optional: Converter
) -> DatasetReader:
    """Reads at most `max_rows` rows. A column with an `optional` role is skipped if its values are invalid."""
    require_at_most(max_rows, MAX_ROWS, "rows")
    roles = dict(roles)
    columns: dict[str, np.ndarray] = {}
    episode_ids: dict[str, int] = {}
    row_count = success_cell_count = 0
    for batch, locate_row in batches:
        if not len(batch):
            continue
        if "success" in roles:
            success_cell_count += len(batch) - batch[roles["success"][0]].null_count
        for role, names in list(roles.items()):
            if role == "episode":
                values = _encode_episode_ids(batch[names[0]], episode_ids, locate_row)
            elif role in optional:
                try:
                    values = _read_column(batch[names[0]], role, names[0], locate_row, convert_optional)
                except InputError as error:
                    if role == "time" and "step" not in roles:
                        require_sequential_times(batch[names[0]], names[0])
                    logger.warning("the column %s is not used as the %s: %s", roles.pop(role)[0], role, error)
                    continue
            else:
                values = np.concatenate([_read_column(batch[n], role, n, locate_row, convert) for n in names], axis=1)
            if role not in columns:
                require_at_most(values.shape[1], MAX_ROW_ELEMENTS, "elements per row")
                dtype = np.float32 if role in VECTOR_ROLES else np.float64
                columns[role] = allocate_array((max_rows, values.shape[1]), dtype)
            if values.shape[1] != (width := columns[role].shape[1]):
                raise InputError(f"{locate_row(0)} has {values.shape[1]} elements in its {role}; expected {width}")
            columns[role][row_count : row_count + len(batch)] = values
        row_count += len(batch)
    if not row_count:
        raise InputError("the table has no rows")
    if not success_cell_count:  # an empty column does not mean that every episode failed
        roles.pop("success", None)
    for role in roles.keys() & {"step", "time"}:
        if columns[role].shape[1] == 2 and not pa.types.is_nested(batch[roles[role][0]].type):
            columns[role] = select_date_order(columns[role][:row_count], roles[role][0])
    logger.info("columns: %s", "; ".join(f"{role} from {_format_names(names)}" for role, names in roles.items()))
    return read_role_columns({role: columns[role][:row_count] for role in roles}, roles, may_interleave=True)


def _format_names(names: list[str]) -> str:
    return ", ".join(names) if len(names) < 6 else f"{names[0]} to {names[-1]} ({len(names)})"


def _read_column(column: pa.Array, role: str, name: str, locate_row: RowLocator, convert: Converter) -> np.ndarray:
    if role in ("step", "time") and (seconds := _convert_dates(column)) is not None:
        return seconds
    if role == "success" and column.null_count:  # often filled in on the last row only
        column = column.fill_null(pa.scalar(0).cast(column.type))
    values, is_flag = convert(column, name, locate_row), role in (*FLAG_ROLES, "success")
    is_valid = (values == 0) | (values == 1) if is_flag else np.abs(values) <= np.finfo(np.float32).max
    if not is_valid.all():
        row = int(np.argmin(is_valid.all(1)))
        value = values[row][~is_valid[row]][0]
        number_cause = "overflows float32" if np.isfinite(value) else "must be a finite number"
        cause = "must be true or false" if is_flag else number_cause
        raise InputError(f"{locate_row(row)} has {value} in column {name}, which {cause}")
    return values


def _convert_dates(column: pa.Array) -> np.ndarray | None:
    """Returns seconds for Arrow timestamps or ISO 8601 text, two candidate columns for other dates, or else None."""
    if column.null_count:
        return None
    if pa.types.is_timestamp(column.type) or pa.types.is_duration(column.type):
        values = column.to_numpy(zero_copy_only=False)
        return ((values - np.zeros((), values.dtype)) / np.timedelta64(1, "s"))[:, None]
    if column.type not in STRING_TYPES:
        return None
    if "-" in column[0].as_py()[1:]:
        with suppress(ValueError):  # Arrow is faster, but parses only dates without a time zone
            column[:1].cast(pa.timestamp("us"))  # a cast that fails on every row is slow
            return column.cast(pa.timestamp("us")).cast(pa.int64()).to_numpy()[:, None] / 1e6
        with suppress(ValueError):
            dates = (datetime.fromisoformat(text.strip()) for text in column.to_pylist())
            return np.array([date.replace(tzinfo=date.tzinfo or UTC).timestamp() for date in dates])[:, None]
    return parse_local_dates(column) if ":" in column[0].as_py() else None


def _encode_episode_ids(column: pa.Array, episode_ids: dict[str, int], locate_row: RowLocator) -> np.ndarray:
    """Maps episode names to integers in order of first appearance, and adds new names to `episode_ids`."""
    if column.null_count:
        raise InputError(f"{locate_row(pc.index(column.is_null(), True).as_py())} has no episode id")
    encoded = column.cast(pa.string()).dictionary_encode()
    names = encoded.dictionary.to_pylist()
    codes = np.array([episode_ids.setdefault(name.strip(), len(episode_ids)) for name in names])
    return codes[encoded.indices.to_numpy()][:, None]
