"""Regenerates layoutc/hardware/costs.json. Entries that this machine cannot measure, or is not asked to, are kept."""

import contextlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import click

from benchmarks import peer_arm, peer_host
from benchmarks.arm import modelled
from benchmarks.timing import machine, main, progress, rounds_option
from layoutc.compiler.canonical import digest
from layoutc.compiler.model import Layout
from layoutc.hardware.costs import MODELLED_CORES, TABLE, TIMED_CORES, Cost, operations_per_multiply_add
from layoutc.hardware.cpu import runnable_targets
from layoutc.hardware.defaults import default_layouts, default_schedule
from layoutc.runtime.bench import Call, HostKernel, Shape, timed_costs
from layoutc.runtime.choices import formats
from layoutc.runtime.cycles import modeller
from layoutc.runtime.cycles_kernel import GEMM, GEMV, QUANTIZE, arm_compiler
from layoutc.runtime.limits import host_limits
from layoutc.runtime.sources import read_layout

# Apple's cores and Oryon run SMMLA no faster than SDOT, and have no faithful model: this pair stands in for them.
PAIRS = (*MODELLED_CORES.items(), ("neoverse-v2", "neon-dotprod"))
PARTS = ("peer", "ours", "host")
Table = dict[str, dict[str, Any]]


def model_peer(table: Table, target: str, cores: Sequence[str]) -> None:
    for type_name in (*peer_arm.ACTIVATIONS, *peer_arm.FLOAT_TYPES):
        for section in ("plain", "repacked")[: 1 + peer_arm.repacks(type_name, target)]:
            progress(f"llama.cpp, {type_name} {section} on {target}")
            for core, cycles in peer_arm.peer_cycles(type_name, target, section == "repacked", cores).items():
                cost = Cost(cycles.gemv / GEMV.size, cycles.gemm / GEMM.size, cycles.quantize / QUANTIZE.size)
                _entry(table, core, target)[section][type_name] = _row(cost)


def model_ours(table: Table, target: str, cores: Sequence[str]) -> None:
    for core in cores:
        method = f"modelled with {modeller()}; our kernels built with {arm_compiler('clang').version}"
        _entry(table, core, target).update(method=method, layouts={})
    for layout in _layouts(target):
        progress(f"{layout.name} on {target}")
        for core, cost in modelled(layout, target).costs(cores).items():
            _entry(table, core, target)["layouts"][digest(layout)] = _layout_row(layout, target, cost)


def time_host(table: Table, core: str, target: str, rounds: int) -> None:
    limits = host_limits(refresh=True)
    assert limits.ghz is not None  # the peer was built, so there is a compiler
    table.pop(f"{core}/{target}", None)
    entry = _entry(table, core, target)
    entry.update(method=f"timed on {machine()}", ghz=round(limits.ghz, 2))
    entry.update(dot_peak=round(limits.dot_peak[target] / limits.ghz, 1))
    for type_name in (*formats(), *peer_arm.FLOAT_TYPES):
        progress(f"{type_name} on {target}")
        ours = [layout for layout in _layouts(target) if layout.format.name == type_name]
        with contextlib.ExitStack() as stack:
            makers: dict[str | Layout, Callable[[Shape], Call]] = {}
            makers |= {layout: HostKernel(layout, target, default_schedule(target)).call for layout in ours}
            makers |= {name: peer.call for name, peer in peer_host.peers(stack, type_name, target).items()}
            for name, cost in timed_costs(makers, limits.ghz, rounds).items():
                if isinstance(name, str):
                    entry[name][type_name] = _row(cost)
                else:
                    entry["layouts"][digest(name)] = _layout_row(name, target, cost)


def _layouts(target: str) -> list[Layout]:
    """The defaults, and on the targets that it is meant for, the example that the docs start with."""
    return [*default_layouts(target), *[read_layout("q4k_x4.layout")] * (target == "neon-i8mm")]


def _layout_row(layout: Layout, target: str, cost: Cost) -> dict[str, object]:
    operations = {name: round(count, 5) for name, count in operations_per_multiply_add(layout, target).items()}
    return {"name": layout.name, "format": layout.format.name, **_row(cost), "operations": operations}


def _entry(table: Table, core: str, target: str) -> dict[str, Any]:
    return table.setdefault(f"{core}/{target}", {"method": "", "plain": {}, "repacked": {}, "layouts": {}})


def _row(cost: Cost) -> dict[str, float]:
    return {name: float(f"{getattr(cost, name):.5g}") for name in ("gemv", "gemm", "quantize")}


def _save(table: Table) -> None:
    """One line for each kernel, so that a diff shows what changed."""
    text = json.dumps(table, indent=1, sort_keys=True)
    folded = re.sub(r"\n {4,}|\n {3}(?=\})", " ", text)
    TABLE.write_text(folded + "\n")


@click.command(help=__doc__)
@click.option("--only", "parts", type=click.Choice(PARTS), multiple=True, help="llama.cpp on Arm, ours on Arm, or x86.")
@rounds_option(5)
def command(parts: Sequence[str], rounds: int) -> None:
    table: Table = json.loads(TABLE.read_text())
    parts = parts or PARTS
    for part, measure in (("peer", model_peer), ("ours", model_ours)):
        for target in dict.fromkeys(target for _, target in PAIRS if part in parts):
            measure(table, target, [core for core, its_target in PAIRS if its_target == target])
            _save(table)
    for core, target in TIMED_CORES.items():
        if "host" in parts and target in runnable_targets():
            time_host(table, core, target, rounds)
            _save(table)


if __name__ == "__main__":
    main(command)
