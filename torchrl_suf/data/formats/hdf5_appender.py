"""Appends to an HDF5 file in transactions, because the HDF5 library corrupts a file when a write fails."""

import io
import os
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py


class HDF5Appender:
    """Buffers each transaction in memory, and modifies the file only after the required space is allocated."""

    def __init__(self, path: Path, is_durable: bool) -> None:
        self._file, self._is_durable = path.open("x+b", buffering=0), is_durable
        self.size = 0  # bytes of HDF5 content, excluding the reserved space after it

    @contextmanager
    def open_transaction(self) -> Iterator[h5py.File]:
        overlay = _Overlay(self._file, self.size)
        with h5py.File(overlay, "r+" if self.size else "w", track_order=True) as file:
            yield file
        self.reserve(overlay.size - self.size)
        for offset, content in overlay.writes:
            self._file.seek(offset)
            self._file.write(content)
        self.size = overlay.size
        if self._is_durable:
            os.fsync(self._file.fileno())

    def reserve(self, byte_count: int) -> None:
        """Extends the file so that the content can grow by `byte_count`. Raises `OSError` if the disk is full."""
        while (missing_bytes := self.size + byte_count - self._file.seek(0, io.SEEK_END)) > 0:
            self._file.write(bytes(missing_bytes))

    def close(self) -> None:
        with self._file:
            self._file.truncate(self.size)


class _Overlay(io.RawIOBase):
    """A copy-on-write view of the first `size` bytes of `file`."""

    def __init__(self, file: io.FileIO, size: int) -> None:
        self._file, self._position, self.size = file, 0, size
        self.writes: list[tuple[int, bytes]] = []

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def write(self, content: Buffer) -> int:
        self.writes.append((self._position, data := bytes(content)))
        self._position += len(data)
        self.size = max(self.size, self._position)
        return len(data)

    def readinto(self, buffer: Buffer) -> int:
        view, start = memoryview(buffer), self._position
        self._file.seek(start)
        view[:] = self._file.read(len(view)).ljust(len(view), b"\0")
        for offset, data in self.writes:
            first, last = max(offset, start), min(offset + len(data), start + len(view))
            if first < last:
                view[first - start : last - start] = data[first - offset : last - offset]
        self._position += len(view)
        return len(view)
