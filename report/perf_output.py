"""Splits the lines of `perf stat` into their fields, in its plain, -x and -j forms. See perf-stat(1)."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from layoutc.errors import LayoutcError

_LONGEST_LINE = 1000
_UNCOUNTED = ("<not counted>", "<not supported>")
_EVENTS = {
    **dict.fromkeys(("cycles", "cpu-cycles", "cpu_cycles"), "cycles"),
    **dict.fromkeys(("instructions", "inst_retired"), "instructions"),
    **dict.fromkeys(("stalled-cycles-backend", "idle-cycles-backend", "stall_backend"), "stalls"),
    "cache-misses": "misses",
}
_NAME = re.compile("|".join(_EVENTS), re.IGNORECASE | re.ASCII)
# Such as cycles:u, cpu_core/cycles/, armv8_cortex_a76/cpu_cycles/u, or with --no-merge, cycles [armv8_cortex_a55].
_EVENT = re.compile(
    rf"(?:(?P<pmu>\w+)/)?(?P<name>{_NAME.pattern})(?P<modifiers>(?:[:/][a-z]*){{0,3}})(?: \[(?P<merged>\w+)\])?",
    _NAME.flags,
)
_SELECTING_MODIFIERS = set("ukhI")  # the others, such as precision, leave what is counted alone

_PLAIN_EVENT = re.compile(rf"(?<=\s){_EVENT.pattern}(?=\s|$)", _EVENT.flags)
# An interval's time, or the name of a CPU, of a group of CPUs (with their number) or of a thread.
_PLAIN_PLACE = re.compile(r"(?<!\S)(?:\d+\.\d{9}|summary|CPU\d+|[SN]\d+(?:-[A-Z]+\d+)*(?:\s+\d+)?|\S+-\d+)(?=\s+\S)")
_PLAIN_INTERVAL = re.compile(r"\s*\d+\.\d{9}\s")
_PLAIN_HEADING, _PLAIN_FOOTING = "Performance counter stats for", "seconds time elapsed"
_PLAIN_RUNNING = re.compile(r"\(\s*(\d+[.,]\d+)%\)")
_JSON_PLACES = ("interval", "timestamp", "cpu", "core", "cache", "cluster", "die", "socket", "node", "thread", "cgroup")
# What follows the event, joined by tabs. With -x, a decimal comma has split its number in two.
_SEPARATED_TAIL = re.compile(
    r"(?P<cgroup>(?:[^\t]*\t){0,2}?)(?:[\d.,]+(?:\t\d\d)?%\t)?\d+\t(?P<running>\d+(?:[.,]\d+|\t\d\d(?=\t|$))?)(?:\t|$)"
)

_GROUPER = "[,.'\u2019 \u00a0\u2009\u202f\ufffd]"  # the last is a no-break space in an unknown encoding
_COUNT = re.compile(
    rf"(?P<grouped>\d{{1,3}}(?:(?P<by>{_GROUPER}\ufffd*)\d{{2,3}}(?=(?P=by)))*{_GROUPER}\ufffd*\d{{3}})(?:[.,]0+)?"
    r"|(?P<bare>\d{1,20}(?:[.,]\d+)?(?:e\+?\d\d?)?)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Reading:
    event: str  # cycles, instructions, stalls or misses
    count: float | None  # None if perf could not count it
    pmu: str  # the type of core, if the event names one
    mode: str  # user, kernel...; empty for all
    place: tuple[str, ...]  # the interval, CPU, thread and control group, where perf tells them apart
    running: float = 100  # the percentage of the time for which it was counted


def readings(text: str) -> Iterator[Reading]:
    """Those of the events that the report uses. The rest is metrics, headings or the program's own output."""
    lines = [re.sub(r"\x1b\[[0-9;]*m", "", line[:_LONGEST_LINE]) for line in text.split("\n")]
    parse, indices = _form(lines)
    for index in indices:
        try:
            reading = parse(index)
        except LayoutcError as error:
            raise LayoutcError(f"line {index + 1}: {error}") from None
        if reading:
            yield reading


def _form(lines: list[str]) -> tuple[Callable[[int], Reading | None], list[int]]:
    """One parser for the whole file, and the lines for it: the program's own output may look like another form."""
    if any(_PLAIN_HEADING in line for line in lines):
        return partial(_plain, lines), [index for index in _under_headings(lines) if _NAME.search(lines[index])]
    if records := [index for index, line in enumerate(lines) if '"counter-value"' in line]:
        return lambda index: _from_json(lines[index]), records
    named = [index for index, line in enumerate(lines) if _NAME.search(line)]
    if any(_is_separated(lines[index]) for index in named):
        return lambda index: _separated(lines[index]), named
    return partial(_plain, lines), [index for index in named if _PLAIN_INTERVAL.match(lines[index])] or named


