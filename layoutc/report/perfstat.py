"""Reads saved `perf stat` output, and says whether the run waited for memory."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from layoutc.errors import LayoutcError

MAX_BYTES = 16 << 20
STALLED_PERCENT = 50  # of cycles; and with it...
STARVED_IPC = 1.0  # ...fewer instructions a cycle than this, since busy vector pipes stall the back end too

_RECORD = "Record it with `perf stat -e cycles,instructions,stalled-cycles-backend,cache-misses -o FILE COMMAND`."
_EVENTS = {
    **dict.fromkeys(("cycles", "cpu-cycles", "cpu_cycles"), "cycles"),
    **dict.fromkeys(("instructions", "inst_retired"), "instructions"),
    **dict.fromkeys(("stalled-cycles-backend", "idle-cycles-backend", "stall_backend"), "stalls"),
    "cache-misses": "misses",
}
# Such as cycles, cycles:u, cpu_core/cycles/ or armv8_cortex_a76/cpu_cycles/u.
_EVENT = re.compile(
    rf"(?<![\w./-])(?:(?P<unit>\w+)/)?(?P<name>{'|'.join(_EVENTS)})(?P<mode>(?:[:/]{{1,2}}[ukhipgsdwe]*)*)(?![\w./-])",
    re.IGNORECASE,
)
_GROUPER = "[,.'\u2019 \u00a0\u2009\u202f\ufffd]"  # the last is a no-break space in an unknown encoding
_COUNT = re.compile(
    rf"(?P<grouped>\d{{1,3}}(?:(?P<by>{_GROUPER}\ufffd*)\d{{2,3}}(?=(?P=by)))*{_GROUPER}\ufffd*\d{{3}})(?:[.,]0+)?"
    r"|(?P<bare>\d{1,20}(?:[.,]\d+)?(?:e\+?\d\d?)?)",
    re.IGNORECASE,
)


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


@dataclass(frozen=True)
class _Reading:
    scope: tuple[str, str]  # the type of core, and user or kernel mode
    event: str
    count: float
    running: float  # the share of the run for which it was counted


def read_perf_stat(path: Path) -> PerfStat:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise LayoutcError(f"{path}: it is too large to be the output of perf stat. {_RECORD}")
    scopes: defaultdict[tuple[str, str], list[_Reading]] = defaultdict(list)
    text = data.decode(json.detect_encoding(data), "replace")
    for reading in _readings(text, path):
        scopes[reading.scope].append(reading)

    def ratio(event: str, base: str, scale: float = 1) -> float | None:
        pairs = [pair for readings in scopes.values() if (pair := _pair(readings, event, base))]
        total = sum(below for _, below in pairs)
        return scale * sum(above for above, _ in pairs) / total if total else None

    # Some CPUs report an event that they lack as zero.
    result = PerfStat(
        ratio("instructions", "cycles") or None,
        ratio("stalls", "cycles", 100) or None,
        ratio("misses", "instructions", 1000),
    )
    if result.ipc is None and result.stalled_percent is None:
        if re.search("<not (supported|counted)>", text):
            raise LayoutcError(
                f"{path}: perf could not count cycles and instructions there (<not supported> or <not counted>), "
                "as is usual in virtual machines. Record it on a machine that exposes its counters."
            )
        raise LayoutcError(f"{path}: it has no counts of cycles and instructions. {_RECORD}")
    return result


def _pair(readings: list[_Reading], event: str, base: str) -> tuple[float, float] | None:
    """Both counts over one type of core. perf scales them up to the whole run, even if little of it was there."""
    above, below = ([reading for reading in readings if reading.event == name] for name in (event, base))
    if not above or not below:
        return None
    # Means, since an event may be listed twice, or be missing from an interval.
    weight = sum(reading.running for reading in below)
    return weight * fmean(reading.count for reading in above), weight * fmean(reading.count for reading in below)


def _readings(text: str, path: Path) -> Iterator[_Reading]:
    for number, line in enumerate(text.splitlines(), 1):
        line = re.sub(r"\x1b\[[0-9;]*m", "", line[:1000])
        match = _EVENT.search(line.partition("#")[0])
        if match is None or "Performance counter stats" in line or "perf stat" in line:
            continue
        field, percent = _fields(line, match)
        if not re.match(r"[-+]?\d", field):
            continue  # <not supported>, or the program's own output
        count = _count(field)
        if count is None:
            raise LayoutcError(f"{path}, line {number}: cannot read {field!r} as a count of {match['name']}. {_RECORD}")
        scope = (match["unit"] or "", match["mode"].strip(":/"))
        yield _Reading(scope, _EVENTS[match["name"].lower()], count, (_count(percent) or 100) / 100)


def _fields(line: str, event: re.Match[str]) -> tuple[str, str]:
    """The count, and the percentage of the time for which its counter ran."""
    if '"counter-value"' in line:  # perf stat -j
        values = dict(re.findall(r'"([\w-]+)" *: *"?([^",}]*)', line))
        return values.get("counter-value", ""), values.get("pcnt-running", "")
    before, after = line[: event.start()].removesuffix('"'), line[event.end() :].removeprefix('"')
    delimiter = before.rstrip(" ")[-1:]
    if delimiter and delimiter in ",;|:\t":  # perf stat -x
        fields = [field.strip() for field in next(csv.reader([before], delimiter=delimiter))]
        running = re.match(rf"(?:.[\d.,]+%)?.\d+{re.escape(delimiter)}(\d+(?:\.\d+)?)", after)
        return next(filter(None, reversed(fields)), ""), running[1] if running else ""
    # An interval's time, or a CPU's name, may stand before the count.
    before = re.sub(r"^\s*(\d+[.,]\d{9}\s+)?(CPU\d+\s+|[SN]\d\S*\s+\d+\s+)?", "", before)
    running = re.search(r"\(\s*(\d+[.,]\d+)%\)", after)
    return re.split(r"[ \t]{2,}|\t", before.strip(' \t"\u00a0'))[-1], running[1] if running else ""


def _count(field: str) -> float | None:
    """Events are counted in whole numbers, so a point or a comma before three digits groups thousands."""
    match = _COUNT.fullmatch(field)
    if match is None:
        return None
    return float(re.sub(r"\D", "", match["grouped"]) if match["grouped"] else match["bare"].replace(",", "."))
