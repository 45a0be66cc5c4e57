"""Fair timing on a noisy machine: contenders take turns, and a figure is a median with its spread."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from layoutc.runtime.threads import at_once

Name = TypeVar("Name", bound=Hashable)
Result = TypeVar("Result")


@dataclass(frozen=True)
class Sample:
    values: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def spread(self) -> float:
        """Half the range, as a share of the median."""
        return (max(self.values) - min(self.values)) / 2 / self.median if self.median else 0.0

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}}" + (f" ±{self.spread:.0%}" if len(self.values) > 1 else "")


def take_turns(runs: Mapping[Name, Callable[[], Result]], rounds: int) -> dict[Name, list[Result]]:
    """Runs each once a round, in an order that reverses every round, so that drift falls on all alike."""
    results: dict[Name, list[Result]] = {name: [] for name in runs}
    for index in range(rounds):
        for name in reversed(list(runs)) if index % 2 else runs:
            results[name].append(runs[name]())
    return results


def alternate(runs: Mapping[Name, Callable[[], float]], rounds: int) -> dict[Name, Sample]:
    """`take_turns` for runs that each return one figure."""
    return {name: Sample(tuple(values)) for name, values in take_turns(runs, rounds).items()}


def seconds(work: Callable[[], object], at_least: float = 0.0) -> float:
    """The time of one call, averaged over as many as fill `at_least` seconds."""
    start = time.perf_counter()
    calls = 0
    while True:
        work()
        calls += 1
        elapsed = time.perf_counter() - start
        if elapsed >= at_least:
            return elapsed / calls


def together(jobs: Sequence[Callable[[], object]], duration: float) -> float:
    """Calls a second, summed over a thread for each job. The jobs must release the GIL.

    Each thread runs for the same time, not the same number of calls, so a little core holds no big one back.
    """
    return sum(at_once(lambda job: 1 / seconds(job, duration), jobs))