def _under_headings(lines: list[str]) -> Iterator[int]:
    inside = False
    for index, line in enumerate(lines):
        if _PLAIN_HEADING in line or _PLAIN_FOOTING in line:
            inside = _PLAIN_HEADING in line
        elif inside:
            yield index


def _is_separated(line: str) -> bool:
    try:
        return _separated(line) is not None
    except LayoutcError:  # no count, as in "wait--cycles"
        return False


def _from_json(line: str) -> Reading | None:
    # perf's JSON is not always valid: it has the locale's decimal commas, and a metric may be nan or left open.
    mended = re.sub(r'(" : \d+),(?=\d)', r"\1.", line).partition('"metric-value" :')[0].strip("{}, \t")
    try:
        record = json.loads(f"{{{mended}}}")
        count, event = str(record["counter-value"]), _EVENT.fullmatch(str(record["event"]))
    except (ValueError, KeyError, RecursionError):
        raise LayoutcError("it is not one whole record of perf stat -j, which prints one a line") from None
    place = [str(record[key]) for key in _JSON_PLACES if key in record]
    return event and _reading(event, count, place, str(record.get("pcnt-running", "")))


def _separated(line: str) -> Reading | None:
    """[time] [CPU] [CPUs], count, unit, event, [cgroup] [variance], run time, percentage, then a metric.

    These events have no unit, so their separator stands twice after the count, which it never does before a label.
    """
    for separator in dict.fromkeys(re.findall(r'[\w>]["\s]??([^\w"]{1,4}?)\s?(?:"")?\1["\s]*[A-Za-z]', line)):
        fields = [field.strip() for field in _split(line, separator)]
        for at in range(2, len(fields)):
            event = _EVENT.fullmatch(fields[at])
            if event and fields[at - 2] and not fields[at - 1]:
                tail = _SEPARATED_TAIL.match("\t".join(fields[at + 1 :]))
                if tail or separator.strip():  # else it may be plain output
                    cgroup, running = tail.group("cgroup", "running") if tail else ("", "")
                    return _reading(event, fields[at - 2], [*fields[: at - 2], cgroup], running)
    return None


def _split(line: str, separator: str) -> list[str]:
    """perf quotes nothing, but a spreadsheet may have saved the file since."""
    return next(csv.reader([line], delimiter=separator)) if len(separator) == 1 else line.split(separator)


def _plain(lines: list[str], index: int) -> Reading | None:
    """[time] [CPU] [CPUs], count, event, [cgroup], then a metric after #, the variance and the percentage."""
    line = lines[index].replace("\u00a0\u00a0", "  ").strip('"')
    event = _PLAIN_EVENT.search(line.partition(" # ")[0])
    if event is None:
        return None
    before, after = line[: event.start()].rstrip(), line[event.end() :]
    count = re.split(r"\s{2,}|\t", _PLAIN_PLACE.split(before)[-1].strip())[-1]
    if count not in _UNCOUNTED and not re.fullmatch(r"[-+]?\d[\W\deE]*", count):
        return None  # prose
    cgroup = re.split("[#(]", after)[0].strip()
    reading = _reading(event, count, [*_PLAIN_PLACE.findall(before), cgroup], "")
    # Further metrics get lines of their own, and the percentage follows the last.
    for later in lines[index + 1 : index + 8]:
        start, mark, metric = later.partition(" # ")
        if not mark or _PLAIN_PLACE.sub("", start + mark).strip() != "#":
            break
        after += metric
    running = _PLAIN_RUNNING.search(after)
    return replace(reading, running=_percentage(running[1])) if running else reading


def _reading(event: re.Match[str], count: str, place: list[str], running: str) -> Reading:
    value = None if count in _UNCOUNTED else _count(count, event["name"])
    mode = "".join(sorted(_SELECTING_MODIFIERS.intersection(event["modifiers"])))
    pmu = (event["pmu"] or event["merged"] or "").lower()
    pmu = "" if pmu == "cpu" else pmu  # the only one, on x86
    where = tuple(" ".join(part.split()) for part in place)
    return Reading(_EVENTS[event["name"].lower()], value, pmu, mode, where, _percentage(running))


def _count(field: str, name: str) -> float:
    """Events are counted in whole numbers, so a point or a comma before three digits groups thousands."""
    match = _COUNT.fullmatch(field)
    if match is None or len(field) > 40:
        raise LayoutcError(f"cannot read {field!r} as a count of {name}")
    return float(re.sub(r"\D", "", match["grouped"]) if match["grouped"] else match["bare"].replace(",", "."))


def _percentage(field: str) -> float:
    with suppress(ValueError):
        if 0 <= (value := float(re.sub("[,\t]", ".", field))) <= 100:
            return value
    return 100
