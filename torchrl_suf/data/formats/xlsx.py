"""Reads Excel workbooks with one table, on any sheet. Formulas yield their cached values."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING
from zipfile import ZipFile

import pyarrow as pa

from torchrl_suf.data.formats.tables import Batches
from torchrl_suf.data.formats.text_tables import MAX_LINES_ABOVE_HEADER, Header, find_header, read_text_table
from torchrl_suf.data.limits import require_at_most, require_plausible_size
from torchrl_suf.data.reader import DatasetReader
from torchrl_suf.data.roles import ColumnSelection
from torchrl_suf.errors import InputError

if TYPE_CHECKING:
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

MAX_SHEET_ROWS = 2**20  # Excel's own limit
MIN_CELL_BYTES = len("<c><v>0</v></c>")
CELLS_PER_BATCH = 2**17


def read_xlsx(path: Path, selection: ColumnSelection) -> DatasetReader:
    from openpyxl import load_workbook  # slow to import, and most commands never need it

    with ZipFile(path) as archive:
        xml_bytes = sum(member.file_size for member in archive.infolist())
    require_plausible_size(xml_bytes, path.stat().st_size)
    with closing(load_workbook(path, read_only=True, data_only=True, keep_links=False)) as workbook:
        sheet, header = _find_table(workbook.worksheets, selection)
        max_rows = min(MAX_SHEET_ROWS, xml_bytes // (MIN_CELL_BYTES * len(set(header.get_required_names()))) + 1)
        return read_text_table(_read_batches(sheet, header), header.roles, max_rows, selection, delimiter="")


def _find_table(sheets: list[ReadOnlyWorksheet], selection: ColumnSelection) -> tuple[ReadOnlyWorksheet, Header]:
    tables, errors = [], []
    for sheet in sheets:
        sheet.reset_dimensions()  # some writers declare wrong dimensions, which would truncate the table
        rows = sheet.iter_rows(max_row=MAX_LINES_ABOVE_HEADER + 1, values_only=True)
        try:
            tables.append((sheet, find_header(([_format_cell(cell) or "" for cell in row] for row in rows), selection)))
        except InputError as error:
            errors.append(f"sheet {sheet.title}: {error}")
    if not tables:
        raise InputError("; ".join(errors[:3]) or "the workbook has no worksheet")
    if len(tables) > 1:
        titles = ", ".join(sheet.title for sheet, _ in tables)
        raise InputError(f"the sheets {titles} each contain a table: save the required ones as separate files")
    return tables[0]


def _read_batches(sheet: ReadOnlyWorksheet, header: Header) -> Batches:
    indices = header.find_indices()
    required = [indices[name] for name in header.get_required_names()]

    def iterate_rows() -> Iterator[tuple[int, list[str | None]]]:
        rows = sheet.iter_rows(min_row=header.line + 1, values_only=True)
        for row_number, row in enumerate(rows, start=header.line + 1):
            require_at_most(row_number, MAX_SHEET_ROWS, "or more rows in a sheet")
            if row and any(index < len(row) and _format_cell(row[index]) for index in required):
                yield row_number, [_format_cell(row[index]) if index < len(row) else None for index in indices.values()]

    def locate_row(row_numbers: tuple[int, ...], row: int) -> str:
        return f"row {row_numbers[row]} of sheet {sheet.title}"

    for chunk in batched(iterate_rows(), max(1, CELLS_PER_BATCH // len(indices))):
        row_numbers, rows = zip(*chunk, strict=True)
        columns = [pa.array(cells, pa.string()) for cells in zip(*rows, strict=True)]
        yield pa.record_batch(columns, list(indices)), partial(locate_row, row_numbers)


def _format_cell(value: object) -> str | None:
    return None if value is None else str(value).strip() or None
