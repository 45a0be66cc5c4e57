"""Prefill on AVX2, which most desktops have, against a llama.cpp that is built for it."""

import functools
from statistics import median

import click

from benchmarks import peer_files
from benchmarks.timing import gain, heading, machine, main, progress, rounds_option, table, take_turns
from layoutc.measure.bench_llama import LAYOUTC, PLAIN, RUNTIME_REPACK, Contender
from layoutc.runtime.hardware.allowance import usable_cpus
from layoutc.runtime.hardware.cpu import runnable_targets
from scripts.make_shape import shape_file

TARGET, PROMPT = "avx2", 256
MODELS = {
    "1B shape, Q4_K_M": (functools.partial(peer_files.model, "llama-1b-shape"), (1.8, 2.0)),
    "Qwen3 0.6B shape, IQ2_S and IQ3_S": (functools.partial(shape_file, "qwen3-0.6b", "IQ2_M"), (1.3, 1.6)),
}


def _row(name: str, threads: int, rounds: int) -> list[str]:
    progress(name)
    (model, goals), bench = MODELS[name], peer_files.program("llama-bench")
    environment = {"LAYOUTC_TARGET": TARGET, "LD_LIBRARY_PATH": str(peer_files.backend_dir(TARGET))}
    cases = [(LAYOUTC, "1"), *((case, flash) for case in (PLAIN, RUNTIME_REPACK) for flash in "01")]
    contenders = (Contender(case, model(), threads, environment, ("-fa", flash)) for case, flash in cases)
    runs = dict(enumerate(functools.partial(each.speeds, bench, PROMPT, 1) for each in contenders))
    runs[0]()  # compiles, and calibrates
    ours, *peers = ([turn["prefill_tps"] for turn in turns] for turns in take_turns(runs, rounds).values())
    best = max(peers, key=median)
    return [name, f"{median(best):.1f}", f"{median(ours):.1f}", gain(ours, best, goals)]


@click.command(help=__doc__)
@click.option("--threads", type=click.IntRange(1), default=usable_cpus, help="Default: every CPU.")
@rounds_option(7)
def command(threads: int, rounds: int) -> None:
    if TARGET not in runnable_targets():
        return progress(f"This CPU cannot run {TARGET}.")
    heading(f"Prefill on {TARGET}", f"{machine()}. {threads} threads. Medians of {rounds} turns, in tokens/s.")
    table(["Model", "llama.cpp's best", "layoutc", "Gain"], (_row(name, threads, rounds) for name in MODELS))


if __name__ == "__main__":
    main(command)
