"""Whether the cache blocking holds as rows grow long, with weights far larger than the last-level cache."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import click

from benchmarks.formats import contenders, race
from benchmarks.timing import heading, machine, main, rounds_option, table, targets_option
from layoutc.measure.bench import uncached
from layoutc.measure.choices import formats
from layoutc.measure.peaks import uncached_bytes

_KS = (2048, 7168, 14336)


def _rows(type_name: str, target: str, tokens: Sequence[int], rounds: int) -> Iterator[list[object]]:
    for k in _KS:
        whole = uncached(formats()[type_name], k)
        with contextlib.ExitStack() as stack:
            makers = contenders(stack, type_name, target)
            for count in tokens:
                # A long call over a quarter of the weights: the others' turns push those out of the cache as well.
                shape = replace(whole, tokens=count, rows=whole.rows if count <= 8 else whole.rows // 256 * 64)
                calls = {name: make(shape) for name, make in makers.items()}
                megabytes = uncached_bytes() * shape.rows / whole.rows / 1e6
                yield [type_name, k, count, f"{megabytes:.0f}", *race(calls, shape, rounds)]


@click.command(help=__doc__)
@click.option("--format", "names", multiple=True, default=["Q4_K"], show_default=True, metavar="NAME")
@click.option("--tokens", type=click.IntRange(1), multiple=True, default=[1, 4, 128], show_default=True)
@targets_option
@rounds_option(7)
def command(names: Sequence[str], tokens: Sequence[int], targets: Sequence[str], rounds: int) -> None:
    names = [click.Choice(list(formats()))(name) for name in names]
    for target in targets:
        heading(
            f"The loop nest on {target}, G multiply-adds a second",
            f"{machine()}. One thread, with quantising; llama.cpp through a ggml graph. Medians of {rounds}.",
        )
        rows = (row for name in names for row in _rows(name, target, tokens, rounds))
        table(["Type", "k", "Tokens", "Weights, MB", "llama.cpp plain", "repacked", "layoutc", "Gain"], rows)


if __name__ == "__main__":
    main(command)
