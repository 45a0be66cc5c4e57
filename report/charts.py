"""The page's charts, as coordinates. The template draws them, so that all text passes through its escaping."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import ceil, floor, log10

from layoutc.report.gain import Setup
from layoutc.report.machine import CASES
from layoutc.report.scenario import Phase, Step
from layoutc.report.settings import Settings
from layoutc.report.summary import thread_counts, with_threads

WIDTH, HEIGHT = 520, 300
LEFT, RIGHT, TOP, BOTTOM = 58, WIDTH - 14, 12, HEIGHT - 44
_LONGEST_CONTEXT = 32768
Point = tuple[float, float]


@dataclass(frozen=True)
class Series:
    style: str  # a case, or "limit"
    points: Sequence[Point]
    marks: Sequence[str] = ()  # if given, each point is drawn as that phase's symbol, and there is no line


@dataclass(frozen=True)
class Axis:
    label: str
    ticks: Sequence[float]
    logarithmic: bool
    start: float  # in pixels
    end: float

    def at(self, value: float) -> float:
        scale: Callable[[float], float] = log10 if self.logarithmic else float
        low, high = scale(self.ticks[0]), scale(self.ticks[-1])
        return round(self.start + (self.end - self.start) * (scale(value) - low) / (high - low), 1)


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    x: Axis
    y: Axis
    series: Sequence[Series]


def charts(setup: Setup) -> list[Chart]:
    by_context = [_against_context(setup)] if setup.workload.described and setup.workload.replies else []
    if not setup.detailed:
        return by_context
    return [_roofline(setup), *by_context, *(_against_threads(setup, phase) for phase in reversed(setup.phases))]


def _roofline(setup: Setup) -> Chart:
    steps = {phase: Step.of(phase, setup.scenario) for phase in reversed(setup.phases)}

    def point(step: Step, seconds: float) -> Point:
        work = setup.multiply_adds(step)
        return work / setup.bytes_read(step), work / seconds / 1e9

    dots = [
        Series(case, [point(step, setup.time(step, case).seconds) for step in steps.values()], list(steps))
        for case in CASES
    ]
    rate, peak = setup.machine.bandwidth / 1e9, setup.peak_multiply_adds() / 1e9
    across = _decades([peak / rate, *(x for dot in dots for x, _ in dot.points)])
    roof = Series("limit", [(x, min(x * rate, peak)) for x in (across[0], peak / rate, across[-1])])
    up = _decades([y for series in (roof, *dots) for _, y in series.points])
    marks = "Circles are decode and squares prefill" if setup.workload.replies else "Squares are prefill"
    return Chart(
        "Roofline",
        f"{marks}. The slope is the memory bus; the flat is the fastest kernel here.",
        Axis("multiply-adds per byte read", across, True, LEFT, RIGHT),
        Axis("G multiply-adds/s", up, True, BOTTOM, TOP),
        [roof, *dots],
    )


def _against_threads(setup: Setup, phase: Phase) -> Chart:
    setups = {threads: with_threads(setup, threads) for threads in thread_counts(setup)}
    step = Step.of(phase, setup.scenario)
    series = [Series(case, [(n, each.time(step, case).tps) for n, each in setups.items()]) for case in CASES]
    if phase == "decode":
        series.insert(0, Series("limit", [(n, setup.ceiling(step).tps) for n in setups]))
    little = f"Threads past {setup.machine.cores} land on little cores." if setup.machine.device.little_cores else ""
    across = Axis("threads", _steps(max(setups), whole=True), False, LEFT, RIGHT)
    return Chart(f"{phase.capitalize()} against threads", little, across, _speed_axis(series), series)


def _against_context(setup: Setup) -> Chart:
    trained = Settings(setup.workload.header.metadata).count("context_length") or _LONGEST_CONTEXT
    longest = max(min(trained, _LONGEST_CONTEXT), setup.scenario.context)
    steps = {
        n: replace(Step.decode(setup.scenario), first=n, last=n) for n in (longest * i * i // 1600 for i in range(41))
    }
    series = [Series("limit", [(n, setup.ceiling(step).tps) for n, step in steps.items()])]
    if setup.detailed:
        series += [Series(case, [(n, setup.time(step, case).tps) for n, step in steps.items()]) for case in CASES]
    across = Axis("tokens of context", _steps(longest, whole=True), False, LEFT, RIGHT)
    caption = "Every token reads the whole conversation's cache. llama.cpp is shown with flash attention, its default."
    return Chart("Decode against context", caption, across, _speed_axis(series), series)


def _speed_axis(series: Sequence[Series]) -> Axis:
    return Axis("tokens/s", _steps(max(y for each in series for _, y in each.points)), False, BOTTOM, TOP)


def _steps(most: float, whole: bool = False) -> list[float]:
    """Round ticks from zero to at least `most`."""
    unit = 10.0 ** floor(log10(most / 7))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * 7 >= most)
    step = max(step, 1) if whole else step
    return [step * index for index in range(ceil(most / step) + 1)]


def _decades(values: Iterable[float]) -> list[float]:
    powers = [log10(value) for value in values]
    return [10.0**power for power in range(floor(min(powers)), floor(max(powers)) + 2)]
