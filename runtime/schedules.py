"""The schedules that `layoutc tune` found, one small file for each layout and target.

Importing this loads no numpy, since `layoutc run` asks for the fingerprint at every start.
"""

import hashlib
import json
import os
from dataclasses import asdict, astuple
from pathlib import Path
from typing import TYPE_CHECKING

from layoutc.compiler.schedule import Schedule
from layoutc.runtime.cache import cache_dir, preferred_cache_dir

if TYPE_CHECKING:
    from layoutc.compiler.model import Layout


def schedule_for(layout: "Layout", target: str) -> Schedule:
    """The remembered schedule, else the target's default."""
    from layoutc.hardware.defaults import default_schedule

    return _read(_path(layout, target)) or default_schedule(target)


def remember(layout: "Layout", target: str, schedule: Schedule) -> Path:
    path = _path(layout, target)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_suffix(f".{os.getpid()}")
    scratch.write_text(json.dumps(asdict(schedule)))
    return scratch.replace(path)


def forget() -> int:
    """Goes back to the defaults, and has the bridge calibrate again. Returns how many schedules there were."""
    paths = _paths()
    for path in (*paths, *preferred_cache_dir().glob("calibration/*")):
        path.unlink(missing_ok=True)
    return len(paths)


def fingerprint() -> str:
    """Changes whenever a remembered schedule does."""
    return hashlib.sha256(repr([(path.name, _read(path)) for path in _paths()]).encode()).hexdigest()[:16]


def _folder() -> Path:
    return cache_dir() / "schedules"


def _paths() -> list[Path]:
    return sorted(_folder().glob("*.json"))


def _path(layout: "Layout", target: str) -> Path:
    from layoutc.compiler.canonical import digest

    return _folder() / f"{digest(layout)}-{target}.json"


def _read(path: Path) -> Schedule | None:
    """A schedule only affects speed, so a damaged one, or one from another release, counts as none."""
    try:
        schedule = Schedule(**json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    if not all(type(value) is int and value >= 0 for value in astuple(schedule)):
        return None
    tiles = schedule.gemm_vectors, schedule.gemm_tokens, schedule.rounded_vectors, schedule.rounded_tokens
    return schedule if schedule.gemv_vectors and all(tiles) else None
