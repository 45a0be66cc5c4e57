"""Checks the gain model against the reference ceilings and published runs, or against runs on this host."""

import contextlib
import functools
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean, median

import click

from benchmarks import peer_files, published
from benchmarks.published import Point
from benchmarks.timing import Sample, machine, main, progress, rounds_option, table, take_turns
from layoutc.measure.bench_llama import Contender
from layoutc.report import Scenario, forecast
from layoutc.report.constants import FITTED_FILE, Fitted, fitted
from layoutc.report.gain import Setup
from layoutc.report.host import host_machine
from layoutc.report.machine import CASES, Case
from layoutc.report.scenario import PHASES
from layoutc.report.summary import Speed
from layoutc.rewriter import rewrite
from layoutc.rewriter.stores import scratch_folder
from layoutc.runtime.hardware.devices import device_named

PAGE = Path(__file__).parents[1] / "docs/report.md"
MEDIAN_ERROR, WORST_ERROR, COVERAGE, HOST_ERROR = 0.10, 0.40, 0.80, 0.15
CEILINGS = (("lpddr4-16", 0.72, "4.3"), ("lpddr4-32", 0.72, "11.4"), ("lpddr4x-64", 0.72, "31.2"))
CEILINGS_WITH_FEWER_BITS = (("lpddr4-32", 0.40, "20.5"),)
DEEPSEEK_GAINS = {"prefill": 0.292, "decode": 0.042}  # llama.cpp pull request 15719
HOST_MODELS = {"smollm2-135m": 128, "gpt2": 128, "smollm2-1.7b": 32}  # tokens to decode, about a second's worth or more
HOST_PROMPT = 256


def check_ceilings() -> bool:
    rows = [
        (device_named(device).title, f"{size:.2f} GB", expected, f"{forecast(size, device).ceiling_tps:.1f}")
        for device, size, expected in CEILINGS + CEILINGS_WITH_FEWER_BITS
    ]
    table(["Reference case", "Model", "Expected ceiling, tokens/s", "Ours"], rows)
    return all(row[2] == row[3] for row in rows)


def check_published(points: Sequence[Point], constants: Fitted) -> bool:
    forecasts = published.held_out(points)
    speeds = [point for point in points if not point.baseline]
    parts = {f"`{name}`": [p for p in speeds if p.device == name] for name in sorted({p.device for p in speeds})}
    parts |= {f"All {phase}": [point for point in speeds if point.phase == phase] for phase in PHASES}
    parts |= {"Ratios (no thread count)": [point for point in points if point.baseline], "**All speeds**": speeds}
    table(
        ["Runs", "Sources", "Points", "Median error", "Median bias", "Worst", "In the range"],
        (_scores(name, chosen, forecasts) for name, chosen in parts.items()),
    )
    figures = ", ".join(f"`{name}` {value:g}" for name, value in asdict(constants).items())
    print(f"Fitted to all the points: {figures}.\n")
    errors = {point: abs(forecasts[point].tps / point.measured - 1) for point in speeds}
    if far := [str(point.line) for point, error in errors.items() if error > WORST_ERROR]:
        print(
            f"{len(far)} points **miss** {WORST_ERROR:.0%}: lines {', '.join(dict.fromkeys(far))} of published.csv.\n"
        )
    return not far and median(errors.values()) <= MEDIAN_ERROR and _coverage(speeds, forecasts) >= COVERAGE


def _scores(name: str, points: Sequence[Point], forecasts: Mapping[Point, Speed]) -> list[object]:
    errors = [forecasts[point].tps / point.measured - 1 for point in points]
    figures = [f"{median(map(abs, errors)):.1%}", f"{median(errors):+.0%}", f"{max(errors, key=abs):+.0%}"]
    coverage = "" if points[0].baseline else f"{_coverage(points, forecasts):.0%}"
    return [name, len({point.source for point in points}), len(points), *figures, coverage]


def _coverage(points: Sequence[Point], forecasts: Mapping[Point, Speed]) -> float:
    return fmean(forecasts[point].low <= point.measured <= forecasts[point].high for point in points)


def compare_deepseek() -> None:
    """With the 128-token prompts of the other N2 runs under llama-batched-bench."""
    rows = [["Published: Q4_K interleaved", *(f"{DEEPSEEK_GAINS[phase]:+.1%}" for phase in PHASES)]]
    for batch in (1, 8):
        setup = forecast("deepseek-v3", "neoverse-n2", scenario=Scenario(context=192, prompt=128, batch=batch)).setup
        then = replace(setup, workload=published.repacking_only(setup.workload, ["Q4_K"]))
        rows.append([f"Forecast: Q4_K repacked, batch {batch}", *_gains(then, "runtime_repack")])
        rows.append([f"Forecast: layoutc, batch {batch}", *_gains(setup, "layoutc")])
    table(["DeepSeek-V3 Q4_K_M on `neoverse-n2`, against `plain`", "Prefill", "Decode"], rows)


