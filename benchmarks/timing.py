"""What every benchmark shares: alternated runs, medians with their spread, and Markdown that records the machine."""

import sys
from collections.abc import Callable, Iterable, Sequence
from statistics import median

import click

from layoutc.errors import LayoutcError
from layoutc.measure.timing import Sample, alternate, seconds, take_turns
from layoutc.runtime.hardware.allowance import usable_cpus
from layoutc.runtime.hardware.cpu import host_name, host_target, runnable_targets
from layoutc.runtime.toolchain import find_compiler

__all__ = [
    "Sample",
    "alternate",
    "gain",
    "heading",
    "machine",
    "main",
    "progress",
    "rounds_option",
    "seconds",
    "table",
    "take_turns",
    "targets_option",
    "verdict",
]


def machine() -> str:
    return f"{host_name()}, {usable_cpus()} CPUs; kernels built with {find_compiler().version}"


def heading(title: str, method: str) -> None:
    print(f"## {title}\n\n{method}\n", flush=True)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints each row as it comes, so that a long run shows its progress."""
    print(_row(columns), _row(["---"] * len(columns)), sep="\n", flush=True)
    for row in rows:
        print(_row(row), flush=True)
    print()


def verdict(ratio: float, goals: Sequence[float]) -> tuple[str, str]:
    """Two cells: a ratio with its standing, and its goals, which are what it must reach and then what is aimed at."""
    standing = (" **missed**", " met", " aim met")[sum(ratio >= goal for goal in goals)] if goals else ""
    return f"{ratio:.2f}x{standing}", " / ".join(f"{goal}x" for goal in goals)


def gain(ours: Sequence[float], theirs: Sequence[float], goals: Sequence[float] = ()) -> str:
    """The median of the ratios in each turn, with their range."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{verdict(median(ratios), goals)[0]} ({min(ratios):.2f} to {max(ratios):.2f})"


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def main(command: Callable[[], object]) -> None:
    try:
        command()
    except LayoutcError as error:
        sys.exit(str(error))


def rounds_option(default: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option("--rounds", type=click.IntRange(1), default=default, show_default=True, help="Turns for each.")


def targets_option(command: Callable[..., None]) -> Callable[..., None]:
    """By default the host's best target, and on x86-64 AVX2 too, which has a build of llama.cpp of its own."""
    choices = [name for name in runnable_targets() if name in (host_target(), "avx2")]
    return click.option("--target", "targets", type=click.Choice(choices), multiple=True, default=choices)(command)


def _row(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"
