"""Formats of 1 to 3 bits against llama.cpp: kernels modelled on Arm cores, and whole models on this machine."""

import functools
from collections.abc import Iterator, Sequence

import click

from benchmarks import arm, peer_files
from benchmarks.attention import PEERS, PHASES
from benchmarks.timing import Sample, heading, machine, main, rounds_option, table, take_turns, targets_option, verdict
from layoutc.measure.bench_llama import LABELS, LAYOUTC, Contender
from layoutc.measure.choices import formats
from layoutc.measure.cycles import modeller
from layoutc.measure.cycles_kernel import GEMV, Work
from layoutc.rewriter import rewrite
from layoutc.rewriter.stores import scratch_folder
from layoutc.runtime.hardware.allowance import usable_cpus
from layoutc.runtime.hardware.costs import MODELLED_CORES, core_named
from layoutc.runtime.hardware.defaults import default_layout
from scripts.make_shape import shape_file

CORES = ("neoverse-n1", "neoverse-n2")
GEMM, PROMPT, GENERATED = Work("matmul", 128), 256, 32
# Speed against llama.cpp's better kernel: what must be reached, and the aim.
GOALS: dict[str, dict[Work, tuple[float, ...]]] = {
    **{name: {GEMV: (1.4, 2.0), GEMM: (3.0,)} for name in formats() if name.startswith(("IQ1", "IQ2", "IQ3"))},
    **{name: {GEMV: (1.2,), GEMM: (1.5,)} for name in ("TQ1_0", "TQ2_0", "Q1_0", "Q2_0")},
}
MODEL, MIXES, YARDSTICK, MODEL_GOALS = "qwen3-0.6b", ("IQ2_M", "IQ3_M"), "Q4_K_M", (1.3,)


def _cycles(name: str, work: Work, core: str) -> int:
    target = MODELLED_CORES[core]
    return arm.modelled(default_layout(formats()[name], target), target).run(work, [core]).cycles[core]


def _kernel_row(name: str, core: str) -> list[str]:
    row, recorded = [core, name], core_named(core)
    peers = [cost for cost in (recorded.plain(name), recorded.repacked(name)) if cost]
    for work, theirs in ((GEMV, min(cost.gemv for cost in peers)), (GEMM, min(cost.gemm for cost in peers))):
        ours = _cycles(name, work, core)
        row += [f"{theirs * work.size:,.0f}", f"{ours:,}", *verdict(theirs * work.size / ours, GOALS[name][work])]
    return [*row, f"{_cycles(name, GEMM, core) / _cycles('Q4_K', GEMM, core):.2f}"]


def _model_rows(target: str, threads: int, rounds: int) -> Iterator[list[str]]:
    bench, models = peer_files.program("llama-bench"), {mix: shape_file(MODEL, mix) for mix in (*MIXES, YARDSTICK)}
    environment = {"LAYOUTC_TARGET": target, "LD_LIBRARY_PATH": str(peer_files.backend_dir(target))}
    with scratch_folder(models[YARDSTICK]) as folder:
        files = {(mix, case): models[mix] for mix in MIXES for case in PEERS}
        files |= {(mix, LAYOUTC): rewrite(model, folder, target=target).paths[0] for mix, model in models.items()}
        contenders = {key: Contender(key[1], file, threads, environment) for key, file in files.items()}
        runs = {key: functools.partial(each.speeds, bench, PROMPT, GENERATED) for key, each in contenders.items()}
        take_turns({key: run for key, run in runs.items() if key[1] == LAYOUTC}, 1)  # compiles, and calibrates
        results = take_turns(runs, rounds)
    for mix in MIXES:
        for phase, label in zip(PHASES, ("prefill", "decode"), strict=True):
            speeds = {key: Sample(tuple(turn[phase] for turn in turns)) for key, turns in results.items()}
            ours, best = speeds[mix, LAYOUTC].median, max(speeds[mix, case].median for case in PEERS)
            cells = [f"{speeds[mix, case]:.1f}" for case in LABELS]
            yardstick = f"{ours / speeds[YARDSTICK, LAYOUTC].median:.2f}"
            yield [mix, label, *cells, *verdict(ours / best, MODEL_GOALS), yardstick]


@click.command(help=__doc__)
@click.option("--only", "parts", type=click.Choice(["host", "modelled"]), multiple=True)
@targets_option
@click.option("--threads", type=click.IntRange(1), default=usable_cpus, help="Default: every CPU.")
@rounds_option(7)
def command(parts: Sequence[str], targets: Sequence[str], threads: int, rounds: int) -> None:
    if "modelled" in parts or not parts:
        heading(
            "Few bits, modelled cycles",
            f"Modelled with {modeller()}, not measured on Arm hardware: {GEMM.rows} rows, k = {GEMM.k}, 1 token (gemv) "
            f"or {GEMM.tokens} (gemm). llama.cpp's are from the cost table.",
        )
        each = [cell for work in ("gemv", "gemm") for cell in (f"{work}: llama.cpp", "layoutc", "Gain", "Must / aim")]
        table(["Core", "Type", *each, "Of our Q4_K's"], (_kernel_row(name, core) for core in CORES for name in GOALS))
    for target in targets if "host" in parts or not parts else ():
        heading(
            f"{MODEL} in few bits on {target}",
            f"{machine()}. Tokens/s for {PROMPT} and {GENERATED} tokens on {threads} threads; llama.cpp built for "
            f"{target} too. Medians of {rounds}, alternated.",
        )
        columns = ["Mix", "Phase", *LABELS.values(), "Against llama.cpp's best", "Must", f"Of our {YARDSTICK}"]
        table(columns, _model_rows(target, threads, rounds))


if __name__ == "__main__":
    main(command)
