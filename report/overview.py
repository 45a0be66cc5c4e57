"""Several models on one device, or one model on several devices, as a table. The text and the page both show these."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from layoutc.report.gain import Setup
from layoutc.report.remedies import NO_GAIN
from layoutc.report.scenario import Phase
from layoutc.report.summary import Summary
from layoutc.report.text import Rows, joined, settings, without_decode, wrapped
from layoutc.words import duration_text, plural, rate_text, size_text, table

_FITS = {True: "yes", False: "NO", None: "-"}
_WORDS = ("model", "device", "decode limit")  # the columns that are aligned left


@dataclass(frozen=True)
class Overview:
    title: str
    lead: list[str]  # what to read if nothing else is read
    rows: Rows
    notes: list[str]

    def text(self) -> str:
        sections = [
            wrapped(self.lead),
            wrapped([self.title]),
            table(self.rows, "".join("<" if heading in _WORDS else ">" for heading in self.rows[0])),
            wrapped([" ".join(self.notes)]),
        ]
        return joined(sections)


def overviews(by_device: Sequence[Sequence[Summary]]) -> list[Overview]:
    """There is none for one model on one device."""
    if any(len(reports) > 1 for reports in by_device):
        return list(map(_of_models, by_device))
    return [_of_devices([report for (report,) in by_device])] if len(by_device) > 1 else []


def _of_models(reports: Sequence[Summary]) -> Overview:
    reports = sorted(reports, key=lambda report: report.setup.workload.size)
    setup, names = reports[0].setup, _short_names(reports)
    rows: Rows = [("model", "size", "fits", "prefill (gain)", "decode (gain)", "reply")]
    for name, report in zip(names, reports, strict=True):
        each = report.setup
        if each.fits is False:
            speeds = ["-"] * 3
        elif not each.workload.replies:
            speeds = [_with_gain(report, "prefill") if each.detailed else "-", "-", "-"]
        elif each.detailed:
            speeds = [_with_gain(report, "prefill"), _with_gain(report, "decode"), duration_text(each.reply_seconds())]
        else:
            speeds = ["-", f"at most {rate_text(report.ceiling_tps)}", "-"]
        rows.append((name, size_text(each.workload.size), _FITS[each.fits], *speeds))
    device = setup.machine.device
    ram = [f"{device.ram:.4g} GB"] if device.ram else []
    threads = [plural(setup.threads, "thread")] if setup.detailed else []
    title = ", ".join([device.title, *ram, *threads, *settings(setup)]) + _unit(setup)
    workloads = [report.setup.workload for report in reports]
    rows = without_decode(rows, workloads, "decode (gain)", "reply")
    phases = f"Prefill reads the prompt ({setup.scenario.prompt:,} tokens)"
    if any(workload.replies for workload in workloads):
        phases += f", and decode writes the answer ({setup.scenario.answer:,})"
        phases += ". A reply is both, with the prompt as its context"
    notes = [
        f"{phases}. Gains are over llama.cpp at its best.",
        "Quality is not forecast: of one model's files, a larger one answers better. "
        "Ask for one model to see its ranges and assumptions.",
        *_machine_notes(reports),
    ]
    return Overview(title, [_choice(reports), *_warnings(reports, names)], rows, notes)


def _choice(by_size: Sequence[Summary]) -> str:
    setups = [report.setup for report in by_size if report.setup.workload.replies]
    if not setups:
        return "None of these writes replies, so compare their prefill."
    device, fitting = setups[0].machine.device, [setup for setup in setups if setup.fits is not False]
    if not fitting:
        least = min(setups, key=lambda setup: setup.needed_bytes)
        needs = f"{least.workload.header.name} needs the least, {size_text(least.needed_bytes)}"
        return f"None of these fits in the {device.ram:.4g} GB of {device.title}: {needs}."
    timed = all(setup.detailed for setup in fitting)
    soonest = min(fitting, key=lambda setup: setup.reply_seconds() if timed else setup.decode().seconds)
    largest = "the largest that fits" if device.ram else "the largest"

    def wait(words: str, setup: Setup) -> str:
        return f", {words} about {duration_text(setup.reply_seconds())}" if timed else ""

    said = f"On {device.title}, {soonest.workload.header.name} replies soonest{wait('in', soonest)}"
    if soonest is fitting[-1]:
        return f"{said}, and is {'the only one that fits' if len(fitting) == 1 else largest}."
    return f"{said}; {fitting[-1].workload.header.name} is {largest}{wait('and takes', fitting[-1])}."


def _short_names(reports: Sequence[Summary]) -> list[str]:
    """The files of one repository go by their tags."""
    names = [report.setup.workload.header.name for report in reports]
    repositories, _, tags = zip(*(name.rpartition(":") for name in names), strict=True)
    return list(tags) if len(set(repositories)) == 1 and "/" in repositories[0] else names


def _warnings(reports: Sequence[Summary], names: Sequence[str]) -> Iterator[str]:
    about: defaultdict[str, list[str]] = defaultdict(list)
    for report, name in zip(reports, names, strict=True):
        for warning in report.setup.workload.warnings:
            about[warning].append(name)
    return (text if len(some) == len(names) else f"{', '.join(some)}: {text}" for text, some in about.items())


def _of_devices(reports: Sequence[Summary]) -> Overview:
    setup = reports[0].setup
    prompt = [f"prompt {setup.scenario.prompt:,}"] if setup.workload.described else []
    title = ", ".join([setup.workload.header.name, *prompt, *settings(setup)]) + _unit(setup)
    rows: Rows = [("device", "threads", "GB/s", "ceiling", "decode (gain)", "prefill (gain)", "decode limit", "fits")]
    rows += map(_device_row, reports)
    rows = without_decode(rows, [setup.workload], "ceiling", "decode (gain)", "decode limit")
    detailed = [report for report in reports if report.setup.detailed]
    notes = list(_decode_notes(detailed)) if setup.workload.replies else ["Prefill reads the prompt."]
    if detailed:
        notes.append("Gains are over llama.cpp at its best. Ask for one device to see its ranges and assumptions.")
    notes += [*_machine_notes(reports), *setup.workload.assumptions]
    return Overview(title, list(setup.workload.warnings), rows, notes)


def _decode_notes(detailed: Sequence[Summary]) -> Iterator[str]:
    if flat := [report.setup.machine.device.name for report in detailed if report.gain("decode") < NO_GAIN]:
        yield f"Rewriting will not speed decode on {', '.join(flat)}."
    yield "Prefill reads the prompt, and decode writes the answer. The ceiling is what the memory allows decode."


def _device_row(report: Summary) -> tuple[str, ...]:
    setup, device = report.setup, report.setup.machine.device
    memory = f"{device.bandwidth:.1f}", rate_text(report.ceiling_tps)
    if not setup.detailed:
        return device.name, "-", *memory, "-", "-", "-", _FITS[setup.fits]
    speeds = _with_gain(report, "decode"), _with_gain(report, "prefill")
    limit = setup.decode().limit.name.lower().replace("_", " ")
    return device.name, str(setup.threads), *memory, *speeds, limit, _FITS[setup.fits]


def _machine_notes(reports: Sequence[Summary]) -> Iterator[str]:
    by_device = {report.setup.machine.device.name: report for report in reports if report.setup.detailed}
    if modelled := [name for name, report in by_device.items() if report.setup.machine.is_modelled]:
        yield f"Kernel speeds are modelled, not timed, for {', '.join(modelled)}."
    for build in dict.fromkeys(filter(None, (report.unmodelled_build for report in by_device.values()))):
        yield f"llama.cpp's {build} builds are not modelled."


def _unit(setup: Setup) -> str:
    return ": tokens/s with layoutc" + (", over the whole batch" if setup.scenario.batch > 1 else "")


def _with_gain(report: Summary, phase: Phase) -> str:
    if phase not in report.setup.phases:
        return "-"
    return f"{rate_text(report.speeds[phase]['layoutc'].tps)} ({report.gain(phase):.2f}x)"
