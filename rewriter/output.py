"""Writes a file so that its name never stands for anything but a finished, flushed result."""

import ctypes
import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from layoutc.errors import LayoutcError
from layoutc.rewriter.limits import MIB
from layoutc.rewriter.partials import claim_partial, require_held, still_names

_WRITEBACK_BYTES = 8 * MIB
_SYNC_FILE_RANGE_WRITE = 2
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)  # Linux only


class NoRoomError(LayoutcError):
    """The disk or the user's quota is full."""


class Output:
    """A temporary file, beside the name that it will take."""

    def __init__(self, path: Path, partial: Path, descriptor: int) -> None:
        self.path = path
        self.partial = partial
        self.descriptor = descriptor

    def write(self, offset: int, data: memoryview) -> None:
        start = offset
        while data:
            count = os.pwrite(self.descriptor, data, offset)
            data, offset = data[count:], offset + count
        # Keeps the disk busy from the start. It trails by one step, so that no page goes out half written.
        step = offset // _WRITEBACK_BYTES
        if _sync_file_range and step > max(start // _WRITEBACK_BYTES, 1):
            length = ctypes.c_int64((step - 1) * _WRITEBACK_BYTES)
            _sync_file_range(self.descriptor, ctypes.c_int64(0), length, _SYNC_FILE_RANGE_WRITE)

    def flush(self) -> None:
        os.fsync(self.descriptor)
        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):  # on macOS, fsync stops at the drive's cache
            with suppress(OSError):
                fcntl.fcntl(self.descriptor, full_sync)
        os.close(os.dup(self.descriptor))  # network file systems report errors at close; the original holds the lock

    def forget_cached_pages(self) -> None:
        """So that reading it back reads the disk."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def publish(self) -> None:
        with write_errors(self.path):
            require_held(self.path, self.partial, self.descriptor)
            os.replace(self.partial, self.path)
        flush_folder(self.path.parent)

    def withdraw(self) -> None:
        """Undoes `publish`, if that got as far as the name."""
        if still_names(self.path, self.descriptor):
            self.path.unlink()


@contextmanager
def open_output(path: Path, mode: int) -> Iterator[Output]:
    """Unless the caller publishes it, the file is gone afterwards."""
    with write_errors(path), claim_partial(path, mode) as (partial, descriptor):
        yield Output(path, partial, descriptor)


def flush_folder(folder: Path) -> None:
    with suppress(OSError):  # some file systems cannot, and a rename is atomic without it
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        way_out = "Free some space" if full else "Check the folder and its disk"
        raise (NoRoomError if full else LayoutcError)(
            f"{path}: cannot write it: {error.strerror or error}. The input is unharmed. "
            f"{way_out}, or write elsewhere with -o."
        ) from error
