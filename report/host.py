"""This machine as a device: its memory and clock, and one kernel timed to scale the cost table by."""

import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from statistics import fmean, median
from typing import Any

from layoutc.compiler.language.builtin import source_layout
from layoutc.compiler.model import Layout
from layoutc.errors import LayoutcError
from layoutc.measure.peaks import Peaks, host_peaks
from layoutc.measure.results import cached_json
from layoutc.measure.timing import seconds
from layoutc.report.machine import TYPICAL_TYPE, Calibration, Machine
from layoutc.runtime.cache import generator_version
from layoutc.runtime.hardware.allowance import usable_memory
from layoutc.runtime.hardware.costs import core_for_target
from layoutc.runtime.hardware.cpu import has_amx, has_sve, host_name
from layoutc.runtime.hardware.defaults import default_layout
from layoutc.runtime.hardware.devices import HOST, Device, Figure, device_named
from layoutc.runtime.hardware.topology import host_cores
from layoutc.runtime.schedules import fingerprint
from layoutc.runtime.threads import at_once

_UNMEASURED_GHZ = 3.0
_SECONDS = 0.25  # for each figure
_BUSY = 1.3  # wall time over CPU time
_WAS_BUSY = "This host was busy when it was measured: pass --remeasure when it is idle."


@dataclass(frozen=True)
class KernelTimes:
    """Cycles per multiply-add."""

    gemv: float  # one undisturbed core with its weights in cache, as in the cost table
    gemm: float
    crowded_gemm: float  # with every core at work
    streamed: float  # gemv from memory
    busy: bool  # other programs took CPU time meanwhile


def host_machine(remeasure: bool = False) -> Machine:
    """The first call takes a few seconds; later ones read the cache. A disturbed measurement is retried once."""
    peaks = host_peaks(remeasure)
    device = _device(peaks)
    if peaks.ghz is None:
        return Machine(device, notes=("With no C compiler, only the memory of this host was timed.",))
    if device.target == "portable":
        return Machine(replace(device, cores=None), notes=("No kernel costs are known for a CPU like this one.",))
    layout = default_layout(source_layout(TYPICAL_TYPE), device.target)
    key = ["host kernel", host_name(), asdict(peaks), layout.name, generator_version(), fingerprint()]
    ghz, cores = peaks.ghz, device.cores or 1
    try:
        saved = cached_json(key, lambda: [asdict(_time_kernel(layout, ghz, cores)), remeasure], remeasure)
    except LayoutcError:
        return Machine(device, notes=("No kernel could be built and timed here; `layoutc doctor` says why.",))
    machine, already_retried = _calibrated(device, layout, KernelTimes(**saved[0])), saved[1]
    return host_machine(True) if _WAS_BUSY in machine.notes and not already_retried and _is_idle(cores) else machine


def _calibrated(device: Device, layout: Layout, timed: KernelTimes) -> Machine:
    assert device.ghz and device.bandwidth and device.core_bandwidth
    table = core_for_target(device.target).layout(layout)
    at_1_gb_s = layout.format.block_bytes / layout.format.block_size * device.ghz  # cycles per weight
    probed = at_1_gb_s / device.core_bandwidth
    # A kernel that reads a mapped file's small pages may get less than the bandwidth probe did.
    reading = min(max(probed, timed.streamed - timed.gemv), timed.streamed)
    stall = max(timed.streamed - max(timed.gemv, reading), 0) / min(timed.gemv, reading)
    # Cores that all work at once run at a lower clock, or share their pipes.
    sustained = device.ghz * min(timed.gemm / timed.crowded_gemm, 1)
    rate = at_1_gb_s / reading
    return Machine(
        replace(device, ghz=sustained, core_bandwidth=rate, bandwidth=max(device.bandwidth, round(rate, 1))),
        Calibration(timed.gemv / table.gemv, timed.gemm / table.gemm, stall),
        notes=(_WAS_BUSY,) if timed.busy or probed > _BUSY * timed.streamed else (),
    )


def _is_idle(cores: int) -> bool:
    try:
        return os.getloadavg()[0] < cores / 2
    except (OSError, AttributeError):  # Android does not say
        return False


def _device(peaks: Peaks) -> Device:
    host, cores = device_named(HOST), host_cores()
    measured: dict[str, Any] = {
        "title": host.title,
        "system": host.system,
        "target": host.target,
        "core": core_for_target(host.target).name,
        "cores": cores.big,
        "little_cores": cores.little,
        "little_speed": round(cores.little_speed, 2),
        "ghz": round(peaks.ghz or _UNMEASURED_GHZ, 2),
        "bandwidth": round(peaks.read_bandwidth(), 1),
        "core_bandwidth": round(peaks.read_bandwidth(1), 1),
        "ram": usable_memory() // 10**6 / 1000,
    } | {name: True for name, has in (("sve", has_sve()), ("amx", has_amx())) if has}
    figures = {key: Figure(value, "measured") for key, value in measured.items()}
    if peaks.ghz is None:
        figures["ghz"] = Figure(_UNMEASURED_GHZ, "with no C compiler, only memory is timed", assumed=True)
    return replace(host, figures=figures, **measured)


def _time_kernel(layout: Layout, ghz: float, cores: int) -> KernelTimes:
    from layoutc.measure.bench import PREFILL, HostKernel, Shape, timed_costs, uncached

    kernel = HostKernel(layout)

    def readings(shape: Shape, threads: int = 1) -> list[tuple[float, float]]:
        """Cycles per multiply-add, by each thread's own CPU time and by the wall clock."""
        calls = [kernel.call(shape) for _ in range(threads)]
        scale = ghz * 1e9 / shape.multiply_adds
        return [(own * scale, wall * scale) for each in at_once(_time_calls, calls) for own, wall in each]

    crowded = readings(PREFILL, cores)
    return KernelTimes(
        gemv=timed_costs({layout: kernel.call}, ghz, 3)[layout].gemv,
        gemm=min(own for own, _ in readings(PREFILL)),
        crowded_gemm=fmean(own for own, _ in crowded),
        streamed=median(own for own, _ in readings(uncached(layout))),
        busy=fmean(wall / own for own, wall in crowded) > _BUSY,
    )


def _time_calls(call: Callable[[], object]) -> list[tuple[float, float]]:
    times: list[tuple[float, float]] = []
    while len(times) < 3 or sum(own for own, _ in times) < _SECONDS:
        start = time.thread_time()
        wall = seconds(call)
        times.append((time.thread_time() - start, wall))
    return times
