"""The delta net and the scans against ggml's, under the cycle model."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks import peer_arm
from benchmarks.timing import heading, main, table, verdict
from layoutc.measure import cycles
from layoutc.measure.cycles_kernel import FAMILIES, arm_compiler, link
from layoutc.runtime.objects import OperatorObject

CORES = ("neoverse-n1", "neoverse-n2")
TARGET = "neon-dotprod"  # neither side has any use for i8mm here
GAINS = (2.0, 3.0)  # what must be reached, and the aim
PROMPT = 512
_HARNESS = Path(__file__).with_name("recurrence.c")


class Head(NamedTuple):
    operator: str
    form: str
    rows: int
    width: int

    @property
    def is_delta(self) -> str:
        return f"-DIS_DELTA={int(self.operator == 'delta_net')}"


HEADS = {
    "Delta net": Head("delta_net", "by_head", 128, 128),
    "Delta net, a gate for each channel": Head("delta_net", "by_channel", 128, 128),
    "Mamba-2 scan": Head("scan", "by_head", 64, 128),
    "Mamba scan": Head("scan", "by_row", 128, 16),
}


def _for_each_value(program: Path, head: Head, tokens: int, traced: tuple[int, int]) -> dict[str, float]:
    """Cycles for one token and one value of the state. A long batch follows the line through two short ones."""

    def run(count: int) -> Sequence[int]:
        arguments = head.form, *map(str, (head.rows, count, head.width))
        return [*cycles.model(program, arguments, CORES, piecewise=True).cycles.values()]

    short, long = (run(tokens), run(tokens)) if tokens == 1 else map(run, traced)
    steps = (tokens - traced[0]) / (traced[1] - traced[0])
    totals = (first + steps * (second - first) for first, second in zip(short, long, strict=True))
    return {core: total / (tokens * head.rows * head.width) for core, total in zip(CORES, totals, strict=True)}


@functools.cache
def our_cycles(head: Head, tokens: int, family: str) -> dict[str, float]:
    code, compiler = OperatorObject(head.operator, TARGET), arm_compiler(family)
    program = link(compiler, _HARNESS, [code.compile(compiler)], ["-O2", f"-DCODE={code.symbol}", head.is_delta])
    return _for_each_value(program, head, tokens, (8, 16))


def _rows(name: str, head: Head, tokens: int) -> Iterator[Sequence[object]]:
    programs = (peer_arm.op_program(_HARNESS, [head.is_delta], TARGET, family) for family in FAMILIES)
    peers = [_for_each_value(program, head, tokens, (1, 2)) for program in programs]
    clang, gcc = (our_cycles(head, tokens, family) for family in FAMILIES)
    for core in CORES:
        theirs = min(peer[core] for peer in peers)
        judged = verdict(theirs / clang[core], GAINS)
        yield [
            name,
            tokens,
            core,
            f"{theirs:.2f}",
            f"{clang[core]:.2f}",
            *judged,
            f"{gcc[core] / clang[core] - 1:+.0%}",
        ]


@click.command(help=__doc__)
def command() -> None:
    heading(
        "Recurrences on Arm, modelled cycles for each token and value of the state",
        f"Modelled with {cycles.modeller()}, not measured on Arm hardware: one head, from its cache and back. "
        "llama.cpp has the better of clang and gcc.",
    )
    columns = ["Operator", "Tokens", "Core", "llama.cpp", "layoutc", "Gain", "Must / aim", "gcc's cycles over clang's"]
    table(columns, (row for name, head in HEADS.items() for tokens in (PROMPT, 1) for row in _rows(name, head, tokens)))


if __name__ == "__main__":
    main(command)
