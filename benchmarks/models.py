"""Whole models in llama.cpp, with and without layoutc."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import click

from benchmarks import peer_files
from benchmarks.timing import (
    Sample,
    heading,
    machine,
    main,
    progress,
    rounds_option,
    table,
    take_turns,
    targets_option,
    verdict,
)
from layoutc.measure.bench_llama import LABELS, LAYOUTC, NO_FLASH, PLAIN, RUNTIME_REPACK, Contender
from layoutc.measure.peaks import host_peaks
from layoutc.rewriter import rewrite
from layoutc.rewriter.model import open_model
from layoutc.rewriter.stores import scratch_folder
from layoutc.runtime.hardware.allowance import usable_cpus

NEITHER, FAST = "neither", "fast"
PEERS, USUAL = (PLAIN, RUNTIME_REPACK, NO_FLASH, NEITHER), (PLAIN, RUNTIME_REPACK, LAYOUTC)
COLUMNS = {**LABELS, NEITHER: "llama.cpp, --repack 0 -fa off", FAST: "layoutc run --fast"}
WIDTHS = (2, 4, 8)
Figures = Mapping[str, Mapping[str, Sample]]  # by case, then by what was measured


@dataclass(frozen=True)
class Size:
    prompt: int
    generated: int
    steps: int  # of decoding several sequences


FULL, SMOKE = Size(256, 32, 8), Size(8, 2, 1)
# Speed against llama.cpp's best setting: what must be reached, and the aim.
_HEADLINE: dict[str, tuple[float, ...]] = {"prefill_tps": (1.5, 1.8), FAST: (1.8, 2.2), "decode_tps": (1.15, 1.4)}
GOALS: dict[str, dict[str, tuple[float, ...]]] = {
    "smollm2-1.7b": _HEADLINE | {f"x{width}": (1.3,) for width in WIDTHS},
    "llama-1b-shape": _HEADLINE,
    "granite-moe": _HEADLINE,
    "smollm2-135m": {"prefill_tps": (1.3,)},
    "gpt2": {},  # its head fills no whole tiles
}


def _contenders(model: Path, rewritten: Path, target: str, threads: int) -> dict[str, Contender]:
    environment = {"LAYOUTC_TARGET": target, "LD_LIBRARY_PATH": str(peer_files.backend_dir(target))}
    return {case: Contender(case, model, threads, environment) for case in (PLAIN, RUNTIME_REPACK, NO_FLASH)} | {
        NEITHER: Contender(PLAIN, model, threads, environment, ("-fa", "0")),
        LAYOUTC: Contender(LAYOUTC, rewritten, threads, environment),
        FAST: Contender(LAYOUTC, rewritten, threads, environment | {"LAYOUTC_FAST": "1"}),
    }


def measure(model: Path, target: str, size: Size, threads: int, rounds: int) -> Figures:
    bench, batched = peer_files.program("llama-bench"), peer_files.program("llama-batched-bench")

    def widths(each: Contender) -> dict[str, float]:
        return {f"x{width}": tps for width, tps in each.batched(batched, WIDTHS, size.steps).items()}

    tests: list[tuple[Iterable[str], Callable[[Contender], Mapping[str, float]]]] = [
        (USUAL, lambda each: {"first_token": each.first_token(bench)}),
        (COLUMNS, lambda each: each.speeds(bench, size.prompt, size.generated)),
        (USUAL, widths),
    ]
    figures: dict[str, dict[str, Sample]] = {case: {} for case in COLUMNS}
    with scratch_folder(model) as folder:
        contenders = _contenders(model, rewrite(model, folder, target=target).paths[0], target, threads)
        contenders[PLAIN].first_token(bench)  # fills the page cache
        for case in (LAYOUTC, FAST):  # long enough to calibrate
            contenders[case].speeds(bench, 3 * size.prompt, size.generated)
        for cases, test in tests:
            runs = {case: functools.partial(test, contenders[case]) for case in cases}
            for case, turns in take_turns(runs, rounds).items():
                figures[case] |= {key: Sample(tuple(turn[key] for turn in turns)) for key in turns[0]}
    return figures


def _rows(figures: Figures, size: Size, goals: Mapping[str, tuple[float, ...]]) -> Iterator[list[str]]:
    def cells(key: str, spec: str, ours: str = LAYOUTC) -> list[str]:
        return [f"{figures[case][key]:{spec}}" if key in figures[case] else "" for case in (*PEERS, ours)]

    def ratio(key: str, peer: str) -> float:
        return figures[LAYOUTC][key].median / figures[peer][key].median

    def speed_row(label: str, key: str, ours: str = LAYOUTC) -> list[str]:
        best = max((figures[peer][key] for peer in PEERS if key in figures[peer]), key=lambda sample: sample.median)
        turns = [mine / theirs for mine, theirs in zip(figures[ours][key].values, best.values, strict=True)]
        gain, goal = verdict(figures[ours][key].median / best.median, goals.get(FAST if ours == FAST else key, ()))
        return [f"{label}, tokens/s", *cells(key, ".1f", ours), f"{gain} ({min(turns):.2f} to {max(turns):.2f})", goal]

    yield speed_row(f"pp{size.prompt}", "prefill_tps")
    yield speed_row(f"pp{size.prompt} with --fast", "prefill_tps", FAST)
    yield speed_row(f"tg{size.generated}", "decode_tps")
    yield from (speed_row(f"{width} tokens a step", f"x{width}") for width in WIDTHS)
    memory, start = ratio("peak_mib", PLAIN), ratio("first_token", RUNTIME_REPACK)
    has_goals = "decode_tps" in goals
    yield ["Peak memory, MiB", *cells("peak_mib", ",.0f"), f"{memory:.2f} of --repack 0", "at most 1.05" * has_goals]
    yield ["Load and one token, s", *cells("first_token", ".2f"), f"{start:.2f} of repacking", "under 0.5" * has_goals]


def _bandwidth_row(figures: Figures, model: Path, gb_s: float) -> list[str]:
    opened = open_model(model)  # these models tie their embedding table
    prefix = f"{opened.metadata['general.architecture']}.expert"
    chosen, experts = (cast(int, opened.metadata.get(f"{prefix}{key}_count", 1)) for key in ("_used", ""))
    used = chosen / experts
    read = sum(tensor.size * (used if "_exps." in tensor.name else 1) for tensor in opened.tensors)
    shares = [f"{figures[case]['decode_tps'].median * read / 1e9 / gb_s:.0%}" for case in (*PEERS, LAYOUTC)]
    return [f"Decode's share of {gb_s:.1f} GB/s", *shares, "", "aim 95%"]


@click.command(help=__doc__)
@click.option("--model", "names", type=click.Choice(list(GOALS)), multiple=True, default=list(GOALS))
@targets_option
@click.option("--threads", type=click.IntRange(1), default=usable_cpus, help="Default: every CPU.")
@rounds_option(7)
@click.option("--smoke", is_flag=True, help="A few tokens, only to see that it runs.")
def command(names: Sequence[str], targets: Sequence[str], threads: int, rounds: int, smoke: bool) -> None:
    size = SMOKE if smoke else FULL
    for name in names:
        model = peer_files.model(name)
        for target in targets:
            progress(f"{name} on {target}")
            before = host_peaks(refresh=True).read_bandwidth(threads)
            figures = measure(model, target, size, threads, rounds)
            gb_s = max(before, host_peaks(refresh=True).read_bandwidth(threads))
            heading(
                f"{model.stem} on {target}",
                f"{machine()}. {threads} threads; llama.cpp built for {target} too. Medians of {rounds}, alternated.",
            )
            rows = [*_rows(figures, size, GOALS[name]), _bandwidth_row(figures, model, gb_s)]
            table(["", *(COLUMNS[case] for case in (*PEERS, LAYOUTC)), "Gain (in single turns)", "Must / aim"], rows)


if __name__ == "__main__":
    main(command)
