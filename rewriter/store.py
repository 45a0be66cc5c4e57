"""The folder in which the bridge keeps interleaved weights under `run --auto`. runtime/bridge/c/plain/store.c fills it.

Each source file has an entry: a folder with a file for each tensor, and a record of the source. Any of them may be
removed at any time, even under a running program.
"""

import json
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from layoutc.errors import LayoutcError
from layoutc.runtime.cache import preferred_cache_dir
from layoutc.shard_names import ShardName

READY, UNFINISHED, SUPERSEDED, UNREACHABLE = "ready", "unfinished", "from an earlier release", "source is unreachable"
_ENTRY = re.compile(r".*\.layoutc-[0-9a-f]{16}")  # the store may be a folder that holds other things too
_RECORD = re.compile(rb"([0-9]{1,20}) (-?[0-9]{1,20}) ([\w-]+)\n([^\0]+)\0([^\0]+)")
_DRAFTS = "*.??????"  # that a killed program left
_IN_HUB_CACHE = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/[^/]+/(.+)")


class Record(NamedTuple):
    origin: str  # what the user knows the source by
    target: str
    stamps: dict[Path, tuple[int, int]]  # the size and time of each file of the source
    is_whole_model: bool = False  # as 89cef5c kept them


@dataclass(frozen=True)
class Entry:
    folder: Path

    @cached_property
    def record(self) -> Record | None:
        with suppress(OSError):
            if found := _RECORD.fullmatch(self._read("source")):
                source, given = os.fsdecode(found[4]), os.fsdecode(found[5])
                origin = "/".join(cached.groups()) if (cached := _IN_HUB_CACHE.fullmatch(given)) else given
                return Record(origin, found[3].decode(), {Path(source): (int(found[1]), int(found[2]))})
        with suppress(OSError, ValueError, TypeError, KeyError):
            earlier = json.loads(self._read("source.json"))
            shards = zip(ShardName.set_of(Path(earlier["source"])), earlier["sources"], strict=True)
            stamps = {path: (int(size), int(time)) for path, (size, time, _) in shards}
            return Record(str(earlier["origin"]), str(earlier["target"]), stamps, is_whole_model=True)
        return None

    @property
    def size(self) -> int:
        return sum(stamp[0] for stamp in map(_stamp, filter(Path.is_file, self.folder.glob("*"))) if stamp)

    @property
    def state(self) -> str:
        if not (record := self.record):
            return UNFINISHED
        try:
            now = {path: _stamp(path) for path in record.stamps}
        except OSError:
            return UNREACHABLE
        if now != record.stamps:
            return "source is gone" if None in now.values() else "out of date"
        return SUPERSEDED if record.is_whole_model else READY

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.folder)

    def prune(self) -> bool:
        """Whether all of it went."""
        if is_stale := self.state not in (READY, UNREACHABLE):
            self.remove()
        for draft in self.folder.glob(_DRAFTS):
            draft.unlink(missing_ok=True)
        return is_stale

    def _read(self, name: str) -> bytes:
        return path.read_bytes() if (path := self.folder / name).is_file() else b""


def store_folder() -> Path:
    chosen = os.environ.get("LAYOUTC_STORE")
    return Path(chosen).expanduser().absolute() if chosen else preferred_cache_dir() / "models"


def entries() -> list[Entry]:
    folders = (each for each in sorted(store_folder().glob("*")) if each.is_dir() and not each.is_symlink())
    return [Entry(each) for each in folders if _ENTRY.fullmatch(each.name)]


def open_store() -> int:
    """Makes the folder, and removes the copies that no longer serve and can be made again. Returns their bytes."""
    try:
        store_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise LayoutcError(f"{store_folder()}: {error.strerror}. Set LAYOUTC_STORE to another folder.") from error
    freed = 0
    for entry in entries():
        if entry.state == SUPERSEDED:
            with suppress(OSError):  # a store that others keep may be read-only
                size = entry.size
                entry.remove()
                (store_folder() / ".locks" / entry.folder.name).unlink(missing_ok=True)
                freed += size
    with suppress(OSError):
        (store_folder() / ".locks").rmdir()
    return freed


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns
