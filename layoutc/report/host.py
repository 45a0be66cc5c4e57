"""This machine as a device: its memory and clock, and one kernel timed to scale the cost table by."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

from layoutc.compiler.language.builtin import source_layout
from layoutc.compiler.model import Layout
from layoutc.errors import LayoutcError
from layoutc.hardware.costs import core_for_target
from layoutc.hardware.cpu import host_name
from layoutc.hardware.defaults import default_layout
from layoutc.hardware.devices import HOST, Device, Figure, device_named
from layoutc.hardware.topology import host_cores, host_ram
from layoutc.report.machine import Calibration, Machine
from layoutc.runtime.cache import generator_version
from layoutc.runtime.limits import Limits, host_limits
from layoutc.runtime.results import cached_json
from layoutc.runtime.schedules import fingerprint

_TYPICAL_TYPE = "Q4_K"
_UNMEASURED_GHZ = 3.0
_TRIES = 5  # the best counts: other work only ever slows a reading


def host_machine(remeasure: bool = False) -> Machine:
    """The first call takes a few seconds; later ones read the cache."""
    limits = host_limits(remeasure)
    device = _device(limits)
    if limits.ghz is None:
        return Machine(device, notes=("With no C compiler, only the memory of this host was timed.",))
    if device.target == "portable":
        return Machine(replace(device, cores=None), notes=("No kernel costs are known for a CPU like this one.",))
    layout = default_layout(source_layout(_TYPICAL_TYPE), device.target)
    key = ["calibration", host_name(), asdict(limits), layout.name, generator_version(), fingerprint()]
    try:
        gemv, gemm, streamed = cached_json(key, partial(_time_kernel, layout, limits.ghz), remeasure)
    except LayoutcError:
        return Machine(device, notes=("No kernel could be built and timed here; `layoutc doctor` says why.",))
    table = core_for_target(device.target).layout(layout)
    # A kernel that reads a mapped file's small pages may get less than the bandwidth probe did.
    at_1_gb_s = layout.format.block_bytes / layout.format.block_size * limits.ghz
    reading = max(at_1_gb_s / limits.read_bandwidth(1), streamed - gemv)
    stall = max(streamed - max(gemv, reading), 0) / min(gemv, reading)
    device = replace(device, core_bandwidth=at_1_gb_s / reading)
    return Machine(device, Calibration(gemv / table.gemv, gemm / table.gemm, stall))


def _device(limits: Limits) -> Device:
    host, cores = device_named(HOST), host_cores()
    measured: dict[str, Any] = {
        "title": host.title,
        "target": host.target,
        "core": core_for_target(host.target).name,
        "cores": cores.big,
        "little_cores": cores.little,
        "little_speed": round(cores.little_speed, 2),
        "ghz": round(limits.ghz or _UNMEASURED_GHZ, 2),
        "bandwidth": round(limits.read_bandwidth(), 1),
        "core_bandwidth": round(limits.read_bandwidth(1), 1),
        "ram": host_ram(),
    }
    figures = {key: Figure(value, "measured") for key, value in measured.items()}
    if limits.ghz is None:
        figures["ghz"] = Figure(_UNMEASURED_GHZ, "with no C compiler, only memory is timed", assumed=True)
    return replace(host, figures=figures, **measured)


def _time_kernel(layout: Layout, ghz: float) -> tuple[float, float, float]:
    """Cycles per multiply-add: gemv and gemm in cache, as the cost table has them, and gemv from memory."""
    from layoutc.runtime.bench import HostKernel, timed_costs, uncached

    kernel = HostKernel(layout)
    cost = timed_costs({layout: kernel.call}, ghz, _TRIES)[layout]
    from_memory = kernel.meter(uncached(layout))
    return cost.gemv, cost.gemm, ghz / max(from_memory() for _ in range(_TRIES))
