"""The schedules that `layoutc tune` found, one small file for each layout and target.

Importing this loads no numpy, since `layoutc run` asks for the fingerprint at every start.
"""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from layoutc.compiler.schedule import Schedule
from layoutc.runtime.cache import cache_dir, cache_folders, preferred_cache_dir
from layoutc.runtime.cache_folders import is_writable
from layoutc.runtime.private_files import claim_folder, write_private

if TYPE_CHECKING:
    from layoutc.compiler.model import Layout

_COUNT, _BYTES = range(1, 33), range(1 << 24)
_ALLOWED = {"panel_bytes": _BYTES, "prefetch": _BYTES, "prefetch_level": (1, 2)}  # the other fields are counts
_CALIBRATION = "[0-9a-f]" * 16  # a name that bridge/c/autotuner/records.c gives


def schedule_for(layout: "Layout", target: str) -> Schedule:
    """The remembered schedule, else the target's default."""
    from layoutc.runtime.hardware.defaults import default_schedule

    path = _paths().get(_name(layout, target))
    return (_read(path) if path else None) or default_schedule(target)


def remember(layout: "Layout", target: str, schedule: Schedule) -> Path:
    path = claim_folder(_folders()[0]) / _name(layout, target)
    write_private(path, json.dumps(asdict(schedule)).encode())
    return path


def forget() -> int:
    """Goes back to the defaults, and has the bridge calibrate again. Returns how many schedules there were."""
    paths, folders = (
        _paths().values(),
        (home / "calibration" for home in (preferred_cache_dir(), *cache_folders().homes)),
    )
    calibrations = [path for folder in folders if not folder.is_symlink() for path in folder.glob(_CALIBRATION)]
    for path in (*paths, *filter(Path.is_file, calibrations)):
        path.unlink(missing_ok=True)
    return len(paths)


def fingerprint() -> str:
    """Changes whenever a remembered schedule does."""
    found = [(name, _read(path)) for name, path in sorted(_paths().items())]
    return hashlib.sha256(repr(found).encode()).hexdigest()[:16]


def _folders() -> list[Path]:
    """The first is for new ones: a shared volume outlasts the temporary folder, unless it is read-only."""
    folders = sorted([*cache_folders().originals, cache_dir()], key=is_writable, reverse=True)
    return [folder / "schedules" for folder in folders]


def _paths() -> dict[str, Path]:
    """By name, from the first folder that has it."""
    folders = [each for each in reversed(_folders()) if not each.is_symlink()]
    return {path.name: path for folder in folders for path in folder.glob("*.json") if path.is_file()}


def _name(layout: "Layout", target: str) -> str:
    from layoutc.compiler.canonical import digest

    return f"{digest(layout)}-{target}.json"


def _read(path: Path) -> Schedule | None:
    """A schedule only affects speed, so a damaged one, or one from another release, counts as none."""
    try:
        schedule = Schedule(**json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        return None
    sound = all(type(value) is int and value in _ALLOWED.get(name, _COUNT) for name, value in asdict(schedule).items())
    return schedule if sound else None  # these numbers reach generated C
