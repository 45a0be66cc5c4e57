"""What --fast gains on modelled Arm cores, and what it costs in accuracy. benchmarks.models times it here."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import click

from benchmarks import arm, peer_files
from benchmarks.timing import heading, machine, main, table
from layoutc.errors import LayoutcError
from layoutc.measure.bench_llama import LABELS, LAYOUTC, PLAIN, RUNTIME_REPACK, Contender
from layoutc.measure.choices import formats
from layoutc.measure.cycles import modeller
from layoutc.measure.cycles_kernel import Work
from layoutc.rewriter import rewrite
from layoutc.rewriter.stores import scratch_folder
from layoutc.runtime.hardware.allowance import usable_cpus
from layoutc.runtime.hardware.costs import MODELLED_CORES
from layoutc.runtime.hardware.defaults import default_layout

PEAKS = {"neoverse-n1": 32, "neoverse-n2": 64}  # multiply-adds a cycle: two SDOT, or two SMMLA
TYPES = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0")
GEMM = Work("matmul", 128)
FLOOR = 0.75  # of the peak. The aim is 0.9
MODELS, CONTEXT = ("smollm2-1.7b", "granite-moe", "gpt2"), 512
_FIGURES = (r"Mean +KLD: +(\S+ ± +\S+)", r"Mean PPL\(Q\) +: +(\S+)", r"Same top p: +(\S+)")


def share_of_peak(name: str, core: str, fast: bool) -> float:
    target = MODELLED_CORES[core]
    model = replace(arm.modelled(default_layout(formats()[name], target), target), fast=fast)
    return 1 / model.unit_cycles(GEMM, [core])[core] / PEAKS[core]


def _modelled_row(name: str) -> Iterator[str]:
    yield name
    for core in PEAKS:
        exact, fast = (share_of_peak(name, core, fast) for fast in (False, True))
        yield from (f"{exact:.1%}", f"{fast:.1%}" + " **missed**" * (fast < FLOOR), f"{fast / exact:.2f}x")


def _perplexity(contender: Contender, *options: object) -> str:
    work = map(str, ("-c", CONTEXT, "-b", CONTEXT, *options))
    return contender.perplexity(peer_files.program("llama-perplexity"), *work)


def _figure(pattern: str, output: str) -> str:
    if not (found := re.search(pattern, output)):
        raise LayoutcError(f"llama-perplexity printed nothing like {pattern}:\n{output[-1000:]}")
    return " ".join(found[1].split())


def _accuracy_rows(name: str, chunks: int) -> Iterator[list[str]]:
    plain, text = peer_files.model(name), peer_files.source_dir() / "docs/build.md"
    with scratch_folder(plain) as folder:
        rewritten, base = rewrite(plain, folder).paths[0], ("--kl-divergence-base", Path(folder, "logits"))
        threads = usable_cpus()
        output = _perplexity(Contender(PLAIN, plain, threads), *base, "-f", text, "--chunks", chunks)
        yield [name, LABELS[PLAIN], "", _figure(r"Final estimate: PPL = (\S+)", output), ""]
        ways = {
            LABELS[RUNTIME_REPACK]: Contender(RUNTIME_REPACK, plain, threads),
            "layoutc": Contender(LAYOUTC, rewritten, threads),
            "layoutc, --fast": Contender(LAYOUTC, rewritten, threads, {"LAYOUTC_FAST": "1"}),
        }
        for label, contender in ways.items():
            output = _perplexity(contender, *base, "--kl-divergence")
            if "--fast changes nothing" in output:
                raise LayoutcError("--fast rounds nothing on this CPU. Measure it on one with VNNI or SDOT.")
            yield ["", label, *(_figure(pattern, output) for pattern in _FIGURES)]


@click.command(help=__doc__)
@click.option("--only", "parts", type=click.Choice(["accuracy", "modelled"]), multiple=True)
@click.option("--chunks", type=click.IntRange(1), default=16, show_default=True, help=f"Of {CONTEXT} tokens.")
def command(parts: Sequence[str], chunks: int) -> None:
    if "modelled" in parts or not parts:
        heading(
            "gemm, as a share of the dot instruction's peak",
            f"Modelled with {modeller()}, not measured on Arm hardware: {GEMM.rows} rows, k = {GEMM.k}, "
            f"{GEMM.tokens} tokens. --fast must reach {FLOOR:.0%}.",
        )
        columns = [cell for core in PEAKS for cell in (f"{core}: exact", "--fast", "Gain")]
        table(["Type", *columns], (list(_modelled_row(name)) for name in TYPES))
    if "accuracy" in parts or not parts:
        heading("Accuracy", f"{machine()}. Q4_K_M, {chunks} chunks of {CONTEXT} tokens, against the first of each.")
        rows = (row for name in MODELS for row in _accuracy_rows(name, chunks))
        table(["Model", "", "KL divergence", "Perplexity", "Same top token, %"], rows)


if __name__ == "__main__":
    main(command)
