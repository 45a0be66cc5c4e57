"""The report as one screen of text. The HTML page shares these sentences."""

import textwrap
from collections import Counter
from collections.abc import Iterable

from layoutc.errors import printable
from layoutc.report.gain import Setup
from layoutc.report.machine import CASES
from layoutc.report.remedies import NO_GAIN
from layoutc.report.scenario import Phase, Scenario
from layoutc.report.summary import Speed, Summary
from layoutc.report.workload import Workload
from layoutc.words import duration_text, plural, rate_text, size_text, table

WIDTH = 100
CASE_NAMES = {"plain": "llama.cpp --repack 0", "runtime_repack": "llama.cpp", "layoutc": "layoutc"}
Rows = list[tuple[str, ...]]
_NOTABLE = 0.1  # of the memory, or of the work
_REMEDY_NAMES = {
    "fast_head": "a fast head",
    "fewer_bits": "fewer bits",
    "wider_bus": "a wider bus",
    "batch": "batching",
    "draft": "a draft model",
}


def screen(report: Summary) -> str:
    sections = [
        [title(report), *wrapped(verdict(report))],
        table(case_rows(report), "<>>" + ">" * len(report.setup.phases)) if report.setup.detailed else [],
        wrapped([" ".join(facts(report))]),
        table(remedy_rows(report), "<<>>") if report.helpful_remedies else [],
        wrapped([" ".join(report.assumptions)]),
    ]
    return joined(sections)


def title(report: Summary) -> str:
    setup = report.setup
    threads = [plural(setup.threads, "thread")] if setup.detailed else []
    return ", ".join([f"{setup.workload.header.name} on {setup.machine.device.title}", *threads, *settings(setup)])


def settings(setup: Setup) -> list[str]:
    """The context, and whatever else is not as usual."""
    scenario, usual = setup.scenario, Scenario()
    shown = []
    if setup.workload.described:
        shown.append(f"context {scenario.context:,}")
    if scenario.kv_type != usual.kv_type:
        shown.append(f"{scenario.kv_type} KV cache")
    if scenario.batch != usual.batch:
        shown.append(f"batch {scenario.batch}")
    if scenario.fast:
        shown.append("--fast")
    if scenario.fast_head:
        shown.append("--fast-head")
    if scenario.mapped:
        shown.append("bytes left alone")
    return shown


def verdict(report: Summary) -> list[str]:
    """What to read if nothing else is read."""
    setup = report.setup
    lines = list(setup.workload.warnings)
    if setup.fits is False:
        needed, ram = size_text(setup.needed_bytes), setup.machine.device.ram
        lines.append(f"It does not fit: it needs {needed} of the {ram:.4g} GB. These speeds assume enough memory.")
    if not setup.detailed:
        unknown = "a device with known cores" if setup.workload.described else "a model file or preset and a device"
        if setup.workload.replies:
            lines.append(
                f"Decode cannot pass {rate_text(report.ceiling_tps)} tokens/s when writing the answer. Rewriting will "
                "not raise that ceiling, since it moves the same bytes. It speeds prefill (reading the prompt), and "
                "decode only on cores that are too slow to reach it."
            )
        return [*lines, f"For a forecast, give {unknown}."]
    phases = setup.phases[::-1]
    if not setup.workload.is_interleaved:
        return [*lines, f"Rewriting will not speed {' or '.join(phases)}: none of its tensors would be interleaved."]
    gains = (_gain(report, phase) for phase in phases)
    return [*lines, *gains, *_saving(report), *_left_plain(report)]


def _saving(report: Summary) -> list[str]:
    setup = report.setup
    memory, seconds = (of("runtime_repack") - of("layoutc") for of in (setup.memory_bytes, setup.load_seconds))
    if memory < _NOTABLE * setup.memory_bytes("layoutc"):
        return []
    return [f"It saves {size_text(memory)} of memory and {seconds:.1f} s of loading over llama.cpp's default."]


def _left_plain(report: Summary) -> list[str]:
    """A type that stays plain would otherwise look like a limit of the device."""
    workload = report.setup.workload
    work: Counter[str] = Counter()
    for kind, totals in workload.groups.items():
        if not kind.layout:
            work[kind.type] += round(totals.weights * kind.multiplied)
    share = work.total() / workload.multiply_adds
    if share < _NOTABLE:
        return []
    mainly = work.most_common(1)[0][0]
    return [f"{share:.0%} of the work, mainly {mainly}, stays plain; `layoutc rewrite --dry-run` says why."]


def _gain(report: Summary, phase: Phase) -> str:
    gain, limit = report.gain(phase), report.timing(phase).limit
    subject = "layoutc" if report.setup.scenario.mapped or report.setup.workload.is_in_floats else "Rewriting"
    if gain < 1 / NO_GAIN:
        return f"{subject} will not speed {phase}: it slows it, to {gain:.2f}x llama.cpp at its best."
    if gain < NO_GAIN:
        return f"{subject} will not speed {phase}, which is bound by {limit.value}."
    basis = ", as modelled" if report.setup.machine.is_modelled else ""
    fast = report.fast_prefill if phase == "prefill" else None
    beside = f" ({gain * fast.tps / report.speeds[phase]['layoutc'].tps:.2f}x with --fast)" if fast else ""
    return f"{subject} should speed {phase} to {gain:.2f}x llama.cpp at its best{beside}{basis}."


