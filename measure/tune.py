"""Searches for the fastest layout and schedule of a format, one choice at a time, since each try needs a build.

How a kernel goes through memory needs no build to change, and is for the bridge's autotuner alone.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from layoutc.compiler.canonical import canonical_text, digest
from layoutc.compiler.language import interleave
from layoutc.compiler.model import Layout
from layoutc.compiler.planes import high_bits
from layoutc.compiler.schedule import Schedule
from layoutc.errors import LayoutcError
from layoutc.measure.bench import PREFILL, HostKernel, uncached
from layoutc.measure.choices import formats
from layoutc.measure.cycles_kernel import GEMM, GEMV, KernelModel
from layoutc.measure.timing import alternate
from layoutc.runtime.building import kernel_text
from layoutc.runtime.toolchain import Compiler

ROWS = (4, 8, 16)
CHUNKS, FLOAT_CHUNKS = (4, 8), (1, 2)
# Each group is searched as one choice. The register tile is a pair, since its sides compete for the registers.
SCHEDULE_CHOICES: tuple[list[dict[str, int]], ...] = (
    [{"gemm_vectors": v, "gemm_tokens": t} for v in (1, 2, 4) for t in (2, 4, 8) if 4 <= v * t <= 16],
    [{"gemv_vectors": vectors} for vectors in (1, 2, 4)],
)


@dataclass(frozen=True)
class Candidate:
    layout: Layout
    schedule: Schedule


@dataclass(frozen=True)
class Speed:
    """Multiply-adds in a unit of time, which is the judge's own."""

    gemv: float
    gemm: float

    def gain_over(self, other: "Speed") -> float:
        """Decode and prefill count alike."""
        return math.sqrt(self.gemv / other.gemv * self.gemm / other.gemm)


class Judge(Protocol):
    target: str
    unit: str
    margin: float  # a smaller gain is noise

    def compare(self, best: Candidate, rival: Candidate) -> tuple[Speed, Speed]: ...


class ModelJudge:
    unit, margin = "multiply-adds a cycle, modelled", 1.002

    def __init__(self, core: str, target: str, compiler: Compiler) -> None:
        self.target, self._core, self._compiler = target, core, compiler

    def compare(self, best: Candidate, rival: Candidate) -> tuple[Speed, Speed]:
        return self._speed(best), self._speed(rival)

    def _speed(self, candidate: Candidate) -> Speed:
        model = KernelModel(candidate.layout, self.target, self._compiler, candidate.schedule)
        return Speed(*(1 / model.unit_cycles(work, [self._core])[self._core] for work in (GEMV, GEMM)))


class HostJudge:
    """Times the best again beside every rival, so that a machine that drifts favours neither."""

    unit, margin = "G multiply-adds a second, one thread", 1.015

    def __init__(self, target: str, rounds: int) -> None:
        self.target, self._rounds = target, rounds
        self._meters = functools.lru_cache(2)(self._prepare)

    def compare(self, best: Candidate, rival: Candidate) -> tuple[Speed, Speed]:
        sides = zip(self._meters(best), self._meters(rival), strict=True)
        gemv, gemm = (alternate(dict(enumerate(meters)), self._rounds) for meters in sides)
        return Speed(gemv[0].median, gemm[0].median), Speed(gemv[1].median, gemm[1].median)

    def _prepare(self, candidate: Candidate) -> list[Callable[[], float]]:
        kernel = HostKernel(candidate.layout, self.target, candidate.schedule)
        return [kernel.meter(uncached(candidate.layout)), kernel.meter(PREFILL)]


def search(start: Candidate, judge: Judge, reshape: bool, log: Callable[[str], None]) -> Candidate:
    """Tries the layouts, then the schedules, then the layouts again, since the best of each depends on the other."""
    best, tried = start, {kernel_text(start.layout, judge.target, start.schedule).source}

    def improve(rivals: Iterator[tuple[str, Candidate]]) -> None:
        nonlocal best
        for label, rival in rivals:
            if _worth_a_build(rival, judge.target, tried):
                standing, speed = judge.compare(best, rival)
                wins = speed.gain_over(standing) > judge.margin
                ratios = f"gemv {speed.gemv / standing.gemv:.2f}x, gemm {speed.gemm / standing.gemm:.2f}x"
                log(f"{label}: {ratios}{', best so far' if wins else ''}")
                best = rival if wins else best

    if reshape:
        improve(_reshaped(best, judge.target))
    for choice in SCHEDULE_CHOICES:
        improve(_rescheduled(choice, best))
    if reshape and best.schedule != start.schedule:
        improve(_reshaped(best, judge.target))
    if best is start:
        return start
    # On a noisy machine a chain of lucky wins can end below its start.
    standing, speed = judge.compare(start, best)
    return best if speed.gain_over(standing) > judge.margin else start


def shape_of(layout: Layout) -> tuple[int, int] | None:
    """The rows and chunk of the shorthand that gives this layout, if the search knows one."""
    shorthands = _shorthands(layout, [layout.rows])
    return next((shape for shape, shaped in shorthands if digest(shaped) == digest(layout)), None)


def layout_file(layout: Layout) -> str:
    """The shorthand where it says everything; else the long form, with its format."""
    shape = shape_of(layout)
    if shape and layout.source is formats().get(layout.format.name):
        high = f" high {high_bits(layout)}" if layout.low_bits else ""
        return f"layout {layout.name} = interleave {layout.format.name} rows {shape[0]} chunk {shape[1]}{high};\n"
    return canonical_text(layout)


def _shorthands(layout: Layout, row_counts: Sequence[int]) -> Iterator[tuple[tuple[int, int], Layout]]:
    """Those that the language allows for the layout's format: a large block fills a tile with few rows."""
    for rows, chunk in itertools.product(row_counts, FLOAT_CHUNKS if layout.format.is_floats else CHUNKS):
        try:
            shaped = interleave(layout.source or layout, rows, chunk, high=high_bits(layout))
        except LayoutcError:
            continue
        yield (rows, chunk), shaped


def _reshaped(best: Candidate, target: str) -> Iterator[tuple[str, Candidate]]:
    """Leaves out those that the compiler warns are a poor match for the target."""
    for (rows, chunk), layout in _shorthands(best.layout, ROWS):
        if digest(layout) != digest(best.layout) and not kernel_text(layout, target, best.schedule).warnings:
            yield f"rows {rows} chunk {chunk}", Candidate(layout, best.schedule)


def _rescheduled(choice: list[dict[str, int]], best: Candidate) -> Iterator[tuple[str, Candidate]]:
    for values in choice:
        label = " ".join(f"{name} {value}" for name, value in values.items())
        yield label, replace(best, schedule=replace(best.schedule, **values))


def _worth_a_build(rival: Candidate, target: str, tried: set[str]) -> bool:
    """Not if the compiler refuses it, or gives code that was tried already."""
    try:
        source = kernel_text(rival.layout, target, rival.schedule).source
    except LayoutcError:
        return False
    new = source not in tried
    tried.add(source)
    return new
