"""The report as library calls."""

import os
from collections.abc import Sequence
from dataclasses import replace

from layoutc.compiler.model import Layout
from layoutc.compiler.targets import target_named
from layoutc.errors import LayoutcError
from layoutc.measure.peaks import streaming_at_most
from layoutc.report.attention import require_usable_cache
from layoutc.report.gain import Setup
from layoutc.report.headers import header_named, header_of, planned, require_tensors, with_choices
from layoutc.report.machine import Machine
from layoutc.report.remedies import Draft
from layoutc.report.scenario import Scenario
from layoutc.report.summary import Summary
from layoutc.report.text import screen
from layoutc.report.workload import Header, Workload, workload_of, workload_of_size
from layoutc.rewriter.given import read_given_layouts
from layoutc.rewriter.model import PathLike, Paths
from layoutc.rewriter.plan import Plan
from layoutc.runtime.hardware.devices import HOST, Device, device_named
from layoutc.runtime.hardware.memory import Memory

_PROBE_BYTES = 176 << 20  # so that a first `rewrite`, which measures the host, stays under 300 MiB


class Report(Summary):
    """One model on one device. `text()` and `as_json()` are its stable faces."""

    def text(self) -> str:
        return screen(self)


def forecast(
    model: Paths | float,
    device: PathLike | None = None,
    *,
    bandwidth: float | None = None,
    ram: float | None = None,
    scenario: Scenario | None = None,
    draft: Draft | None = None,
    layouts: Sequence[PathLike] = (),
) -> Report:
    """How a model (a file, a preset or a size in GB) will run on a device (a name or a file; by default this host).

    `bandwidth` (GB/s) and `ram` (GB) replace the device's own. A bandwidth with no device gives only the ceiling.
    `layouts` names layout files, as for `rewrite`.
    """
    source = model if isinstance(model, int | float) else header_named(model)
    machine = machine_for(None if device is None else os.fspath(device), bandwidth, ram)
    return report_on(source, machine, scenario or Scenario(), draft or Draft(), read_given_layouts(layouts))


def after_rewrite(plan: Plan, device: str | None = None, bandwidth: float | None = None) -> Report:
    """The report for exactly the layouts of a plan."""
    with streaming_at_most(_PROBE_BYTES):
        machine = machine_for(device, bandwidth)
    architectures = {target_named(name).architecture for name in (plan.target, machine.device.target)} - {None}
    if plan.options.for_ik_llama:
        machine = _without_cores(machine, "ik_llama.cpp's kernels are not forecast.")
    elif len(architectures) > 1:
        machine = _without_cores(machine, f"It was rewritten for {plan.target}: name that machine with --device.")
    return _report(workload_of(with_choices(header_of(plan.model), plan.choices)), machine, Scenario(), Draft())


def machine_for(
    name: str | None, bandwidth: float | Memory | None = None, ram: float | None = None, remeasure: bool = False
) -> Machine:
    memory = bandwidth if isinstance(bandwidth, Memory) else None
    rate = bandwidth.sustained if isinstance(bandwidth, Memory) else bandwidth
    _require_positive(bandwidth=rate, ram=ram)
    if name is None and rate is not None:
        machine = Machine(Device("memory", str(memory or f"{rate:g} GB/s") + " memory", "portable"))
    elif (name or HOST).lower() == HOST:
        from layoutc.report.host import host_machine

        machine = host_machine(remeasure)
    else:
        machine = Machine(device_named(str(name)))
    device = machine.device if rate is None else machine.device.with_bandwidth(rate, memory)
    return replace(machine, device=device if ram is None else device.with_ram(ram))


def report_on(
    source: Header | float, machine: Machine, scenario: Scenario, draft: Draft, layouts: Sequence[Layout] = ()
) -> Report:
    if not isinstance(source, Header):
        _require_positive(size=source)
        return _report(workload_of_size(source * 1e9), machine, scenario, draft)
    require_tensors(source)
    header = planned(source, machine.device.target, layouts) if machine.knows_cores else source
    taken = {tensor.layout for tensor in header.tensors}
    if machine.knows_cores and (unused := [layout.name for layout in layouts if layout not in taken]):
        machine = replace(machine, notes=(*machine.notes, f"No tensor takes the layout {', '.join(unused)}."))
    return _report(workload_of(header), machine, scenario, draft)


def _report(workload: Workload, machine: Machine, scenario: Scenario, draft: Draft) -> Report:
    require_usable_cache(workload, scenario)
    if draft.model:  # remedies are worked out only when they are shown
        require_tensors(header_named(draft.model))
    return Report(Setup(workload, machine, scenario), draft)


def _without_cores(machine: Machine, why: str) -> Machine:
    return Machine(replace(machine.device, cores=None), notes=(why,))


def _require_positive(**figures: float | None) -> None:
    for name, value in figures.items():
        if value is not None and not 1e-6 <= value <= 1e6:
            unit = "GB/s" if name == "bandwidth" else "GB"
            raise LayoutcError(f"the {name} must be between 0.000001 and 1,000,000 {unit}, not {value:g}")
