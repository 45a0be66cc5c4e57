"""Weights that are floats: a whole model on this machine, and the modelled Arm kernels."""

import functools
from collections.abc import Iterator, Sequence
from statistics import median

import click

from benchmarks import arm, peer_files
from benchmarks.timing import gain, heading, machine, main, rounds_option, table, take_turns, targets_option
from layoutc.compiler.language.builtin import source_layout
from layoutc.measure.bench_llama import LAYOUTC, NO_FLASH, PLAIN, Contender
from layoutc.measure.cycles_kernel import GEMM, GEMV
from layoutc.runtime.hardware.allowance import usable_cpus
from layoutc.runtime.hardware.costs import core_for_target
from layoutc.runtime.hardware.defaults import float_formats
from scripts.make_shape import shape_file

SHAPE, PROMPT, GENERATED = "qwen3-0.6b", 256, 16
PEERS = PLAIN, NO_FLASH  # llama.cpp repacks no floats
GOALS = {
    "BF16": {"prefill": (1.5, 1.8), "decode": (1.2, 1.5)},
    "F16": {"prefill": (1.05, 1.2), "decode": (1.1, 1.3)},
}


def _timed_rows(format: str, target: str, threads: int, rounds: int) -> Iterator[list[str]]:
    environment = {"LAYOUTC_TARGET": target, "LD_LIBRARY_PATH": str(peer_files.backend_dir(target))}
    contenders = {case: Contender(case, shape_file(SHAPE, format), threads, environment) for case in (*PEERS, LAYOUTC)}
    work = peer_files.program("llama-bench"), PROMPT, GENERATED
    runs = {case: functools.partial(each.speeds, *work) for case, each in contenders.items()}
    runs[LAYOUTC]()  # compiles, and calibrates
    turns = take_turns(runs, rounds)
    for phase, goals in GOALS[format].items():
        speeds = {case: [turn[f"{phase}_tps"] for turn in each] for case, each in turns.items()}
        best, ours = max((speeds[peer] for peer in PEERS), key=median), speeds[LAYOUTC]
        yield [target, format, phase, f"{median(best):.1f}", f"{median(ours):.1f}", gain(ours, best, goals)]


def _modelled_row(format: str, target: str) -> list[str]:
    core, model = core_for_target(target), arm.modelled(source_layout(format), target)
    peer = core.plain(format)
    assert peer
    cells = [core.name, format]
    for work, theirs in ((GEMV, peer.gemv), (GEMM, peer.gemm)):
        ours = model.unit_cycles(work, [core.name])[core.name]
        cells += f"{theirs:.3f}", f"{ours:.3f}", f"{theirs / ours:.1f}x"
    return cells


@click.command(help=__doc__)
@targets_option
@click.option("--threads", type=click.IntRange(1), default=usable_cpus, help="Default: every CPU.")
@rounds_option(7)
def command(targets: Sequence[str], threads: int, rounds: int) -> None:
    heading(f"Float weights: {SHAPE}", f"{machine()}. {threads} threads. Medians of {rounds} turns, in tokens/s.")
    cases = [(format, target) for target in targets for format in float_formats(target)]
    rows = (row for case in cases for row in _timed_rows(*case, threads, rounds))
    table(["Target", "Type", "Phase", "llama.cpp's best", "layoutc", "Gain"], rows)
    heading("Float weights, modelled cycles for each multiply-add", arm.method())
    cases = [(format, target) for target in ("neon-dotprod", "neon-i8mm", "neon") for format in float_formats(target)]
    columns = (f"{kernel}: {each}" for kernel in ("gemv", "gemm") for each in ("llama.cpp", "layoutc", "gain"))
    table(["Core", "Type", *columns], (_modelled_row(*case) for case in cases))


if __name__ == "__main__":
    main(command)
