"""Rewritten copies of users' models, each in a folder with a record of what it was made from.

The record is written last, so a folder without one is unfinished.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from layoutc.errors import LayoutcError
from layoutc.runtime.cache import preferred_cache_dir
from layoutc.shard_names import ShardName
from layoutc.words import size_text

Say = Callable[[str], object]
Showing = Callable[[], AbstractContextManager[Callable[[int, int], None]]]
_RECORD, _LOCKS = "source.json", ".locks"
_ENTRY = re.compile(r".*\.layoutc-[0-9a-f]{16}")  # the store may be a folder that holds other things too
_IN_HUB_CACHE = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/[^/]+/(.+)")
_SPARE_BYTES = 10**9  # a copy that nobody asked for by name must not fill the disk


def store_folder() -> Path:
    chosen = os.environ.get("LAYOUTC_STORE")
    return Path(chosen).expanduser().absolute() if chosen else preferred_cache_dir() / "models"


@dataclass(frozen=True)
class Entry:
    folder: Path

    @property
    def record(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / _RECORD).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    @property
    def size(self) -> int:
        return sum(state[0] for state in _states(list(self.folder.glob("*"))) if state)

    @property
    def paths(self) -> list[Path]:
        return [self.folder / name for name in self.record.get("files", ())]

    @property
    def state(self) -> str:
        if not (record := self.record):
            return "unfinished"
        now = _states(ShardName.set_of(Path(record.get("source", ""))))
        return "source is gone" if None in now else "ready" if self.is_copy_of(now) else "out of date"

    def is_copy_of(self, sources: Sequence[list[int] | None]) -> bool:
        """Whichever release made it, since every later one runs it."""
        wanted = {"sources": sources, "copies": _stamps(self.paths)}
        record = self.record
        return all(record.get(key) == value for key, value in wanted.items())

    def remove(self) -> bool:
        """False if it is being written. A program that has it open runs on."""
        with self.locked(None) as held:
            if held and self.folder.exists():
                shutil.rmtree(self.folder)
            return held

    @contextmanager
    def locked(self, before_waiting: Callable[[], object] | None) -> Iterator[bool]:
        from filelock import FileLock, Timeout

        lock = FileLock(self.folder.parent / _LOCKS / self.folder.name)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            if before_waiting:
                before_waiting()
                lock.acquire()
        try:
            yield lock.is_locked
        finally:
            lock.release()


def entries() -> list[Entry]:
    return [Entry(each) for each in sorted(store_folder().glob("*")) if _ENTRY.fullmatch(each.name) and each.is_dir()]


def rewritten(source: Path, target: str, say: Say, showing: Showing) -> Path:
    """The copy of a model, made if need be; or the model itself, if it is rewritten."""
    key = hashlib.sha256(os.fsencode(f"{source.resolve()}\0{target}")).hexdigest()[:16]
    stem = re.sub(r"[^\w.-]", "_", ShardName.of(source).stem, flags=re.ASCII)[:80]
    entry = Entry(store_folder() / f"{stem}.layoutc-{key}")
    if entry.is_copy_of(_states(ShardName.set_of(source))):
        return entry.paths[0]
    if (size := _size_to_copy(source, target)) is None:
        return source
    try:
        store_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with entry.locked(lambda: say(f"waiting for another layoutc, which is rewriting {source.name}")):
            if not entry.is_copy_of(states := _states(ShardName.set_of(source))):
                about = {"origin": _origin(source), "target": target}
                for other in entries():
                    if other != entry and about.items() <= other.record.items():
                        other.remove()
                _make(entry, source, size, about | {"sources": states}, say, showing)
    except OSError as error:
        raise LayoutcError(f"{store_folder()}: {error.strerror}. Set LAYOUTC_STORE to another folder.") from error
    return entry.paths[0]


def _origin(source: Path) -> str:
    """What the user knows it by, which stays the same when the hub has a new version, or a link is moved."""
    path = os.path.abspath(source)
    return "/".join(cached.groups()) if (cached := _IN_HUB_CACHE.fullmatch(path)) else path


def _size_to_copy(source: Path, target: str) -> int | None:
    from layoutc.rewriter.cautions import nothing_to_interleave
    from layoutc.rewriter.model import open_model
    from layoutc.rewriter.plan import Options, plan_model

    model = open_model(source)
    if any(shard.stamp for shard in model.shards) and model.layouts:
        return None
    if not (plan := plan_model(model, Options(target))).layouts:
        raise LayoutcError(nothing_to_interleave(plan))
    return sum(shard.size for shard in model.shards)


def _make(entry: Entry, source: Path, size: int, record: dict[str, Any], say: Say, showing: Showing) -> None:
    from layoutc.rewriter import rewrite
    from layoutc.rewriter.destinations import free_space

    shutil.rmtree(entry.folder, ignore_errors=True)
    if (free := free_space(store_folder())) < size + min(size, _SPARE_BYTES):
        raise LayoutcError(
            f"{source}: its copy would take {size_text(size)}, of {size_text(free)} that are free in {store_folder()}. "
            "Free some, see `layoutc store`, or set LAYOUTC_STORE to a folder on another disk."
        )
    say(f"rewriting {source.name} for {record['target']}, once")
    entry.folder.mkdir()
    try:
        with showing() as progress:
            paths = rewrite(source, entry.folder, target=record["target"], progress=progress).paths
        record |= {"source": str(source.absolute())}
        record |= {"files": [path.name for path in paths], "copies": _stamps(paths)}
        (entry.folder / _RECORD).write_text(json.dumps(record, indent=2))
    except BaseException:
        shutil.rmtree(entry.folder, ignore_errors=True)
        raise
    own, total = size_text(entry.size), size_text(sum(each.size for each in entries()))
    say(f"the copy takes {own} of disk, and {store_folder()} now holds {total}; see `layoutc store`")


def _states(paths: Sequence[Path]) -> list[list[int] | None]:
    """With the time of the last change of any kind, which no program can set back. Inodes change with some mounts."""

    def state(path: Path) -> list[int] | None:
        try:
            info = path.stat()
        except OSError:
            return None
        return [info.st_size, info.st_mtime_ns, info.st_ctime_ns]

    return list(map(state, paths))


def _stamps(paths: Sequence[Path]) -> list[list[int] | None]:
    """Enough to tell that our own files are untouched, and the same after a chmod or a move."""
    return [state and state[:2] for state in _states(paths)]
