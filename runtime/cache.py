"""Files that are costly to make, kept under a digest of all that went into them. Any of them may be deleted."""

import atexit
import hashlib
import importlib.util
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cache
from pathlib import Path

_SOURCE_SUFFIXES = (".py", ".h", ".c", ".map", ".toml", ".lark", ".layout")


def preferred_cache_dir() -> Path:
    """$LAYOUTC_CACHE, else the user's cache folder."""
    if chosen := os.environ.get("LAYOUTC_CACHE"):
        return Path(os.path.expanduser(chosen)).absolute()
    from platformdirs import user_cache_path

    return user_cache_path("layoutc").absolute()


def cache_dir() -> Path:
    """The preferred folder, or a private temporary one if that cannot be written or cannot hold code."""
    folder = preferred_cache_dir()
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK | os.X_OK) and (not is_noexec(folder) or is_noexec(_temporary_dir())):
            return folder
    return _temporary_dir()


def is_noexec(path: Path) -> bool:
    return sys.platform == "linux" and bool(os.statvfs(path).f_flag & os.ST_NOEXEC)


def cached(key_parts: Iterable[object], suffix: str, build: Callable[[Path], object]) -> Path:
    """The file for this key. If it is missing or damaged, `build` writes it at the path that it is given.

    Parts are compared by their repr. `build` may leave other files beside its path; they are removed.
    """
    name = hashlib.sha256(repr((*key_parts, suffix)).encode(errors="backslashreplace")).hexdigest()[:32]
    folder = cache_dir()
    entry, seal = folder / f"{name}{suffix}", folder / f"{name}.sum"
    if _intact(entry, seal):
        return entry
    with _lock(folder / f"{name}.lock"):
        if not _intact(entry, seal):
            with tempfile.TemporaryDirectory(prefix="building-", dir=folder) as scratch:
                fresh, fresh_seal = Path(scratch, entry.name), Path(scratch, seal.name)
                build(fresh)
                fresh_seal.write_bytes(_checksum(fresh))
                # Renamed, never written in place: another process may have the old file mapped.
                fresh.replace(entry)
                fresh_seal.replace(seal)
    return entry


@cache
def generator_version() -> str:
    """Changes with any source file of the compiler, so that no edit or upgrade meets stale kernels."""
    return _version_of("compiler")


@cache
def package_version() -> str:
    """Changes with any source file that a kernel or the bridge may depend on, for a key that cannot list them."""
    return _version_of("grammars", "compiler", "hardware", "runtime", "bridge")


def folder_of(part: str) -> Path:
    """Without importing it. In a checkout, the parts of layoutc do not lie inside its own folder."""
    spec = importlib.util.find_spec(f"layoutc.{part}")
    assert spec and spec.origin
    return Path(spec.origin).parent


def _version_of(*parts: str) -> str:
    digest = hashlib.sha256()
    for root in map(folder_of, parts):
        for path in sorted(path for path in root.rglob("*") if path.suffix in _SOURCE_SUFFIXES):
            digest.update(path.relative_to(root).as_posix().encode() + _checksum(path))
    return digest.hexdigest()[:16]


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _intact(entry: Path, seal: Path) -> bool:
    try:
        return seal.read_bytes() == _checksum(entry)
    except OSError:
        return False


def _lock(path: Path) -> AbstractContextManager[object]:
    """Only saves work, so a file system without locks does without."""
    from filelock import FileLock

    held = ExitStack()
    with suppress(OSError, NotImplementedError):
        held.enter_context(FileLock(path))
    return held


@cache
def _temporary_dir() -> Path:
    """Code is loaded from here, so a folder that someone else owns or may write is never used."""
    folder = Path(tempfile.gettempdir(), f"layoutc-{os.getuid()}")
    with suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077:
            return folder
    folder = Path(tempfile.mkdtemp(prefix="layoutc-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