def _gains(setup: Setup, case: Case) -> list[str]:
    return [f"{timing(case).tps / timing('plain').tps - 1:+.1%}" for timing in (setup.prefill, setup.decode)]


def check_host(names: Sequence[str], rounds: int, smoke: bool) -> bool:
    threads = host_machine().cores
    print(f"{machine()}. {threads} threads; medians of {rounds} alternated runs of llama-bench and forecasts.\n")
    rows = [row for name in names for row in _host_rows(name, threads, rounds, smoke)]
    cells = [[*row, f"{error:+.0%}" + " **missed**" * (abs(error) > HOST_ERROR)] for row, error in rows]
    table(["Model", "Test", "Case", "Measured, tokens/s", "Forecast", "Error"], cells)
    return all(abs(error) <= HOST_ERROR for _, error in rows)


def _host_rows(name: str, threads: int, rounds: int, smoke: bool) -> Iterator[tuple[list[str], float]]:
    progress(name)
    model, bench = peer_files.model(name), peer_files.program("llama-bench")
    prompt, generated = (16, 4) if smoke else (HOST_PROMPT, HOST_MODELS[name])
    scenario = Scenario(threads, context=generated // 2, prompt=prompt)

    def fresh_forecast() -> dict[str, float]:
        """A shared machine drifts by the minute, so measuring it takes its turn with the runs."""
        host_machine(remeasure=True)
        speeds = forecast(model, scenario=scenario).speeds
        return {f"{phase} {case}": speeds[phase][case].tps for phase in PHASES for case in CASES}

    with scratch_folder(model) as folder:
        rewritten = rewrite(model, folder).paths[0]
        contenders = {case: Contender(case, rewritten if case == "layoutc" else model, threads) for case in CASES}
        runs: dict[str, Callable[[], dict[str, float]]] = {"forecast": fresh_forecast}
        runs |= {case: functools.partial(each.speeds, bench, prompt, generated) for case, each in contenders.items()}
        turns = take_turns(runs, rounds)
    for phase, test in zip(PHASES, (f"pp{prompt}", f"tg{generated}"), strict=True):
        for case in CASES:
            measured = Sample(tuple(turn[f"{phase}_tps"] for turn in turns[case]))
            foreseen = Sample(tuple(turn[f"{phase} {case}"] for turn in turns["forecast"]))
            error = foreseen.median / measured.median - 1
            yield [model.stem, test, f"`{case}`", f"{measured:.1f}", f"{foreseen:.1f}"], error


def _section(name: str, update: bool, check: Callable[[], bool | None]) -> bool:
    """Prints a check's tables, and with `update` puts them between that name's marks in the docs."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        passed = check()
    print(output.getvalue(), end="", flush=True)
    if update:
        marks = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
        PAGE.write_text(marks.sub(lambda match: match[1] + output.getvalue() + match[2], PAGE.read_text()))
    return passed is not False


@click.command(help=__doc__)
@click.option("--update", is_flag=True, help="Save the fitted constants, and put the tables in docs/report.md.")
@click.option("--host", is_flag=True, help="Run llama-bench here, on a quiet machine, against the forecast.")
@click.option("--model", "names", type=click.Choice(list(HOST_MODELS)), multiple=True, default=list(HOST_MODELS))
@rounds_option(7)
@click.option("--smoke", is_flag=True, help="With --host: a few tokens, only to see that it runs.")
def command(update: bool, host: bool, names: Sequence[str], rounds: int, smoke: bool) -> None:
    if host:
        results = [_section("host", update, lambda: check_host(names, rounds, smoke))]
    else:
        points = published.read_points()
        constants = published.fit(points)
        if update:
            FITTED_FILE.write_text(json.dumps(asdict(constants), indent=2) + "\n")
            fitted.cache_clear()
        elif constants != fitted():
            progress("The saved constants are out of date: run this with --update.")
        results = [
            _section("ceilings", update, check_ceilings),
            _section("published", update, lambda: check_published(points, constants)),
            _section("deepseek", update, compare_deepseek),
        ]
    if not all(results) and not smoke:
        raise click.ClickException("a goal was missed")


if __name__ == "__main__":
    main(command)
