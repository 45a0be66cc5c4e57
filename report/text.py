"""The report as one screen of text, and several devices as one table. The HTML page shares these sentences."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence

from layoutc.errors import printable
from layoutc.report.gain import Limit
from layoutc.report.machine import CASES
from layoutc.report.summary import NO_GAIN, PHASES, Phase, Speed, Summary
from layoutc.words import count_text, plural, rate_text, size_text, table

WIDTH = 100
_NOTABLE = 0.1  # of the memory, or of the work
_Rows = list[tuple[str, ...]]
_REMEDY_NAMES = {"fewer_bits": "fewer bits", "wider_bus": "a wider bus", "batch": "batching", "draft": "a draft model"}


def screen(report: Summary) -> str:
    lines = [title(report), *_wrapped(verdict(report)), ""]
    if report.run.detailed:
        lines += [*table(case_rows(report), "<>>>>"), ""]
    lines += [*_wrapped(facts(report)), ""]
    lines += table(remedy_rows(report), "<<>>")
    return _joined([*lines, "", *_wrapped([" ".join(report.assumptions)])])


def comparison(reports: Sequence[Summary]) -> str:
    lines = [comparison_title(reports), "", *table(comparison_rows(reports), "<>>>>><>"), ""]
    return _joined([*lines, *_wrapped(comparison_notes(reports))])


def title(report: Summary) -> str:
    run = report.run
    settings = [plural(run.threads, "thread")] if run.detailed else []
    if run.workload.described:
        settings.append(f"context {run.scenario.context:,}")
    if run.scenario.batch > 1:
        settings.append(f"batch {run.scenario.batch}")
    return ", ".join([f"{run.workload.header.name} on {run.machine.device.title}", *settings])


def verdict(report: Summary) -> list[str]:
    """What to read if nothing else is read."""
    run = report.run
    lines = []
    if report.fits() is False:
        needed, ram = size_text(run.memory_bytes("layoutc")), run.machine.device.ram
        lines.append(f"It does not fit: it needs {needed} of the {ram:.4g} GB. These speeds assume enough memory.")
    if not run.detailed:
        unknown = "a device with known cores" if run.workload.described else "a model file or preset and a device"
        return [
            *lines,
            f"Decode cannot pass {rate_text(report.ceiling_tps)} tokens/s. Rewriting will not raise that ceiling, "
            "since it moves the same bytes. It speeds prefill, and decode only on cores that are too slow to reach it.",
            f"For a forecast, give {unknown}.",
        ]
    if not any(kind.layout for kind in run.workload.groups):
        return [*lines, "Rewriting will not speed decode or prefill: none of its tensors would be interleaved."]
    return [*lines, _gain(report, "decode"), _gain(report, "prefill"), *_saving(report), *_left_plain(report)]


def _saving(report: Summary) -> list[str]:
    run = report.run
    memory, seconds = (of("runtime_repack") - of("layoutc") for of in (run.memory_bytes, run.load_seconds))
    if memory < _NOTABLE * run.memory_bytes("layoutc"):
        return []
    return [f"It saves {size_text(memory)} of memory and {seconds:.1f} s of loading over llama.cpp's default."]


def _left_plain(report: Summary) -> list[str]:
    """A type that stays plain would otherwise look like a limit of the device."""
    workload = report.run.workload
    work: Counter[str] = Counter()
    for kind, totals in workload.groups.items():
        if not kind.layout:
            work[kind.type] += round(totals.weights * workload.share_multiplied(kind.use))
    share = work.total() / workload.multiply_adds
    if share < _NOTABLE:
        return []
    mainly = work.most_common(1)[0][0]
    return [f"{share:.0%} of the work, mainly {mainly}, stays plain; `layoutc rewrite --dry-run` says why."]


def _gain(report: Summary, phase: Phase) -> str:
    gain, limit = report.gain(phase, report.best_peer(phase)), report.timing(phase).limit
    if gain < 1 / NO_GAIN:
        return f"Rewriting will not speed {phase}: it slows it, to {gain:.2f}x llama.cpp at its best."
    if gain < NO_GAIN:
        return f"Rewriting will not speed {phase}, which is bound by {limit.value}."
    plain = report.gain(phase, "plain")
    beside = f" ({plain:.2f}x plain)" if plain > gain * NO_GAIN else ""
    basis = ", as modelled" if report.run.machine.is_modelled else ""
    return f"Rewriting should speed {phase} to {gain:.2f}x llama.cpp at its best{beside}{basis}."


def case_rows(report: Summary) -> _Rows:
    run = report.run
    rows: _Rows = [("", f"prefill {run.scenario.prompt:,}, tokens/s", "decode, tokens/s", "memory", "load")]
    for case in CASES:
        memory = size_text(run.memory_bytes(case)) + " (too much)" * (report.fits(case) is False)
        speeds = (_ranged(report.speeds[phase][case]) for phase in PHASES)
        rows.append((case, *speeds, memory, f"{run.load_seconds(case):.1f} s"))
    return rows


def facts(report: Summary) -> list[str]:
    run, device = report.run, report.run.machine.device
    reads = f"A token reads {size_text(run.workload.weight_bytes())} of weights"
    if run.workload.described:
        share = run.workload.weight_bytes() / 100
        types = [f"{name} {size_text(part.bytes)}" for name, part in report.traffic.items() if part.bytes >= share]
        reads += (
            f" ({', '.join(types)}) and {size_text(report.cache_bytes_per_token)} of {run.scenario.kv_type} KV cache, "
            f"for {count_text(run.workload.multiply_adds)} multiply-adds"
        )
    bus = f" ({device.memory}, peak {device.memory.peak:.1f})" if device.memory else ""
    lines = [f"{reads}. At {device.bandwidth:.1f} GB/s{bus} the ceiling is {rate_text(report.ceiling_tps)} tokens/s."]
    limits = []
    if run.detailed:
        limits.append(f"Decode is bound by {_limit(report, 'decode')}, prefill by {_limit(report, 'prefill')}.")
        if report.useful_threads < run.machine.all_cores:
            limits.append(f"Past {plural(report.useful_threads, 'thread')}, cores add nothing to decode.")
        else:
            limits.append(f"Decode gains from every core ({report.useful_threads}).")
    if report.fits():
        limits.append(f"It fits in {device.ram:.4g} GB.")
    return [*lines, " ".join(limits)] if limits else lines


def _limit(report: Summary, phase: Phase) -> str:
    timing = report.timing(phase)
    return f"{timing.limit.value} ({timing.parts[timing.limit] / timing.seconds:.0%} of its time)"


def remedy_rows(report: Summary) -> _Rows:
    base = report.run.decode().tps
    heading = "To decode faster" if report.run.detailed else "To raise the ceiling"
    rows: _Rows = [(heading, "", "tokens/s", "")]
    for remedy in report.remedies:
        rows.append(
            (f"  {_REMEDY_NAMES[remedy.name]}", remedy.change, rate_text(remedy.tps), f"{remedy.tps / base:.2f}x")
        )
    return rows


def comparison_title(reports: Sequence[Summary]) -> str:
    run = reports[0].run
    settings = f", context {run.scenario.context:,}, prompt {run.scenario.prompt:,}" if run.workload.described else ""
    return f"{run.workload.header.name}{settings}, batch {run.scenario.batch}: tokens/s after rewriting"


def comparison_rows(reports: Sequence[Summary]) -> _Rows:
    rows: _Rows = [("device", "threads", "GB/s", "ceiling", "decode (gain)", "prefill (gain)", "decode limit", "fits")]
    for report in reports:
        run = report.run
        decode, prefill = (_with_gain(report, phase) if run.detailed else "-" for phase in ("decode", "prefill"))
        rows.append(
            (
                run.machine.device.name,
                str(run.threads) if run.detailed else "-",
                f"{run.machine.device.bandwidth:.1f}",
                rate_text(report.ceiling_tps),
                decode,
                prefill,
                _SHORT_LIMITS[run.decode().limit] if run.detailed else "-",
                {True: "yes", False: "NO", None: "-"}[report.fits()],
            )
        )
    return rows


_SHORT_LIMITS = {limit: limit.name.lower().replace("_", " ") for limit in Limit}


def comparison_notes(reports: Sequence[Summary]) -> list[str]:
    detailed = [report for report in reports if report.run.detailed]
    flat = [r.run.machine.device.name for r in detailed if r.gain("decode", r.best_peer("decode")) < NO_GAIN]
    modelled = [r.run.machine.device.name for r in detailed if r.run.machine.is_modelled]
    notes = [f"Rewriting will not speed decode on {', '.join(flat)}."] if flat else []
    if detailed:
        notes.append("Gains are over llama.cpp at its best. Ask for one device to see its ranges and assumptions.")
    if modelled:
        notes.append(f"Kernel speeds are modelled, not timed, for {', '.join(modelled)}.")
    return [*notes, *reports[0].run.workload.assumptions]


def _with_gain(report: Summary, phase: Phase) -> str:
    return f"{rate_text(report.speeds[phase]['layoutc'].tps)} ({report.gain(phase, report.best_peer(phase)):.2f}x)"


def _ranged(speed: Speed) -> str:
    return f"{rate_text(speed.tps)} ({rate_text(speed.low)}-{rate_text(speed.high)})"


def _wrapped(paragraphs: Iterable[str]) -> list[str]:
    return [line for text in paragraphs for line in textwrap.wrap(printable(text), WIDTH, break_on_hyphens=False)]


def _joined(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines)).rstrip()
