"""What may be written where. Every check here only looks, so a dry run makes them too."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from layoutc.errors import LayoutcError
from layoutc.rewriter.fingerprints import shard_fingerprint
from layoutc.rewriter.model import Model
from layoutc.rewriter.output import NoRoomError
from layoutc.rewriter.partials import leftover_paths
from layoutc.rewriter.shard import Shard, open_shard
from layoutc.rewriter.stores import is_ollama_blob, store_at
from layoutc.words import size_text


def check_destinations(model: Model, paths: Sequence[Path]) -> None:
    """The paths are in one folder."""
    first = paths[0]
    if not first.parent.is_dir():
        raise LayoutcError(f"{first}: the folder {first.parent} does not exist. Create it first.")
    inputs = {(shard.header.state.device, shard.header.state.inode): shard.path for shard in model.shards}
    for path in paths:
        if path.exists() and not path.is_file():
            raise LayoutcError(f"{path}: this is not a regular file. Name another output with -o.")
        for info in (name.stat() for name in (path, *leftover_paths(path)) if os.path.exists(name)):
            if same := inputs.get((info.st_dev, info.st_ino)):
                raise LayoutcError(
                    f"{path}: the output is the same file as the input {same}. "
                    "Name another with -o, or work in place with --replace."
                )
    if store := store_at(first.parent):
        raise LayoutcError(f"{first}: this is inside {store}, which layoutc leaves alone. Name another folder with -o.")


def check_replaceable(paths: Sequence[Path], undoing: bool) -> None:
    """The paths are in one folder. Undoing a rewrite gives a store its own bytes back, so it may be done there."""
    store = store_at(paths[0].parent) if paths and not undoing else None
    for path in paths:
        if store:
            cause = f"it is inside {store}"
        elif is_ollama_blob(path) and not undoing:
            cause = "it is one of Ollama's blobs"
        elif path.is_symlink():
            cause = "it is a symbolic link, so the file that it points to would stay behind"
        elif path.stat().st_nlink > 1:
            cause = "it has other hard links, which would keep the old bytes"
        else:
            continue
        raise LayoutcError(f"{path}: --replace refuses it: {cause}. Write a new file with -o.")


def require_writable_folder(path: Path) -> None:
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise LayoutcError(f"{path}: cannot write it: its folder is read-only to you. Write elsewhere with -o.")


def free_space(folder: Path) -> float:
    usage = shutil.disk_usage(folder)
    return usage.free if usage.total else float("inf")  # some network file systems report no size at all


def require_space(path: Path, size: int, reclaimable: int = 0) -> None:
    if size > (free := free_space(path.parent) + reclaimable):
        raise NoRoomError(
            f"{path}: not enough disk space: it needs {size_text(size)}, {size_text(size - free)} more than is free. "
            "Free some, or write to another disk with -o; for a set of shards, --replace needs room for only one."
        )


def size_on_disk(path: Path) -> int:
    return path.lstat().st_size if os.path.lexists(path) else 0


def open_existing(path: Path) -> Shard | None:
    try:
        return open_shard(path)
    except LayoutcError:
        return None


def holds_same_weights(existing: Shard | None, model: Model, index: int) -> bool:
    """It is some form of the model's shard of that index, as far as fingerprints can tell."""
    if existing and existing.fingerprints:
        return existing.fingerprints == model.fingerprints[index]
    return existing is not None and shard_fingerprint(existing) == shard_fingerprint(model.shards[index])


def already_exists(path: Path) -> LayoutcError:
    return LayoutcError(f"{path}: a different file already exists. Overwrite it with --force, or name another with -o.")
