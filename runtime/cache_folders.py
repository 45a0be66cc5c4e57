"""Where the cache's files lie. Code is kept and loaded only where no other user can replace it."""

import atexit
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from layoutc.errors import LayoutcError
from layoutc.runtime.private_files import claim_folder, is_closed, is_pinned, make_folder, safe_path


class CacheError(LayoutcError):
    """There is nowhere to put what must be built."""


class Folders(NamedTuple):
    code: Path  # where code is built and loaded. If that is not one of `homes`, it holds copies
    homes: tuple[Path, ...]  # where files are looked for. New ones go to the first

    @property
    def originals(self) -> list[Path]:
        """The shared or read-only home that the copies come from, if there is one."""
        return [home for home in self.homes if home != self.code]


def folders_for(preferred: Path) -> Folders:
    """The preferred folder alone, unless it is shared, read-only or mounted noexec."""
    home = _home_in(preferred)
    if home and is_writable(home) and not any(_drawbacks(home)):
        return Folders(home, (home,))
    homes = [home] if home else []
    writable = [each for each in (*homes, _temporary_dir()) if each and is_writable(each)]
    if not writable and not homes:
        raise nowhere_to_build(preferred)
    code = min(writable or homes, key=_drawbacks)
    if is_pinned(code):
        os.set_inheritable(int(code.name), True)  # for the program that `layoutc run` becomes
    return Folders(code, tuple(dict.fromkeys([*writable[:1], *homes])))


def is_writable(folder: Path) -> bool:
    return os.access(folder, os.W_OK | os.X_OK)


def is_noexec(path: Path) -> bool:
    return sys.platform == "linux" and bool(os.statvfs(path).f_flag & os.ST_NOEXEC)


def why_unfit(preferred: Path) -> str:
    """For a folder that code is not loaded from."""
    if not (os.path.isdir(preferred) and is_writable(preferred)):
        return f"{preferred} cannot be written"
    if is_noexec(preferred):
        return f"{preferred} is mounted noexec"
    return f"other users can change {preferred} or a folder above it"


def nowhere_to_build(preferred: Path) -> CacheError:
    return CacheError(
        f"there is nowhere to build code: {why_unfit(preferred)}, and no temporary folder can stand in. "
        "Set LAYOUTC_CACHE to a folder of your own."
    )


def _drawbacks(folder: Path) -> tuple[bool, bool]:
    """The worst first. A pinned path fails a program that outlives the one that started it."""
    return is_noexec(folder), is_pinned(folder)


def _home_in(preferred: Path) -> Path | None:
    """The folder itself, or this user's own part of it if others can write there."""
    with suppress(OSError):
        make_folder(preferred)
        folder = Path(os.path.realpath(preferred))  # links are followed once, so changing them later does nothing
        if is_closed(folder):
            return safe_path(folder) if os.access(folder, os.R_OK | os.X_OK) else None
        own = folder / f"user-{os.geteuid()}"
        make_folder(own)
        if own.lstat().st_uid == os.geteuid():
            return safe_path(claim_folder(own, 0o700))
    return None


def _temporary_dir() -> Path | None:
    with suppress(OSError):
        parent = Path(os.path.realpath(tempfile.gettempdir()))
        folder = parent / f"layoutc-{os.geteuid()}"
        make_folder(folder)
        return safe_path(folder if is_closed(folder) and is_writable(folder) else _spare_dir(parent))
    return None


@cache
def _spare_dir(parent: Path) -> Path:
    """For when someone else has taken the usual name."""
    folder = Path(tempfile.mkdtemp(prefix="layoutc-", dir=parent))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
