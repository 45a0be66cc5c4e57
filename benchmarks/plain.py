"""Plain files under `layoutc run`: against the rewritten file, and with their bytes left alone against llama.cpp."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

import click

from benchmarks import peer_files
from benchmarks.timing import heading, machine, main, progress, rounds_option, table, take_turns, verdict
from layoutc.measure.bench_llama import LAYOUTC, PLAIN, RUNTIME_REPACK, Contender
from layoutc.rewriter import rewrite
from layoutc.rewriter.stores import scratch_folder
from layoutc.runtime.hardware.allowance import usable_cpus
from scripts.make_shape import shape_file

PROMPT, GENERATED, WIDTH = 128, 32, 4
REWRITTEN, DEFAULT, MAPPED, STORED, NO_FLASH = "rewritten", "default", "mapped", "stored", "no flash attention"
Turns = Mapping[str, Mapping[str, list[float]]]  # by case, then by what was measured


def measure(model: Path, threads: int, rounds: int) -> Turns:
    bench = peer_files.program("llama-bench")

    def step(each: Contender) -> dict[str, float]:
        """A prompt in batches of that width."""
        narrow = replace(each, options=(*each.options, "-ub", str(WIDTH)))
        return {"step_tps": narrow.speeds(bench, GENERATED, 1)["prefill_tps"]}

    tests: list[tuple[Iterable[str], Callable[[Contender], Mapping[str, float]]]] = [
        ((REWRITTEN, DEFAULT, MAPPED, PLAIN, NO_FLASH), lambda each: each.speeds(bench, PROMPT, GENERATED)),
        ((MAPPED, PLAIN), step),
        ((REWRITTEN, DEFAULT, STORED, RUNTIME_REPACK), lambda each: {"start": each.first_token(bench)}),
    ]
    with scratch_folder(model) as folder:
        (store := Path(folder, "store")).mkdir()
        contenders = {
            REWRITTEN: Contender(LAYOUTC, rewrite(model, folder).paths[0], threads),
            DEFAULT: Contender(LAYOUTC, model, threads),
            MAPPED: Contender(LAYOUTC, model, threads, {"LAYOUTC_PLAIN": "mapped"}),
            STORED: Contender(LAYOUTC, model, threads, {"LAYOUTC_AUTO_STORE": str(store)}),
            PLAIN: Contender(PLAIN, model, threads),
            NO_FLASH: Contender(PLAIN, model, threads, options=("-fa", "0")),
            RUNTIME_REPACK: Contender(RUNTIME_REPACK, model, threads),
        }
        for case in (REWRITTEN, DEFAULT, MAPPED):  # long enough to calibrate
            contenders[case].speeds(bench, 3 * PROMPT, 2 * GENERATED)
        figures: dict[str, dict[str, list[float]]] = {case: {} for case in contenders}
        for cases, test in tests:
            for case, turns in take_turns({c: functools.partial(test, contenders[c]) for c in cases}, rounds).items():
                figures[case] |= {key: [turn[key] for turn in turns] for key in turns[0]}
    return figures


def _rows(figures: Turns, mib: float) -> Iterator[list[str]]:
    def row(label: str, key: str, ours: str, peers: Sequence[str], *goals: float) -> list[str]:
        mine, theirs = figures[ours][key], max((figures[peer][key] for peer in peers), key=median)
        ratios = [a / b for a, b in zip(mine, theirs, strict=True)]
        ratio, goal = verdict(median(ratios), goals)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        return [label, f"{median(mine):.3g}", f"{median(theirs):.3g}", f"{ratio} ({spread})", goal]

    yield row("Prefill, against the rewritten file", "prefill_tps", DEFAULT, [REWRITTEN], 0.95, 1.0)
    yield row("Decode, against the rewritten file", "decode_tps", DEFAULT, [REWRITTEN], 0.95, 1.0)
    yield row("Start in seconds, against repacking", "start", DEFAULT, [RUNTIME_REPACK])
    yield row("Start from the store, against the rewritten file", "start", STORED, [REWRITTEN])
    yield row("Left alone: prefill, against `--repack 0`", "prefill_tps", MAPPED, [PLAIN, NO_FLASH], 1.4, 1.7)
    yield row(f"Left alone: {WIDTH} tokens a step", "step_tps", MAPPED, [PLAIN], 1.4, 1.8)
    yield row("Left alone: decode", "decode_tps", MAPPED, [PLAIN, NO_FLASH], 1.05, 1.3)
    ours, mapped = (median(figures[case]["peak_mib"]) for case in (DEFAULT, PLAIN))
    copies = f"{1 + (ours - mapped) / mib:.2f} copies of the weights"
    yield ["Peak MiB, against `--repack 0`", f"{ours:,.0f}", f"{mapped:,.0f}", copies, "1.1 / 1.03"]


@click.command(help=__doc__)
@click.argument("models", type=click.Path(exists=True, path_type=Path), nargs=-1)
@click.option("--threads", type=click.IntRange(1), default=usable_cpus, help="Default: every CPU.")
@rounds_option(7)
def command(models: Sequence[Path], threads: int, rounds: int) -> None:
    for model in models or (
        *map(peer_files.model, ("llama-1b-shape", "granite-moe")),
        shape_file("qwen3-0.6b", "IQ3_M"),
    ):
        progress(model.stem)
        figures = measure(model, threads, rounds)
        heading(model.stem, f"{machine()}. {threads} threads. Medians of {rounds} turns; speeds are in tokens/s.")
        table(["", "layoutc", "Against", "Ratio", "Must / aim"], _rows(figures, model.stat().st_size / 2**20))


if __name__ == "__main__":
    main(command)
