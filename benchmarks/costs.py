"""Regenerates runtime/hardware/costs.json. Entries that this machine cannot measure, or is not asked to, are kept."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click
from filelock import FileLock

from benchmarks import peer_arm, peer_host
from benchmarks.arm import modelled
from benchmarks.timing import machine, main, progress, rounds_option
from layoutc.compiler.canonical import digest
from layoutc.compiler.language.builtin import source_layout
from layoutc.compiler.model import Layout
from layoutc.compiler.planes import coarse_layout
from layoutc.compiler.targets import TARGET_NAMES, target_named
from layoutc.measure.bench import Call, HostKernel, Shape, timed_costs
from layoutc.measure.cycles import modeller
from layoutc.measure.cycles_kernel import GEMM, GEMV, QUANTIZE, arm_compiler
from layoutc.measure.peaks import host_peaks
from layoutc.runtime.cache import cache_dir
from layoutc.runtime.hardware.costs import MODELLED_CORES, TABLE, TIMED_CORES, Cost, operations_per_multiply_add
from layoutc.runtime.hardware.cpu import runnable_targets
from layoutc.runtime.hardware.defaults import (
    default_layouts,
    default_schedule,
    float_formats,
    float_layouts,
    head_formats,
    head_layout,
)
from layoutc.runtime.sources import read_layout

# Apple's cores and Oryon run SMMLA no faster than SDOT, and have no faithful model. V1, the widest, stands in for them.
PAIRS = (*MODELLED_CORES.items(), ("neoverse-v1", "neon-dotprod"))
TYPES = (*peer_arm.ACTIVATIONS, *peer_arm.FLOAT_TYPES)
PARTS = ("peer", "ours", "host")
PASSES = 3


def model_peer(target: str, cores: Sequence[str], types: Sequence[str]) -> None:
    for type_name in types:
        for section in ("plain", "repacked")[: 1 + peer_arm.repacks(type_name, target)]:
            progress(f"llama.cpp, {type_name} {section} on {target}")
            for core, cycles in peer_arm.peer_cycles(type_name, target, section == "repacked", cores).items():
                cost = Cost(cycles.gemv / GEMV.size, cycles.gemm / GEMM.size, cycles.quantize / QUANTIZE.size)
                with _editing(core, target) as entry:
                    entry[section][type_name] = _row(cost)


def model_ours(target: str, cores: Sequence[str], types: Sequence[str]) -> None:
    for layout in (layout for layout in _layouts(target) if _type_of(layout) in types):
        progress(f"{layout.name} on {target}")
        for core, cost in modelled(layout, _running(layout, target)).costs(cores).items():
            with _editing(core, target) as entry:
                entry["method"] = f"modelled with {modeller()}; our kernels built with {arm_compiler('clang').version}"
                _put_layout(entry, layout, target, cost)


def time_host(core: str, target: str, types: Sequence[str], rounds: int) -> None:
    """On a CPU with AMX, llama.cpp's repacked kernels are AMX ones: time there only the types that it leaves plain."""
    peaks = host_peaks(refresh=True)
    assert peaks.ghz is not None  # the peer was built, so there is a compiler
    with _editing(core, target) as entry:
        if set(types) == set(TYPES) or not entry["method"]:
            entry.update(method=f"timed on {machine()}", ghz=round(peaks.ghz, 2))
            entry.update(dot_peak=round(peaks.dot_peak[target] / peaks.ghz, 1))
        elif machine() not in entry["method"]:
            entry["method"] += f"; some types on {machine()}"
    # A neighbour on the core can outlast all the rounds of one type, so the best of several passes counts.
    passes = [{name: _timed(name, target, peaks.ghz, rounds) for name in types} for _ in range(PASSES)]
    with _editing(core, target) as entry:
        for type_name in types:
            entry["repacked"].pop(type_name, None)
            for name in passes[0][type_name]:
                costs = [each[type_name][name] for each in passes]
                best = Cost(min(cost.gemv for cost in costs), min(cost.gemm for cost in costs), 0.0)
                if isinstance(name, str):
                    entry[name][type_name] = _row(best)
                else:
                    _put_layout(entry, name, target, best)


