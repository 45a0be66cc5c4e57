"""Writes a file so that its name never stands for anything but a finished, flushed result."""

import ctypes
import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from layoutc.errors import LayoutcError
from layoutc.rewriter.limits import MIB
from layoutc.words import size_text

_WRITEBACK_BYTES = 8 * MIB
_SYNC_FILE_RANGE_WRITE = 2
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)  # Linux only


def partial_path(path: Path) -> Path:
    """The same for every run, so that the next one clears what a killed one left. Short enough for any name."""
    name = os.fsencode(path.name)
    return path.with_name(f".{name[:200].decode('ascii', 'ignore')}.{xxh3_64_hexdigest(name)[:8]}.partial")


def require_space(path: Path, size: int) -> None:
    usage = shutil.disk_usage(path.parent)
    if usage.total and size > usage.free:  # some network file systems report no size at all
        raise LayoutcError(
            f"{path}: not enough disk space: it needs {size_text(size)}, and {size_text(usage.free)} is free. "
            "Free some, or write to another disk with -o; for a set of shards, --replace needs room for only one."
        )


class Output:
    """A temporary file, beside the name that it will take."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self.partial = partial_path(path)
        self._descriptor = descriptor

    def write(self, offset: int, data: memoryview) -> None:
        start = offset
        while data:
            count = os.pwrite(self._descriptor, data, offset)
            data, offset = data[count:], offset + count
        # Keeps the disk busy from the start. It trails by one step, so that no page goes out half written.
        step = offset // _WRITEBACK_BYTES
        if _sync_file_range and step > max(start // _WRITEBACK_BYTES, 1):
            length = ctypes.c_int64((step - 1) * _WRITEBACK_BYTES)
            _sync_file_range(self._descriptor, ctypes.c_int64(0), length, _SYNC_FILE_RANGE_WRITE)

    def flush(self) -> None:
        os.fsync(self._descriptor)
        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):  # on macOS, fsync stops at the drive's cache
            with suppress(OSError):
                fcntl.fcntl(self._descriptor, full_sync)
        os.close(os.dup(self._descriptor))  # network file systems report errors at close; the original holds the lock

    def forget_cached_pages(self) -> None:
        """So that reading it back reads the disk."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def copy_ownership(self, original: Path) -> None:
        info = original.stat()
        with suppress(OSError):  # only root may give a file away
            os.fchown(self._descriptor, info.st_uid, info.st_gid)
        with suppress(OSError):  # FAT has no modes
            os.fchmod(self._descriptor, stat.S_IMODE(info.st_mode))

    def publish(self) -> None:
        if not _still_names(self.partial, self._descriptor):
            raise _busy(self.path)
        os.replace(self.partial, self.path)
        # The rename is atomic with or without this, and some file systems cannot flush a folder.
        with suppress(OSError), _opened(self.path.parent, os.O_RDONLY) as folder:
            os.fsync(folder)


@contextmanager
def open_output(path: Path, mode: int) -> Iterator[Output]:
    """Unless the caller publishes it, the file is gone afterwards."""
    partial = partial_path(path)
    try:
        _remove_abandoned(path, partial)
        with _opened(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode) as descriptor:
            _lock(path, partial, descriptor)
            try:
                yield Output(path, descriptor)
            finally:
                if _still_names(partial, descriptor):
                    partial.unlink()
    except FileExistsError as error:
        raise _busy(path) from error
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        way_out = "Free some space" if full else "Check the folder and its disk"
        raise LayoutcError(
            f"{path}: cannot write it: {error.strerror or error}. The input is unharmed. "
            f"{way_out}, or write elsewhere with -o."
        ) from error


def clear_leftovers(path: Path) -> None:
    """Frees the space of a killed run, even for a shard that this run will skip."""
    with suppress(LayoutcError, OSError):
        _remove_abandoned(path, partial_path(path))


def _remove_abandoned(path: Path, partial: Path) -> None:
    """It is never reused, since someone may have linked it to a file that matters."""
    with suppress(FileNotFoundError), _opened(partial, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK) as descriptor:
        _lock(path, partial, descriptor)
        partial.unlink()


def _lock(path: Path, partial: Path, descriptor: int) -> None:
    """The kernel drops the lock when its holder dies, which tells an abandoned file from a live one."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise _busy(path) from error
    except OSError as error:
        # Where there are no locks, the later of two runs takes the name, and `publish` stops the earlier.
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
    if not _still_names(partial, descriptor):
        raise _busy(path)


def _still_names(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.lstat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def _busy(path: Path) -> LayoutcError:
    return LayoutcError(f"{path}: another layoutc is writing this file. Wait for it to finish.")


@contextmanager
def _opened(path: Path, flags: int, mode: int = 0o600) -> Iterator[int]:
    descriptor = os.open(path, flags, mode)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
