"""Where the cache's files lie. Code is kept and loaded only where no other user can replace it."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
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
        code = next(_lasting_dirs(), code)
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
        return _private_dir_in(tempfile.gettempdir())
    return None


def _lasting_dirs() -> Iterator[Path]:
    """Other places of this user's own, whose paths outlive the process."""
    from platformdirs import user_cache_path

    for parent in filter(None, (os.environ.get("XDG_RUNTIME_DIR"), str(user_cache_path()))):
        with suppress(OSError):
            folder = _private_dir_in(parent)
            if folder and not any(_drawbacks(folder)):
                yield folder


def _private_dir_in(place: str) -> Path | None:
    """Someone else may have taken the usual name. A spare one is then kept for later starts too."""
    parent, name = Path(os.path.realpath(place)), f"layoutc-{os.geteuid()}"
    make_folder(parent / name)
    candidates = chain([parent / name], parent.glob(f"{name}-*"))
    folder = next((each for each in candidates if is_closed(each) and is_writable(each)), None)
    return safe_path(folder or Path(tempfile.mkdtemp(prefix=f"{name}-", dir=parent)))
