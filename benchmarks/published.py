"""Published llama.cpp runs as points that the gain model can forecast, and the fit of its constants to them."""

import csv
import functools
import re
import tomllib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import exp, log, sqrt
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any

from layoutc.report.constants import Fitted
from layoutc.report.gain import Setup
from layoutc.report.machine import Machine
from layoutc.report.presets import Preset, presets
from layoutc.report.scenario import PHASES, Phase, Scenario
from layoutc.report.summary import Speed, speed_of
from layoutc.report.uses import Kind
from layoutc.report.workload import Totals, Workload, workload_of
from layoutc.runtime.hardware.devices import Device, device_named

DATA = Path(__file__).with_name("data")
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}  # as llama-quantize reads them
_GRID: dict[str, list[float]] = {
    "efficiency": [step / 40 for step in range(24, 49)],
    "stall": [step / 10 for step in range(11)],
    "barrier": [step / 4e6 for step in range(17)],
    "imbalance": [step / 1000 for step in range(13)],
    "knee": [2, 3, 4, 6, 8, 12],
}
_START = Fitted(1.0, 0.0, 0.0, 0.0, 12, 1.0, 1.0)  # the bare roofline
_RANGE_DEVIATIONS = NormalDist().inv_cdf(0.9)  # to each side, so that the range holds 80%


@dataclass(frozen=True, eq=False)
class Point:
    source: str
    line: int
    phase: Phase
    measured: float
    setup: Setup
    baseline: Setup | None = None  # if given, the point is a ratio to this

    @property
    def device(self) -> str:
        return self.setup.machine.device.name


@functools.cache
def forecast(point: Point, constants: Fitted) -> Speed:
    def speed(setup: Setup) -> Speed:
        return speed_of(
            replace(setup, machine=_machine(setup.machine.device, constants, setup.machine.tiles_plain_rows)),
            point.phase,
            "runtime_repack",
        )

    own, base = speed(point.setup), speed(point.baseline).tps if point.baseline else 1
    return Speed(own.tps / base, own.low / base, own.high / base)


def fit(points: Sequence[Point]) -> Fitted:
    """Least absolute log error, by descent along one constant at a time."""

    def errors(chosen: Sequence[Point], constants: Fitted) -> list[float]:
        return [abs(log(forecast(point, constants).tps / point.measured)) for point in chosen]

    best, previous = _START, None
    while best != previous:
        previous = best
        for name, values in _GRID.items():
            best = min((replace(best, **{name: value}) for value in values), key=lambda c: fmean(errors(points, c)))
    spreads = {}
    for phase in PHASES:
        # Each source counts once: its rows share their errors, and the next run will come from a new one.
        by_source = defaultdict(list)
        for point in points:
            if point.phase == phase and not point.baseline:
                by_source[point.source].append(point)
        variance = fmean(fmean(error**2 for error in errors(chosen, best)) for chosen in by_source.values())
        spreads[f"{phase}_spread"] = round(exp(_RANGE_DEVIATIONS * sqrt(variance)), 2)
    return replace(best, **spreads)


def held_out(points: Sequence[Point]) -> dict[Point, Speed]:
    """Each point's forecast by constants that never saw its device."""
    devices = dict.fromkeys(point.device for point in points)
    fits = {device: fit([point for point in points if point.device != device]) for device in devices}
    return {point: forecast(point, fits[point.device]) for point in points}


def read_points() -> list[Point]:
    with (DATA / "published.csv").open(encoding="utf-8", newline="") as file:
        rows = dict(enumerate(csv.DictReader(file), 2))
    return [
        point
        for reading in _chosen()["runs"]
        for line in range(reading["lines"][0], reading["lines"][1] + 1)
        for point in _points(line, rows[line], reading)
    ]


def repacking_only(workload: Workload, types: Collection[str]) -> Workload:
    """As run by a llama.cpp that could repack only these types."""
    groups: defaultdict[Kind, Totals] = defaultdict(Totals)
    for kind, totals in workload.groups.items():
        groups[replace(kind, repackable=kind.repackable and kind.type in types)] += totals
    return replace(workload, groups=dict(groups))


def _points(line: int, row: Mapping[str, str], reading: Mapping[str, Any]) -> Iterator[Point]:
    device = device_named(reading["device"])
    machine = Machine(replace(device, smmla_per_cycle=None) if reading.get("dotprod") else device)
    machine = replace(machine, tiles_plain_rows=not reading.get("early"))
    phase: Phase = "prefill" if row["test"].startswith("pp") else "decode"
    workload = _workload(row["model"], _ALIASES.get(row["quant"], row["quant"]))
    setups = {
        column: Setup(repacking_only(workload, reading[column]), machine, _scenario(row), flash=False)
        for column in ("before", "after")
        if column in reading and row[f"{column}_tps"]
    }
    if reading.get("ratio"):
        ratio = float(row["after_tps"]) / float(row["before_tps"])
        yield Point(row["source_url"], line, phase, ratio, setups["after"], setups["before"])
    else:
        for column, setup in setups.items():
            yield Point(row["source_url"], line, phase, float(row[f"{column}_tps"]), setup)


def _scenario(row: Mapping[str, str]) -> Scenario:
    """llama-bench decodes from an empty cache; llama-batched-bench, after a prompt of the same length."""
    tokens = int(re.sub(r"\D", "", row["test"]) or (512 if row["test"] == "pp" else 128))
    context = tokens // 2 + (tokens if row["batch"] else 0)
    return Scenario(int(row["threads"]) if row["threads"] else None, context, tokens, int(row["batch"] or 1))


@functools.cache
def _workload(model: str, mix: str) -> Workload:
    shape = _chosen()["models"][model]
    return workload_of((presets()[shape] if isinstance(shape, str) else Preset(**shape)).header(model, mix))


@functools.cache
def _machine(device: Device, constants: Fitted, tiles_plain_rows: bool) -> Machine:
    return Machine(device, constants=constants, tiles_plain_rows=tiles_plain_rows)


@functools.cache
def _chosen() -> dict[str, Any]:
    return tomllib.loads((DATA / "published-rows.toml").read_text("utf-8"))
