"""Our attention against llama.cpp's and against the cores' peak, under the cycle model."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import click

from benchmarks import peer_arm
from benchmarks.timing import heading, main, table, verdict
from layoutc.compiler.attention.cache_types import CacheTypes, parse_cache_types
from layoutc.measure.attention import MODELLED, Shape, modelled
from layoutc.measure.cycles import modeller
from layoutc.measure.cycles_kernel import FAMILIES, arm_compiler
from layoutc.runtime.hardware.costs import MODELLED_CORES

CORES = ("neoverse-n1", "neoverse-n2")
PEAK = 8  # multiply-adds a cycle: both cores have two pipes for FMLA, of four floats each
HEAD_SIZES = (64, 128)
PREFILL_SHARES = (0.65, 0.8)  # of the peak: what must be reached, and the aim
DECODE_GAINS = (2.0, 3.0)


def shape_of(phase: str, size: int) -> Shape:
    return replace(MODELLED[phase], key_size=size, value_size=size)


@functools.cache
def our_cycles(types: CacheTypes, shape: Shape, family: str) -> dict[str, int]:
    return modelled(types, shape, "neon-dotprod", arm_compiler(family), CORES)


def _rows(types: CacheTypes, phase: str, size: int) -> Iterator[Sequence[object]]:
    shape = shape_of(phase, size)
    clang, gcc = (our_cycles(types, shape, family) for family in FAMILIES)
    for core in CORES:
        share, theirs = shape.multiply_adds / clang[core] / PEAK, None
        if phase == "decode":
            theirs = peer_arm.peer_attention(types, shape, MODELLED_CORES[core], core)
        judged = verdict(theirs / clang[core], DECODE_GAINS) if theirs else verdict(share, PREFILL_SHARES)
        cycles = [f"{count:,}" if count else "" for count in (theirs, clang[core])]
        yield [core, types, size, phase, *cycles, f"{share:.0%}", *judged, f"{gcc[core] / clang[core] - 1:+.0%}"]


@click.command(help=__doc__)
@click.argument("caches", nargs=-1, metavar="[TYPE[/TYPE]]...")
def command(caches: Sequence[str]) -> None:
    decode, prefill = MODELLED["decode"], MODELLED["prefill"]
    heading(
        "Arm attention, modelled cycles",
        f"Modelled with {modeller()}, not measured on Arm hardware: {decode.cells:,} cells of one KV head that "
        f"{decode.sharing} heads share, for {decode.tokens} token or {prefill.tokens}. Decode is judged against "
        "llama.cpp, with the better of clang and gcc, and prefill against the peak.",
    )
    columns = ["Core", "Cache", "Head", "Phase", "llama.cpp", "layoutc", "Of the FMLA peak", "Judged", "Must / aim"]
    cases = [(parse_cache_types(cache), phase) for cache in caches or ("f16", "q8_0") for phase in MODELLED]
    rows = (row for case in cases for size in HEAD_SIZES for row in _rows(*case, size))
    table([*columns, "gcc's cycles over clang's"], rows)


if __name__ == "__main__":
    main(command)
