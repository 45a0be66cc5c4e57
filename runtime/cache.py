"""Files that are costly to make, kept under a digest of all that went into them. Any of them may be deleted."""

import hashlib
import importlib.util
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cache
from pathlib import Path

from layoutc.runtime.cache_folders import Folders, folders_for, is_writable, nowhere_to_build
from layoutc.runtime.private_files import discard, read_private, write_private

_SOURCE_SUFFIXES = (".py", ".h", ".c", ".map", ".toml", ".lark", ".layout")


def preferred_cache_dir() -> Path:
    """$LAYOUTC_CACHE, else the user's cache folder."""
    if chosen := os.environ.get("LAYOUTC_CACHE"):
        return Path(os.path.expanduser(chosen)).absolute()
    from platformdirs import user_cache_path

    return user_cache_path("layoutc").absolute()


def cache_folders() -> Folders:
    return folders_for(preferred_cache_dir())


def cache_dir() -> Path:
    """Where code is built and loaded: the preferred folder, or a private one if that will not do."""
    return cache_folders().code


def scratch_dir() -> tempfile.TemporaryDirectory[str]:
    """In the cache, since the system's temporary folder may be read-only, or open to others."""
    if not is_writable(folder := cache_dir()):
        raise nowhere_to_build(preferred_cache_dir())
    return tempfile.TemporaryDirectory(prefix="building-", dir=folder)


def cached(key_parts: Iterable[object], suffix: str, build: Callable[[Path], object], refresh: bool = False) -> Path:
    """The file for this key. If it is missing or damaged, `build` writes it at the path that it is given.

    Parts are compared by their repr. `build` may leave other files beside its path; they are removed.
    """
    name = hashlib.sha256(repr((*key_parts, suffix)).encode(errors="backslashreplace")).hexdigest()[:32] + suffix
    folders = cache_folders()
    entry = next((home / name for home in folders.homes if not refresh and _intact(home / name)), None)
    if entry is None:
        entry = folders.homes[0] / name
        with _lock(entry.with_suffix(".lock")):
            if refresh or not _intact(entry):
                _make(entry, build)
    loaded = folders.code / name
    if loaded != entry and read_private(loaded) != (data := entry.read_bytes()):
        write_private(loaded, data, entry.stat().st_mode)
    return loaded


@cache
def generator_version() -> str:
    """Changes with any source file of the compiler, so that no edit or upgrade meets stale kernels."""
    return _version_of("compiler")


@cache
def kernels_version() -> str:
    """The same, for kernels that are also made from a built-in format."""
    return _version_of("grammars", "compiler")


@cache
def package_version() -> str:
    """Changes with any source file that a kernel or the bridge may depend on, for a key that cannot list them."""
    return _version_of("grammars", "compiler", "runtime")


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


def _make(entry: Path, build: Callable[[Path], object]) -> None:
    with scratch_dir() as scratch:
        fresh = Path(scratch, entry.name)
        build(fresh)
        data = fresh.read_bytes()
        write_private(entry, data, fresh.stat().st_mode)
        write_private(entry.with_suffix(".sum"), _seal(entry, data))


def _seal(entry: Path, data: bytes) -> bytes:
    """It covers the name, so that one entry cannot pass for another."""
    return f"{hashlib.sha256(data).hexdigest()} {entry.name}".encode()


def _intact(entry: Path) -> bool:
    data = read_private(entry)
    return data is not None and read_private(entry.with_suffix(".sum")) == _seal(entry, data)


def _lock(path: Path) -> AbstractContextManager[object]:
    """Only saves work, so a file system without locks does without."""
    from filelock import FileLock

    held = ExitStack()
    with suppress(OSError, NotImplementedError):
        if os.path.lexists(path) and read_private(path) is None:
            discard(path)
        held.enter_context(FileLock(path, mode=0o600))  # whoever can open it can hold it for ever
    return held
