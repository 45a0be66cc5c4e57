"""The hidden names under which outputs are written: who holds one, and clearing those that killed runs left."""

import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from layoutc.errors import LayoutcError

_NAMES = 8


def partial_paths(path: Path) -> list[Path]:
    """The same for every run, so that the next one clears what a killed one left. Short enough for any name.

    All but the first are for when a leftover cannot be removed, such as another user's in a sticky folder.
    """
    return _hidden_paths(path, "partial")


def leftover_paths(path: Path) -> list[Path]:
    """Where a killed run may have left an unfinished output, or the old shard that it had set aside."""
    return partial_paths(path) + _hidden_paths(path, "old")


def free_aside_path(path: Path) -> Path:
    """Where an old shard waits while a new set takes its name."""
    return _free(path, _hidden_paths(path, "old"))


def _hidden_paths(path: Path, suffix: str) -> list[Path]:
    name = os.fsencode(path.name)
    stem = f".{name[:200].decode('ascii', 'ignore')}.{xxh3_64_hexdigest(name)[:8]}"
    return [path.with_name(f"{stem}{f'.{number}' if number else ''}.{suffix}") for number in range(_NAMES)]


def _free(path: Path, names: list[Path]) -> Path:
    free = [name for name in names if _clear(path, name)]
    if not free:
        raise LayoutcError(
            f"{path}: {names[0].name} and others like it are in the way, and cannot be removed. "
            "Have their owner remove them, or write elsewhere with -o."
        )
    return free[0]


@contextmanager
def claim_partial(path: Path, mode: int) -> Iterator[tuple[Path, int]]:
    """A new, locked file and its descriptor. Unless it has been renamed, it is gone afterwards."""
    partial = _free(path, partial_paths(path))
    try:
        descriptor = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
    except FileExistsError as error:
        raise _busy(path) from error
    try:
        _lock(path, partial, descriptor, fcntl.LOCK_EX)
        try:
            yield partial, descriptor
        finally:
            if still_names(partial, descriptor):
                partial.unlink()
    finally:
        os.close(descriptor)


def require_held(path: Path, partial: Path, descriptor: int) -> None:
    if not still_names(partial, descriptor):
        raise _busy(path)


def clear_leftovers(path: Path) -> None:
    """Frees the space of a killed run, even for a shard that this run will skip."""
    for name in leftover_paths(path):
        with suppress(LayoutcError):
            _clear(path, name)


def _clear(path: Path, partial: Path) -> bool:
    """Gives whether the name is free now. A leftover is never reused: it may be linked to a file that matters."""
    with suppress(OSError), _unless_in_use(path, partial):
        partial.unlink()
    return not os.path.lexists(partial)


@contextmanager
def _unless_in_use(path: Path, partial: Path) -> Iterator[None]:
    """A file that we may not even read passes for abandoned. If it is not, its writer stops before it publishes."""
    if stat.S_ISREG(partial.lstat().st_mode):
        for access, lock in ((os.O_RDWR, fcntl.LOCK_EX), (os.O_RDONLY, fcntl.LOCK_SH)):  # the pairs that NFS allows
            try:
                descriptor = os.open(partial, access | os.O_NOFOLLOW | os.O_NONBLOCK)
            except PermissionError:
                continue
            try:
                _lock(path, partial, descriptor, lock)
                yield
                return
            finally:
                os.close(descriptor)
    yield


def _lock(path: Path, partial: Path, descriptor: int, kind: int) -> None:
    """The kernel drops the lock when its holder dies, which tells an abandoned file from a live one."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise _busy(path) from error
    except OSError as error:
        # Where there are no locks, the later of two runs takes the name, and `require_held` stops the earlier.
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
    require_held(path, partial, descriptor)


def still_names(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.lstat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def _busy(path: Path) -> LayoutcError:
    return LayoutcError(f"{path}: another layoutc is writing this file. Wait for it to finish.")
