"""Reads CSV files, including spreadsheet exports."""

import csv
from collections.abc import Iterator
from functools import partial, reduce
from itertools import islice
from pathlib import Path
from typing import TextIO

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, InvalidRow, ParseOptions, ReadOptions, open_csv

from torchrl_suf.data.formats.tables import Batches
from torchrl_suf.data.formats.text_tables import MAX_LINES_ABOVE_HEADER, Header, find_header, read_text_table
from torchrl_suf.data.limits import require_at_most
from torchrl_suf.data.memory import CHUNK_BYTES
from torchrl_suf.data.reader import DatasetReader
from torchrl_suf.data.roles import ColumnSelection
from torchrl_suf.errors import InputError

DELIMITERS = ",;\t|"
BLANK_CHARACTERS = ' "' + DELIMITERS
MAX_LINE_CHARACTERS = 2**20


def read_csv(path: Path, selection: ColumnSelection) -> DatasetReader:
    header, delimiter = _read_header(path, selection)
    with path.open("rb") as file:
        blocks = iter(partial(file.read, CHUNK_BYTES), b"")
        line_count = 1 + sum(max(block.count(b"\n"), block.count(b"\r")) + 1 for block in blocks)
    max_rows = min(line_count, path.stat().st_size // len(header.names) + 1)  # bounded despite blank lines
    return read_text_table(_read_batches(path, header, delimiter), header.roles, max_rows, selection, delimiter)


def _read_header(path: Path, selection: ColumnSelection) -> tuple[Header, str]:
    """Returns the header and the delimiter."""
    with _open_text(path) as file:
        lines = list(islice(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), MAX_LINES_ABOVE_HEADER + 1))
    if any("\0" in line for line in lines):
        raise InputError("the file is not UTF-8 text: save it as CSV UTF-8")
    delimiters = [max(DELIMITERS, key=line.count) for line in lines]

    def split_line(index: int) -> list[str]:
        require_at_most(len(lines[index]), MAX_LINE_CHARACTERS - 1, f"or more characters in line {index + 1}")
        return next(csv.reader([lines[index]], delimiter=delimiters[index], skipinitialspace=True), [])

    header = find_header(map(split_line, range(len(lines))), selection)
    return header, delimiters[header.line - 1]


def _read_batches(path: Path, header: Header, delimiter: str) -> Batches:
    """Yields the selected columns as text, without blank rows."""
    positions = {name: str(index) for name, index in header.find_indices().items()}
    required = [positions[name] for name in header.get_required_names()]

    def locate_row(offset: int, row: int) -> str:
        """Rereads the file to find the line number for an error message, because Arrow does not count lines."""
        nonblank = (line for line, cells in _read_rows(path, header, delimiter) if any(cells[int(i)] for i in required))
        return f"line {next(islice(nonblank, offset + row, None))}"

    def handle_invalid_row(row: InvalidRow) -> str:
        return "error" if row.text.strip(BLANK_CHARACTERS) else "skip"

    names, selected = list(map(str, range(len(header.names)))), list(positions.values())
    read_options = ReadOptions(use_threads=False, block_size=CHUNK_BYTES, skip_rows=header.line, column_names=names)
    parse_options = ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=handle_invalid_row)
    convert_options = ConvertOptions(include_columns=selected, null_values=[""], strings_can_be_null=True)
    convert_options.column_types = dict.fromkeys(selected, pa.string())
    offset = 0
    try:
        with pa.OSFile(str(path)) as file:
            for batch in open_csv(file, read_options, parse_options, convert_options):
                nonblank = batch.filter(reduce(pc.or_, (batch[position].is_valid() for position in required)))
                yield nonblank.rename_columns(list(positions)), partial(locate_row, offset)
                offset += len(nonblank)
    except pa.ArrowInvalid:
        if sum(1 for _ in _read_rows(path, header, delimiter)):  # raises InputError for a ragged line
            raise


def _read_rows(path: Path, header: Header, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and cells of each non-blank row below the header."""
    with _open_text(path) as file:
        reader = csv.reader(islice(file, header.line, None), delimiter=delimiter)
        for cells in filter(lambda cells: "".join(cells).strip(BLANK_CHARACTERS), reader):
            line = header.line + reader.line_num
            if len(cells) != len(header.names):
                raise InputError(f"line {line} has {len(cells)} cells, but the header has {len(header.names)}")
            yield line, cells


def _open_text(path: Path) -> TextIO:
    return path.open(encoding="utf-8-sig", errors="replace")
