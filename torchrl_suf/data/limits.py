"""Dataset size limits, which are checked before memory is allocated."""

import json
from pathlib import Path
from typing import Any

from torchrl_suf.errors import InputError

MAX_ROWS = 1_000_000_000
MAX_ROW_ELEMENTS = 1_000_000  # elements in one step's observation or action
MAX_COLUMNS = 20_000  # of a table, or entries of a dict observation
MAX_NESTING = 16
MAX_METADATA_BYTES = 256 * 2**20
MAX_EXPANSION = 200  # ratio of array bytes to file bytes, enforced above FREE_EXPANSION_BYTES
MAX_UNCHECKED_BYTES = 256 * 2**20


def require_at_most(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InputError(f"found {count:,} {unit}; the limit is {limit:,}")


def require_plausible_size(array_bytes: int, file_bytes: int) -> None:
    """Rejects decompression bombs and headers that declare arrays far larger than the file."""
    if array_bytes > max(MAX_UNCHECKED_BYTES, MAX_EXPANSION * file_bytes):
        raise InputError(f"{file_bytes:,} bytes expand to {array_bytes:,} bytes; the limit is {MAX_EXPANSION} to 1")


def read_metadata(path: Path) -> dict[str, Any]:
    require_at_most(path.stat().st_size, MAX_METADATA_BYTES, f"bytes in {path.name}")
    return json.loads(path.read_bytes())
