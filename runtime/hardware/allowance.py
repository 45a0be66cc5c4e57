"""The CPUs and memory that this process may use: the machine's, less what affinity and control groups withhold."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")
# memory.high counts: above it the kernel evicts a mapped model's pages.
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")


def usable_cpus() -> int:
    """How many threads can all run without a pause, so a quota of 2.5 CPUs gives 2. At least 1."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min([cpus, *_cpu_quotas()]), 1)


def usable_memory() -> int:
    """Bytes, whether or not they are free now. Swap does not count."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_memory_limits()])


def _cpu_quotas() -> Iterator[int]:
    for group in _groups("cpu"):
        version_1 = (_read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
        if limit := re.fullmatch(r"([0-9]+) ([1-9][0-9]*)", _read(group / "cpu.max") or " ".join(version_1)):
            yield int(limit[1]) // int(limit[2])


def _memory_limits() -> Iterator[int]:
    for group in _groups("memory"):
        # Version 1 also tells of the groups above those that a container can see.
        inherited = re.findall(r"^hierarchical_memory_limit (.*)", _read(group / "memory.stat"), re.MULTILINE)
        limits = [*inherited, *(_read(group / name) for name in _MEMORY_LIMITS)]
        yield from (int(limit) for limit in limits if limit.isdecimal())


def _groups(controller: str) -> Iterator[Path]:
    """The folder of this process's group and of each visible one above it, since all their limits hold."""
    for membership in re.finditer(r"^[0-9]+:([^:\n]*):(.*)", _read(_PROCESS / "cgroup"), re.MULTILINE):
        controllers, group = membership[1], PurePosixPath(membership[2])
        if controllers and controller not in controllers.split(","):
            continue
        for root, folder in _mounts(controller if controllers else None):
            # A container mounts only its own part of the tree; ".." is a group outside its namespace.
            if group.is_relative_to(root) and ".." not in (inner := group.relative_to(root)).parts:
                yield from (folder / each for each in (inner, *inner.parents))


def _mounts(controller: str | None) -> Iterator[tuple[str, Path]]:
    """Which group is mounted, and where, for a version 1 controller or (None) for version 2. See proc(5)."""
    mount = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    for root, folder, kind, options in re.findall(mount, _read(_PROCESS / "mountinfo"), re.MULTILINE | re.ASCII):
        if (kind == "cgroup2") if controller is None else (controller in options.split(",")):
            yield _unescaped(root), Path(_unescaped(folder))


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).rstrip("\n")
    except OSError:
        return ""
