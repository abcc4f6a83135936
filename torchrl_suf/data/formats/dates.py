"""Parses timestamps in day-month-year or month-day-year format."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchrl_suf.errors import InputError

TIME_OF_DAY = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?\s*(?P<meridiem>[AaPp][Mm])?"
LOCAL_DATE = rf"^\s*(?P<first>\d\d?)[./-](?P<middle>\d\d?)[./-](?P<year>\d{{4}}|\d\d),?\s+{TIME_OF_DAY}\s*$"
MAX_DESCENT_FRACTION = 0.25  # of rows whose time decreases; a shuffled log has about 0.5
STRING_TYPES = (pa.string(), pa.large_string())
ERROR_HINT = """write it in ISO 8601, or keep the file's order with --columns '{"time": []}'"""


def parse_local_dates(column: pa.Array) -> np.ndarray | None:
    """Returns epoch seconds in two columns, day-first and month-first, with NaN where the month exceeds 12."""
    fields = pc.extract_regex(column, LOCAL_DATE)
    if fields.null_count:
        return None
    first, middle, year = (fields.field(name).cast(pa.int64()).to_numpy() for name in ("first", "middle", "year"))
    year, seconds = np.where(year < 100, year + 2000, year), _convert_time_of_day(fields)
    candidates = []
    for day, month in ((first, middle), (middle, first)):
        days = (12 * (year - 1970) + month - 1).astype("M8[M]").astype("M8[D]").astype(int) + day - 1
        candidates.append(np.where(month <= 12, 86400 * days + seconds, np.nan))
    return np.stack(candidates, axis=1)


def select_date_order(candidates: np.ndarray, name: str) -> np.ndarray:
    """Returns the valid column of `candidates`, or the one with the shorter span if both give the same row order."""
    valid = sorted((seconds for seconds in candidates.T if np.isfinite(seconds).all()), key=np.ptp)
    if not valid or (np.diff(valid[-1][np.argsort(valid[0], stable=True)]) < 0).any():
        raise InputError(f"column {name} does not determine whether the day or the month is first: {ERROR_HINT}")
    return valid[0][:, None]


def require_sequential_times(column: pa.Array, name: str) -> None:
    """Rejects unsorted rows whose timestamps have an unknown format and therefore cannot be used for sorting."""
    if column.type not in STRING_TYPES:
        return
    seconds = _convert_time_of_day(pc.extract_regex(column, TIME_OF_DAY).drop_null())
    if (np.diff(seconds) < 0).sum() > max(1, MAX_DESCENT_FRACTION * len(seconds)):
        raise InputError(f"the rows are unsorted, and the date format in column {name} is unsupported: {ERROR_HINT}")


def _convert_time_of_day(fields: pa.StructArray) -> np.ndarray:
    hour, minute, second = (
        pc.utf8_lpad(pc.replace_substring(fields.field(name), ",", "."), 1, "0").cast(pa.float64()).to_numpy()
        for name in ("hour", "minute", "second")
    )
    meridiem = pc.utf8_lower(fields.field("meridiem"))
    is_am, is_pm = (pc.equal(meridiem, text).to_numpy(zero_copy_only=False) for text in ("am", "pm"))
    return 3600 * np.where(is_am | is_pm, hour % 12 + 12 * is_pm, hour) + 60 * minute + second
