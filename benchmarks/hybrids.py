"""Hybrid models: their speed, the time that is spent outside generated kernels, and how often the threads meet."""

import functools
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median

import click

from benchmarks import listed_nodes, peer_files
from benchmarks.timing import gain, heading, machine, main, progress, rounds_option, table, take_turns
from layoutc.measure.bench_llama import NO_FLASH, PLAIN, RUNTIME_REPACK, Contender
from layoutc.rewriter.stores import scratch_folder
from layoutc.runtime.hardware.allowance import usable_cpus
from scripts.make_shape import MODELS, shape_file

PROMPT, GENERATED = 256, 32
OURS, EARLIER = "layoutc", "earlier"
PHASES = {"prefill": ("-p", "512", "-n", "0", "-r", "4"), "decode": ("-p", "0", "-n", "64", "-r", "3")}
# Against commit 89cef5c: what must be reached, and the aim.
GOALS = {
    "qwen3.5-0.8b": {"prefill": (1.3, 1.55), "decode": (1.2, 1.4)},
    "granite-4-h-1b": {"prefill": (1.1, 1.25), "decode": (1.1, 1.2)},
}
_GENERATED_LIBRARY = re.compile(r"([\d.]+)% +(?:matmul|attention|operator)-")


def _layoutc(python: str, *arguments: str | Path) -> str:
    return subprocess.check_output([python, "-P", "-m", "layoutc", *arguments], text=True)


def installed(python: str, plain: Path, output: Path, threads: int) -> Contender:
    """The layoutc that this Python has. It rewrites the file itself, as it may not open a later one's."""
    _layoutc(python, "rewrite", plain, "-o", output)
    listed = _layoutc(python, "run", "--", "env", "-0")
    return Contender(RUNTIME_REPACK, output, threads, dict(each.split("=", 1) for each in listed.split("\0") if each))


def _bench(run: Contender, *work: str) -> list[str]:
    return [str(peer_files.program("llama-bench")), "-m", str(run.model), "-t", str(run.threads), *work]


def barriers(run: Contender) -> int:
    """Between the nodes of one step of decode. Those inside a node are not counted, and stock's products have one."""
    preloaded = f"{run.environment.get('LD_PRELOAD', '')} {listed_nodes.library()}"
    command = _bench(run, "-p", "0", "-n", "2", "-r", "1")
    done = subprocess.run(command, env={**run.environment, "LD_PRELOAD": preloaded}, capture_output=True, check=True)
    return len(listed_nodes.graphs_in(done.stderr.decode(errors="replace"))[-1])


def time_outside(run: Contender, phase: str) -> str:
    """The share of all samples, the start's included. It needs perf."""
    if not (perf := shutil.which("perf")):
        return ""
    samples = str(run.model.with_suffix(".perf"))
    bench = ["env", f"LD_PRELOAD={run.environment['LD_PRELOAD']}", *_bench(run, *PHASES[phase])]
    record = [perf, "record", "-q", "-F", "2000", "-o", samples, *bench]
    subprocess.run(record, env={**run.environment, "LD_PRELOAD": ""}, capture_output=True, check=True)
    report = subprocess.run(
        [perf, "report", "-i", samples, "--sort", "dso", "--stdio"], capture_output=True, check=True
    )
    return f"{100 - sum(map(float, _GENERATED_LIBRARY.findall(report.stdout.decode()))):.1f}%"


def _rows(name: str, pythons: Mapping[str, str], threads: int, rounds: int) -> Iterator[Sequence[object]]:
    progress(name)
    bench, plain = peer_files.program("llama-bench"), shape_file(name)
    with scratch_folder(plain) as folder:
        contenders = {case: Contender(case, plain, threads) for case in (PLAIN, RUNTIME_REPACK, NO_FLASH)}
        peers = list(contenders)
        for case, python in pythons.items():
            contenders[case] = installed(python, plain, Path(folder, f"{case}.gguf"), threads)
            contenders[case].speeds(bench, 2 * PROMPT, 2 * GENERATED)  # compiles, and calibrates
        runs = {case: functools.partial(each.speeds, bench, PROMPT, GENERATED) for case, each in contenders.items()}
        turns = take_turns(runs, rounds)
        meetings = [barriers(contenders[case]) for case in (RUNTIME_REPACK, *pythons)]
        for phase in PHASES:
            speeds = {case: [turn[f"{phase}_tps"] for turn in each] for case, each in turns.items()}
            best, ours = max((speeds[peer] for peer in peers), key=median), speeds[OURS]
            cells = [name, phase, f"{median(best):.1f}", f"{median(ours):.1f}", gain(ours, best, ())]
            cells.append(gain(ours, speeds[EARLIER], GOALS.get(name, {}).get(phase, ())) if EARLIER in speeds else "")
            outside = time_outside(contenders[OURS], phase)
            yield [*cells, outside, " / ".join(map(str, meetings)) if phase == "decode" else ""]


@click.command(help=__doc__)
@click.argument("names", type=click.Choice(list(MODELS)), nargs=-1)
@click.option("--earlier", metavar="PYTHON", help="Also time the layoutc that is installed for this Python.")
@click.option("--threads", type=click.IntRange(1), default=usable_cpus, help="Default: every CPU.")
@rounds_option(7)
def command(names: Sequence[str], earlier: str | None, threads: int, rounds: int) -> None:
    pythons = ({EARLIER: earlier} if earlier else {}) | {OURS: sys.executable}
    heading("Hybrid models", f"{machine()}. {threads} threads. Medians of {rounds} turns; speeds are in tokens/s.")
    columns = ["Shape", "Phase", "llama.cpp's best", "layoutc", "Gain", "Over the earlier", "Outside our kernels"]
    rows = (row for name in names or (*GOALS, "gemma-3-1b") for row in _rows(name, pythons, threads, rounds))
    table([*columns, f"Barriers: llama.cpp / {' / '.join(pythons)}"], rows)


if __name__ == "__main__":
    main(command)