def case_rows(report: Summary) -> Rows:
    setup = report.setup
    rows: Rows = [("", *(f"{phase}, tokens/s" for phase in setup.phases), "memory", "load")]
    for case in CASES:
        speeds = (_ranged(report.speeds[phase][case]) for phase in setup.phases)
        rows.append(
            (CASE_NAMES[case], *speeds, size_text(setup.memory_bytes(case)), f"{setup.load_seconds(case):.1f} s")
        )
    if report.flash_is_slower:
        speeds = (_ranged(report.without_flash[phase]) for phase in setup.phases)
        rows.insert(-1, ("llama.cpp -fa off", *speeds, "", ""))
    return rows


def facts(report: Summary) -> list[str]:
    setup = report.setup
    if setup.workload.replies:
        lines = _facts_of_a_reply(report)
    else:
        lines = _facts_of_an_encoder(report) if setup.detailed else []
    if setup.fits:
        lines.append(f"It fits in {setup.machine.device.ram:.4g} GB.")
    if seconds := _plain_load_seconds(report):
        speed = "runs nearly as fast" if setup.workload.is_in_floats else "runs as fast"
        lines.append(f"The plain file {speed}, and loads in {seconds:.1f} s.")
    return lines


def _plain_load_seconds(report: Summary) -> float | None:
    """Where there is a rewritten file to compare it with."""
    setup = report.setup
    has_tiles = any(kind.layout and kind.layout.rows > 1 for kind in setup.workload.groups)
    if setup.detailed and has_tiles and not setup.scenario.mapped and setup.fits is not False:
        return report.plain_load_seconds
    return None


def _facts_of_an_encoder(report: Summary) -> list[str]:
    setup, ours = report.setup, report.texts_per_second("layoutc")
    return [
        f"Prefill reads the input, and is bound by {setup.prefill().limit.value}.",
        f"That is {rate_text(ours)} texts of {setup.scenario.prompt:,} tokens a second, where llama.cpp reads "
        f"{rate_text(ours / report.gain('prefill'))}; --prompt sets their length.",
    ]


def _facts_of_a_reply(report: Summary) -> list[str]:
    setup, device = report.setup, report.setup.machine.device
    lines = []
    if setup.detailed:
        lines.append(
            f"Prefill reads a prompt, and decode writes the answer: {setup.scenario.prompt:,} tokens in and "
            f"{setup.scenario.answer:,} out take {duration_text(setup.reply_seconds())}."
        )
    reads = f"A token reads {size_text(setup.workload.weight_bytes())} of weights"
    if setup.workload.described:
        reads += (
            f" and {size_text(report.cache_bytes_per_token)} of conversation (the {setup.scenario.kv_type} KV cache)"
        )
    bus = f" ({device.memory}, peak {device.memory.peak:.1f})" if device.memory and not setup.detailed else ""
    lines.append(
        f"{reads}, so at {device.bandwidth:.1f} GB/s{bus} the ceiling is {rate_text(report.ceiling_tps)} tokens/s."
    )
    if setup.detailed:
        lines.append(f"Decode is bound by {setup.decode().limit.value}, prefill by {setup.prefill().limit.value}.")
        if report.useful_threads < setup.machine.all_cores:
            lines.append(f"Past {plural(report.useful_threads, 'thread')}, decode gains nothing.")
    return lines


def remedy_rows(report: Summary) -> Rows:
    base = report.setup.decode().tps
    heading = "To decode faster" if report.setup.detailed else "To raise the ceiling"
    rows: Rows = [(heading, "", "tokens/s", "")]
    for remedy in report.helpful_remedies:
        rows.append(
            (f"  {_REMEDY_NAMES[remedy.name]}", remedy.change, rate_text(remedy.tps), f"{remedy.tps / base:.2f}x")
        )
    return rows


def without_decode(rows: Rows, workloads: Iterable[Workload], *headings: str) -> Rows:
    """Drops those columns, unless one of the models decodes."""
    if any(workload.replies for workload in workloads):
        return rows
    return list(zip(*(column for column in zip(*rows, strict=True) if column[0] not in headings), strict=True))


def _ranged(speed: Speed) -> str:
    return f"{rate_text(speed.tps)} ({rate_text(speed.low)}-{rate_text(speed.high)})"


def wrapped(paragraphs: Iterable[str]) -> list[str]:
    return [line for text in paragraphs for line in textwrap.wrap(printable(text), WIDTH, break_on_hyphens=False)]


def joined(sections: Iterable[list[str]]) -> str:
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)
