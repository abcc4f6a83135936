"""Header detection and number parsing for the CSV and Excel readers."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchrl_suf.data.formats.tables import Batches, RowLocator, read_table
from torchrl_suf.data.limits import MAX_COLUMNS, require_at_most
from torchrl_suf.data.reader import DatasetReader
from torchrl_suf.data.roles import OPTIONAL_ROLES, ColumnSelection, Roles, find_roles, require_roles
from torchrl_suf.errors import InputError

MAX_LINES_ABOVE_HEADER = 50
NUMBER_PATTERN = r"^[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?$"
THOUSANDS_PATTERN = r"^[+-]?[1-9]\d{0,2},\d{3}$"
TRUE_PATTERN, FALSE_PATTERN = "^(true|yes|wahr|vrai|verdadero)$", "^(false|no|falsch|faux|falso)$"


class Header(NamedTuple):
    line: int  # 1-based
    names: list[str]
    roles: Roles

    def find_indices(self) -> dict[str, int]:
        """Returns the index of each column that has a role."""
        if duplicates := [name for name in self.get_required_names() if self.names.count(name) > 1]:
            raise InputError(f"two columns are named {duplicates[0]}")
        return {name: self.names.index(name) for names in self.roles.values() for name in names}

    def get_required_names(self) -> list[str]:
        """Returns the columns with non-optional roles. A row is blank if all of these are empty."""
        return [name for role, names in self.roles.items() if role not in OPTIONAL_ROLES for name in names]


def find_header(lines: Iterable[Sequence[str]], selection: ColumnSelection) -> Header:
    """Returns the first line that names observations and actions. Earlier lines, such as a title, are skipped."""
    errors = [(0.0, InputError("the file is empty"))]
    for line, cells in enumerate(lines, start=1):
        names = [name.strip(" #") for name in cells]
        require_at_most(len(names), MAX_COLUMNS, "columns")
        try:
            roles = find_roles(names, selection)
            require_roles(roles, names)
            return Header(line, names, roles)
        except InputError as error:
            errors.append((sum(name[:1].isalpha() for name in names) + 0.5, error))
    raise max(errors, key=lambda error: error[0])[1]  # the error of the most header-like line


def read_text_table(
    batches: Batches, roles: Roles, max_rows: int, selection: ColumnSelection, delimiter: str
) -> DatasetReader:
    # Optional columns may hold dates or comments, so they must not determine the decimal separator.
    parser, convert_optional = NumberParser(), NumberParser().parse_column
    reader = read_table(batches, roles, max_rows, parser.parse_column, selection.optional_roles, convert_optional)
    parser.require_unambiguous(delimiter)
    return reader


class NumberParser:
    """Parses numbers with a decimal point or comma, and rejects files in which either may separate thousands."""

    def __init__(self) -> None:
        self._seen: dict[str, Callable[[], str]] = {}  # the first location of each separator type

    def parse_column(self, cells: pa.Array, name: str, locate_row: RowLocator) -> np.ndarray:
        def record_first(separator: str, mask: pa.Array) -> None:
            if separator not in self._seen and (row := pc.index(mask, True).as_py()) >= 0:
                self._seen[separator] = lambda: f"{locate_row(row)} has {cells[row]} in column {name}"

        if cells.null_count:
            row = pc.index(cells.is_null(), True).as_py()
            raise InputError(f"{locate_row(row)} has an empty cell in column {name}")
        if "point" not in self._seen:
            record_first("point", pc.match_substring(cells, "."))
        try:
            return cells.cast(pa.float64()).to_numpy()[:, None]
        except pa.ArrowInvalid:
            text = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), "\N{MINUS SIGN}", "-")
        text = pc.replace_substring_regex(pc.replace_substring_regex(text, TRUE_PATTERN, "1"), FALSE_PATTERN, "0")
        if (row := pc.index(pc.match_substring_regex(text, NUMBER_PATTERN), False).as_py()) >= 0:
            raise InputError(f"{locate_row(row)} has {cells[row]} in column {name}, which is not a plain number")
        has_comma = pc.match_substring(text, ",")
        record_first("comma", has_comma)
        record_first("decimal comma", pc.and_not(has_comma, pc.match_substring_regex(text, THOUSANDS_PATTERN)))
        return pc.replace_substring(text, ",", ".").cast(pa.float64()).to_numpy()[:, None]

    def require_unambiguous(self, delimiter: str) -> None:
        seen, hint = self._seen, "save it with one decimal separator and no thousands separators"
        if "comma" in seen and "point" in seen:
            raise InputError(f"{seen['comma']()}, but {seen['point']()}: {hint}")
        if "comma" in seen and "decimal comma" not in seen and delimiter != ";":
            raise InputError(f"{seen['comma']()}, whose comma may be a thousands separator: {hint}")