def _timed(type_name: str, target: str, ghz: float, rounds: int) -> dict[str | Layout, Cost]:
    progress(f"{type_name} on {target}")
    ours = [layout for layout in _layouts(target) if _type_of(layout) == type_name]
    with contextlib.ExitStack() as stack:
        makers: dict[str | Layout, Callable[[Shape], Call]] = {}
        makers |= {layout: HostKernel(layout, target, default_schedule(target)).call for layout in ours}
        makers |= {name: peer.call for name, peer in peer_host.peers(stack, type_name, target).items()}
        return timed_costs(makers, ghz, rounds)


@functools.cache
def _layouts(target: str) -> list[Layout]:
    """The defaults, floats, the heads' high planes, and where it is meant for, the example that the docs start with."""
    coarse = (coarse_layout(head_layout(source_layout(name), target)) for name in head_formats())
    floats = [*map(source_layout, float_formats(target)), *float_layouts(target)]
    return [*default_layouts(target), *floats, *coarse, *[read_layout("q4k_x4.layout")] * (target == "neon-i8mm")]


def _running(layout: Layout, target: str) -> str:
    """Every modelled core has its target's extension. The peer rounds activations only for BF16."""
    extension = target_named(target).extension
    return extension.name if extension and layout.format.name == "BF16" else target


def _type_of(layout: Layout) -> str:
    return layout.format.name.removesuffix("_coarse")


def _put_layout(entry: dict[str, Any], layout: Layout, target: str, cost: Cost) -> None:
    """Also drops the layouts that are defaults no longer, whose costs would go stale."""
    current = set(map(digest, _layouts(target)))
    operations = {name: round(count, 5) for name, count in operations_per_multiply_add(layout, target).items()}
    row = {"name": layout.name, "format": layout.format.name, **_row(cost), "operations": operations}
    entry["layouts"] = {key: old for key, old in entry["layouts"].items() if key in current} | {digest(layout): row}


def _row(cost: Cost) -> dict[str, float]:
    return {name: float(f"{getattr(cost, name):.5g}") for name in ("gemv", "gemm", "quantize")}


@contextlib.contextmanager
def _editing(core: str, target: str) -> Iterator[dict[str, Any]]:
    """Saves each result as it comes, so that a run may be stopped, and several may share the work."""
    with FileLock(cache_dir() / "costs.lock"):
        table = json.loads(TABLE.read_text())
        yield table.setdefault(f"{core}/{target}", {"method": "", "plain": {}, "repacked": {}, "layouts": {}})
        # One line for each kernel, so that a diff shows what changed.
        text = re.sub(r"\n {4,}|\n {3}(?=\})", " ", json.dumps(table, indent=1, sort_keys=True))
        source = TABLE.resolve()  # the installed one is a link
        source.with_suffix(".new").write_text(text + "\n")
        source.with_suffix(".new").replace(source)


@click.command(help=__doc__)
@click.option("--only", "parts", type=click.Choice(PARTS), multiple=True, help="llama.cpp on Arm, ours on Arm, or x86.")
@click.option("--target", "targets", type=click.Choice(TARGET_NAMES), multiple=True, help="Default: all of them.")
@click.option("--format", "types", type=click.Choice(TYPES), multiple=True, help="Default: all of them.")
@rounds_option(5)
def command(parts: Sequence[str], targets: Sequence[str], types: Sequence[str], rounds: int) -> None:
    parts, types = parts or PARTS, types or TYPES
    for target in targets or TARGET_NAMES:
        cores = [core for core, its_target in PAIRS if its_target == target]
        if cores and "peer" in parts:
            model_peer(target, cores, types)
        if cores and "ours" in parts:
            model_ours(target, cores, types)
        for core, its_target in TIMED_CORES.items():
            if "host" in parts and target == its_target and target in runnable_targets():
                time_host(core, target, types, rounds)


if __name__ == "__main__":
    main(command)
