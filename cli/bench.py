"""`layoutc bench`: kernel speed against this machine's limits."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from layoutc.cli.measuring import core_option, rounds_option, target_option
from layoutc.cli.messages import say

if TYPE_CHECKING:
    from layoutc.compiler.attention.cache_types import CacheTypes
    from layoutc.compiler.model import Layout
    from layoutc.measure.timing import Sample

COMMON_FORMATS = ("Q4_K", "Q6_K", "Q4_0", "Q8_0")  # few, so that a small board is done within a minute
USUAL_CACHE = "f16"
Json = dict[str, Any]


@click.command("bench", short_help="Time the kernels against this machine's limits.")
@click.argument("names", nargs=-1, metavar="[FILE|FORMAT]...")
@click.option(
    "--attention", "caches", multiple=True, metavar="TYPE[/TYPE]", help="Time attention for this KV cache too."
)
@core_option
@target_option
@click.option("--threads", type=click.IntRange(1, 1024), metavar="N", help="[default: every CPU that it may use]")
@rounds_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    names: tuple[str, ...],
    caches: tuple[str, ...],
    core: str | None,
    target: str | None,
    threads: int | None,
    rounds: int,
    as_json: bool,
) -> None:
    """Time kernels against this machine's measured read bandwidth and dot-product peak.

    Give .layout files to compare them side by side, or formats for their default layouts. With none, four common
    formats are timed. So is attention for an f16 cache, unless you pass --core. `layoutc compare` times a whole model.

    \b
    Examples:
      layoutc bench
      layoutc bench Q4_0 --attention q8_0
      layoutc bench mine.layout q4k_x4.layout
      layoutc bench mine.layout Q4_K --core neoverse-n2
    """
    from layoutc.cli import bench_text
    from layoutc.compiler.attention.cache_types import parse_cache_types
    from layoutc.measure.choices import layouts_named, target_to_measure
    from layoutc.runtime.building import kernel_text
    from layoutc.runtime.hardware.allowance import usable_cpus
    from layoutc.runtime.hardware.cpu import float_target

    if core and threads:
        raise click.UsageError("--core models one core of another machine: leave out --threads.")
    cache_types = [parse_cache_types(cache) for cache in caches or (() if names or core else (USUAL_CACHE,))]
    forced, target, threads = target, target_to_measure(core, target), threads or usable_cpus()
    layouts = [layout for name in names or COMMON_FORMATS for layout in layouts_named(name, target)]
    say(f"Building {', '.join(layout.name for layout in layouts)} for {target}", err=True)
    result = _modelled(layouts, core, target) if core else _timed(layouts, target, threads, rounds)
    attends = float_target(target if core else forced)
    result["attention"] = [_attention(types, core, attends, rounds) for types in cache_types]
    for layout in layouts:
        for warning in kernel_text(layout, target).warnings:
            say(f"warning: {warning}", err=True)
    if as_json:
        click.echo(json.dumps(result, indent=2))
        return
    say(bench_text.modelled(result) if core else bench_text.timed(result))
    if cache_types:
        say("\n" + bench_text.attention(result))


def _timed(layouts: Sequence["Layout"], target: str, threads: int, rounds: int) -> Json:
    from layoutc.measure.bench import build_all, kernel_speeds
    from layoutc.measure.peaks import host_peaks
    from layoutc.runtime.hardware.cpu import host_name
    from layoutc.runtime.toolchain import find_compiler

    kernels = build_all(layouts, target)
    say("Measuring this machine's limits, then the kernels; keep it otherwise idle", err=True)
    peaks = host_peaks(refresh=True)
    speeds = kernel_speeds(kernels, threads, rounds)
    return {
        "modelled": False,
        "cpu": host_name(),
        "target": target,
        "compiler": find_compiler().version,
        "read_gb_s": {str(count): peaks.read_bandwidth(count) for count in speeds[0].gemv},
        "dot_peak_gmac_s": peaks.dot_peak.get(target),
        "kernels": [
            {
                "layout": layout.name,
                "type": layout.format.name,
                "gemv_gb_s": {str(count): _figure(sample) for count, sample in speed.gemv.items()},
                "gemm_gmac_s": _figure(speed.gemm),
            }
            for layout, speed in zip(layouts, speeds, strict=True)
        ],
    }


def _modelled(layouts: Sequence["Layout"], core: str, target: str) -> Json:
    from layoutc.compiler.language.builtin import source_type_id
    from layoutc.measure.cycles import modeller
    from layoutc.measure.cycles_kernel import GEMM, GEMV, KernelModel
    from layoutc.rewriter.tensors import TYPES
    from layoutc.runtime.hardware.costs import core_named
    from layoutc.runtime.toolchain import find_compiler

    tool, compiler, recorded = modeller(), find_compiler("aarch64"), core_named(core, target)
    works = {"gemv": GEMV, "gemm": GEMM}

    def kernel(layout: "Layout") -> Json:
        model, type_id = KernelModel(layout, target, compiler), source_type_id(layout)
        peers = [] if type_id is None else [each(TYPES[type_id].name) for each in (recorded.plain, recorded.repacked)]
        row: Json = {"layout": layout.name, "type": layout.format.name}
        for name, work in works.items():
            theirs = [round(getattr(peer, name) * work.size) for peer in peers if peer]
            row[f"{name}_cycles"] = round(model.unit_cycles(work, [core])[core] * work.size)
            row[f"llama_cpp_{name}_cycles"] = min(theirs, default=None)
        return row

    about = {"modelled": True, "core": core, "target": target, "compiler": compiler.version, "modeller": tool}
    return {**about, "kernels": [kernel(layout) for layout in layouts]}


def _attention(types: "CacheTypes", core: str | None, target: str, rounds: int) -> Json:
    from layoutc.measure import attention
    from layoutc.runtime.toolchain import find_compiler

    row: Json = {"keys": types.key, "values": types.value, "target": target}
    say(f"Building and measuring attention for {types}", err=True)
    if core:
        for phase, shape in attention.MODELLED.items():
            row[f"{phase}_cycles"] = attention.modelled(types, shape, target, find_compiler("aarch64"), [core])[core]
        return row
    speed = attention.attention_speed(types, target, rounds)
    return {**row, "decode_gb_s": _figure(speed.decode), "prefill_gmac_s": _figure(speed.prefill)}


def _figure(sample: "Sample") -> Json:
    return {"median": sample.median, "spread": sample.spread}
