"""The big and little cores that this process may use."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from layoutc.runtime.hardware.allowance import usable_cpus
from layoutc.runtime.hardware.cpu import sysctl

_LITTLE = 0.7  # a core with less than this share of the best one's capacity
_USUAL_LITTLE_SPEED = 0.35


@dataclass(frozen=True)
class Cores:
    """Physical cores: a second hardware thread adds little to a matmul."""

    big: int
    little: int = 0
    little_speed: float = _USUAL_LITTLE_SPEED


def host_cores() -> Cores:
    """A container's quota is spent on big cores first."""
    cores, most = _reachable_cores(), usable_cpus()
    big = min(cores.big, most)
    return Cores(big, min(cores.little, most - big), cores.little_speed)


def _reachable_cores() -> Cores:
    if hasattr(os, "sched_getaffinity"):
        return linux_cores(Path("/sys/devices"), os.sched_getaffinity(0))
    big, little = (int.from_bytes(sysctl(f"hw.perflevel{level}.physicalcpu"), "little") for level in (0, 1))
    return Cores(big or os.cpu_count() or 1, little)


def linux_cores(devices: Path, cpus: set[int]) -> Cores:
    """Arm kernels state each core's capacity; Intel's little cores have a PMU of their own, one for each design."""
    atoms = {cpu for pmu in ("cpu_atom", "cpu_lowpower") for cpu in _cpu_list(_read(devices / pmu / "cpus"))}
    capacities = {}
    for cpu in cpus:
        folder = devices / f"system/cpu/cpu{cpu}"
        capacity = _USUAL_LITTLE_SPEED * 1024 if cpu in atoms else int(_read(folder / "cpu_capacity") or 1024)
        capacities[_read(folder / "topology/thread_siblings_list") or str(cpu)] = capacity
    speeds = [capacity / max(capacities.values()) for capacity in capacities.values()]
    little = [speed for speed in speeds if speed < _LITTLE]
    return Cores(len(speeds) - len(little), len(little), fmean(little or [_USUAL_LITTLE_SPEED]))


def _cpu_list(text: str) -> set[int]:
    spans = (part.split("-") for part in text.split(",") if part)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
