"""Reads saved `perf stat` output, and says whether the run waited for memory."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from layoutc.errors import LayoutcError
from layoutc.report.perf_output import Reading, readings
from layoutc.text_files import read_text

MAX_BYTES = 16 << 20
STALLED_PERCENT = 50  # of cycles; and with it...
STARVED_IPC = 1.0  # ...fewer instructions a cycle than this, since busy vector pipes stall the back end too

_LEAST_PERCENT = 0.01  # perf prints less as zero
_RECORD = "Record it with `perf stat -e cycles,instructions,stalled-cycles-backend,cache-misses -o FILE COMMAND`."


@dataclass(frozen=True)
class PerfStat:
    ipc: float | None
    stalled_percent: float | None
    misses_per_thousand: float | None

    @property
    def memory_bound(self) -> bool:
        starved = self.ipc is None or self.ipc < STARVED_IPC
        return starved and (self.stalled_percent is None or self.stalled_percent >= STALLED_PERCENT)

    def text(self) -> str:
        figures = (
            (self.ipc, "{:.2f} instructions a cycle"),
            (self.stalled_percent, "{:.1f}% of cycles stalled on the back end"),
            (self.misses_per_thousand, "{:.1f} cache misses per 1,000 instructions"),
        )
        measured = ", ".join(form.format(value) for value, form in figures if value is not None)
        return f"perf stat: {measured}.\n{self._verdict()}"

    def as_json(self) -> dict[str, Any]:
        return {
            "ipc": self.ipc,
            "backend_stall_percent": self.stalled_percent,
            "cache_misses_per_1000_instructions": self.misses_per_thousand,
            "memory_bound": self.memory_bound,
        }

    def _verdict(self) -> str:
        missing = "back-end stalls" if self.stalled_percent is None else "instructions" if self.ipc is None else None
        doubt = f"probably (it has no count of {missing}) " if missing else ""
        if self.memory_bound:
            return f"That run was {doubt}memory-bound: faster kernels or more cores will do little for it."
        return f"That run was {doubt}not memory-bound: its cores were busy, so faster kernels can speed it."


def read_perf_stat(path: Path) -> PerfStat:
    try:
        return _summarised(list(readings(read_text(path, MAX_BYTES, lenient=True))))
    except LayoutcError as error:
        raise LayoutcError(f"{path}: {error}. {_RECORD}") from None


def _summarised(found: list[Reading]) -> PerfStat:
    scopes: defaultdict[object, list[Reading]] = defaultdict(list)
    for reading in _with_sole_pmu_unnamed(found):
        scopes[reading.pmu, reading.mode, reading.place].append(reading)

    def ratio(event: str, base: str, scale: float = 1) -> float | None:
        pairs = [pair for scope in scopes.values() if (pair := _pair(scope, event, base))]
        total = sum(below for _, below in pairs)
        return scale * sum(above for above, _ in pairs) / total if total else None

    # Some CPUs report an event that they lack as zero.
    result = PerfStat(
        ratio("instructions", "cycles") or None,
        ratio("stalls", "cycles", 100) or None,
        ratio("misses", "instructions", 1000),
    )
    if result.ipc is None and result.stalled_percent is None:
        raise LayoutcError(_why_no_verdict(found))
    return result


def _with_sole_pmu_unnamed(found: list[Reading]) -> list[Reading]:
    """If only one PMU is named, the bare events are its too, unless one is counted both ways: then it is a part."""
    counted = [each for each in found if each.count is not None]
    bare, named = ({each.event for each in counted if bool(each.pmu) == has_pmu} for has_pmu in (False, True))
    if len({each.pmu for each in found} - {""}) == 1 and bare and bare.isdisjoint(named):
        return [replace(each, pmu="") for each in found]
    return found


def _pair(scope: list[Reading], event: str, base: str) -> tuple[float, float] | None:
    """Both counts, over one stretch of work. Means, since an event may be listed twice."""
    above, below = (
        [each.count for each in scope if each.event == name and each.count is not None] for name in (event, base)
    )
    if not above or not below:
        return None
    # perf scales each type of core's counts up to the whole run, even if little of it was there.
    running = fmean(each.running for each in scope if each.event == base and each.count is not None)
    weight = max(running, _LEAST_PERCENT) / 100 if scope[0].pmu else 1
    return weight * fmean(above), weight * fmean(below)


def _why_no_verdict(found: list[Reading]) -> str:
    needed = {"cycles", "instructions"}
    if needed <= {each.event for each in found if each.count}:
        return "it counts cycles and instructions in different modes, or on different cores"
    if any(each.count is None and each.event in needed for each in found):
        return (
            "perf could not count cycles and instructions there (<not supported> or <not counted>), "
            "as is usual in virtual machines: it needs a machine that exposes its counters"
        )
    return "it has no counts of cycles and instructions"
