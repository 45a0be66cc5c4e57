"""What every benchmark shares: alternated runs, medians with their spread, and Markdown that records the machine."""

import sys
from collections.abc import Callable, Iterable, Sequence

import click

from layoutc.errors import LayoutcError
from layoutc.runtime.timing import Sample, alternate, seconds, take_turns

__all__ = ["Sample", "alternate", "heading", "machine", "main", "progress", "rounds_option", "seconds", "table", "take_turns", "verdict"]


def machine() -> str:
    from layoutc.hardware.cpu import host_name, host_target
    from layoutc.runtime.limits import usable_cpus
    from layoutc.runtime.toolchain import find_compiler

    return f"{host_name()}, {usable_cpus()} CPUs, {host_target()}; kernels built with {find_compiler().version}"


def heading(title: str, method: str) -> None:
    print(f"## {title}\n\n{method}\n", flush=True)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints each row as it comes, so that a long run shows its progress."""
    print(_row(columns), _row(["---"] * len(columns)), sep="\n", flush=True)
    for row in rows:
        print(_row(row), flush=True)
    print()


def verdict(ratio: float, must: float, aim: float | None = None) -> str:
    """A ratio, and how it stands against its goals."""
    standing = "aim met" if aim is not None and ratio >= aim else "met" if ratio >= must else "**missed**"
    return f"{ratio:.2f}x {standing}"


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def main(command: Callable[[], object]) -> None:
    try:
        command()
    except LayoutcError as error:
        sys.exit(str(error))


def rounds_option(default: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option("--rounds", type=click.IntRange(1), default=default, show_default=True, help="Turns for each.")


def _row(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"
