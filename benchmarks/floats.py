"""Weights that are floats: a whole model on this machine, and the modelled Arm kernels."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median

import click

from benchmarks import peer_files
from benchmarks.arm import modelled
from benchmarks.timing import gain, heading, machine, main, rounds_option, table, take_turns, targets_option
from layoutc.compiler.language.builtin import source_layout
from layoutc.compiler.targets import target_named
from layoutc.measure.bench_llama import LAYOUTC, NO_FLASH, PLAIN, Contender
from layoutc.measure.cycles_kernel import GEMV, Work
from layoutc.rewriter import rewrite
from layoutc.rewriter.stores import scratch_folder
from layoutc.runtime.hardware.allowance import usable_cpus
from layoutc.runtime.hardware.costs import core_for_target
from scripts.make_shape import shape_file

SHAPE, PROMPT, GENERATED = "qwen3-0.6b", 256, 16
PEERS = PLAIN, NO_FLASH  # llama.cpp repacks no floats
REWRITTEN, FAST = "rewritten", "fast"
GOALS = {
    "BF16": {"prefill": (1.5, 1.8), "decode": (1.2, 1.5)},
    "F16": {"prefill": (1.05, 1.2), "decode": (1.1, 1.3)},
}
BATCH = Work("matmul", 128, k=1024)
MODELLED = [
    *((format, target) for target in ("neon-dotprod", "neon-i8mm") for format in GOALS),
    *((format, "neon-bf16") for format in GOALS),
]


def _timed_rows(format: str, target: str, threads: int, rounds: int) -> Iterator[list[str]]:
    model, work = shape_file(SHAPE, format), (peer_files.program("llama-bench"), PROMPT, GENERATED)
    environment = {"LAYOUTC_TARGET": target, "LD_LIBRARY_PATH": str(peer_files.backend_dir(target))}
    with scratch_folder(model) as folder:
        contenders = {case: Contender(case, model, threads, environment) for case in (*PEERS, LAYOUTC)}
        rewritten = rewrite(model, folder, target=target, include=["blk", "token_embd"]).paths[0]
        contenders[REWRITTEN] = Contender(LAYOUTC, rewritten, threads, environment)
        if (isa := target_named(target).isa) and isa.has_byte_dots:
            contenders[FAST] = Contender(LAYOUTC, model, threads, environment | {"LAYOUTC_FAST": "1"})
        runs = {case: functools.partial(each.speeds, *work) for case, each in contenders.items()}
        take_turns({case: run for case, run in runs.items() if case not in PEERS}, 1)  # compiles, and calibrates
        turns = take_turns(runs, rounds)
    for phase, goals in GOALS[format].items():
        speeds = {case: [turn[f"{phase}_tps"] for turn in each] for case, each in turns.items()}
        best, ours = max((speeds[peer] for peer in PEERS), key=median), speeds[LAYOUTC]
        others = (gain(speeds[case], best) if case in speeds else "" for case in (REWRITTEN, FAST))
        yield [target, format, phase, f"{median(best):.1f}", f"{median(ours):.1f}", gain(ours, best, goals), *others]


def _modelled_row(format: str, target: str) -> list[str]:
    core = core_for_target("neon-i8mm" if target == "neon-bf16" else target)
    exact = modelled(source_layout(format), target)
    fast = replace(exact, fast=True)
    peer = core.plain(format)
    assert peer
    cells = [core.name, target, format]
    for model, work, theirs in ((exact, GEMV, peer.gemv), (exact, BATCH, peer.gemm), (fast, BATCH, peer.gemm)):
        ours = model.unit_cycles(work, [core.name])[core.name]
        cells.append(f"{ours:.3f} ({theirs / ours:.1f}x)")
    return cells


@click.command(help=__doc__)
@click.option("--only", "parts", type=click.Choice(["speed", "arm"]), multiple=True, default=["speed", "arm"])
@targets_option
@click.option("--threads", type=click.IntRange(1), default=usable_cpus, help="Default: every CPU.")
@rounds_option(7)
def command(parts: Sequence[str], targets: Sequence[str], threads: int, rounds: int) -> None:
    if "speed" in parts:
        heading(f"Float weights: {SHAPE}", f"{machine()}. {threads} threads. Medians of {rounds} turns, in tokens/s.")
        rows = (row for target in targets for format in GOALS for row in _timed_rows(format, target, threads, rounds))
        table(["Target", "Type", "Phase", "llama.cpp's best", "layoutc", "Gain", "Rewritten", "With --fast"], rows)
    if "arm" in parts:
        heading(
            "Float weights, modelled", f"Cycles for each multiply-add, and the gain. gemm has {BATCH.tokens} tokens."
        )
        table(["Core", "Target", "Type", "gemv", "gemm", "With --fast"], (_modelled_row(*case) for case in MODELLED))


if __name__ == "__main__":
    main(command)
