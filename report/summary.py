"""Everything that the report says about one model on one device, as figures. The views only format them."""

from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from layoutc.report.constants import HOST_SPREAD
from layoutc.report.gain import Run, Timing
from layoutc.report.machine import CASES, Case
from layoutc.report.remedies import NO_GAIN, Draft, Remedy, remedies
from layoutc.report.scenario import PHASES, Phase, Step
from layoutc.runtime.hardware.devices import HOST
from layoutc.words import plural, rate_text

_WORTH_A_FLAG = 1.1
_KLEIDIAI_TARGETS = ("neon-dotprod", "neon-i8mm")


@dataclass(frozen=True)
class Speed:
    tps: float
    low: float
    high: float


@dataclass(frozen=True)
class Traffic:
    """Of the tensors of one type, for one decoded token."""

    bytes: float
    multiply_adds: float


def speed_of(run: Run, phase: Phase, case: Case) -> Speed:
    if phase not in run.phases:
        return Speed(0.0, 0.0, 0.0)
    constants = run.machine.constants
    step = Step.of(phase, run.scenario)
    spread = constants.decode_spread if phase == "decode" else constants.prefill_spread
    spread = HOST_SPREAD if run.machine.calibration else spread
    tps = run.time(step, case).tps
    return Speed(tps, tps / spread, min(tps * spread, max(run.ceiling(step).tps, tps)))


def thread_counts(run: Run) -> list[int]:
    """Every count on a usual machine; a sample on a huge one."""
    most = run.machine.all_cores
    return sorted({1, *range(most, 0, -(most // 128 + 1)), run.machine.cores})


def with_threads(run: Run, threads: int) -> Run:
    return replace(run, scenario=replace(run.scenario, threads=threads))


@dataclass(frozen=True)
class Summary:
    """One model on one device."""

    run: Run
    draft: Draft

    @cached_property
    def remedies(self) -> tuple[Remedy, ...]:
        return remedies(self.run, self.draft) if self.run.workload.replies else ()

    @property
    def helpful_remedies(self) -> list[Remedy]:
        return [remedy for remedy in self.remedies if remedy.helps]

    @property
    def ceiling_tps(self) -> float:
        return self.run.ceiling(Step.decode(self.run.scenario)).tps if self.run.workload.replies else 0.0

    @property
    def cache_bytes_per_token(self) -> float:
        return self.run.cache_bytes(Step.decode(self.run.scenario)) / self.run.scenario.batch

    @cached_property
    def speeds(self) -> dict[Phase, dict[Case, Speed]]:
        return {phase: {case: speed_of(self.run, phase, case) for case in CASES} for phase in PHASES}

    @cached_property
    def without_flash(self) -> dict[Phase, Speed]:
        """llama.cpp's best under -fa off. Quantised values need flash attention."""
        if self.run.scenario.cache_types[1].is_quantized:
            return {}
        run = replace(self.run, flash=False)
        return {
            phase: max((speed_of(run, phase, case) for case in CASES[:2]), key=lambda speed: speed.tps)
            for phase in PHASES
        }

    @property
    def flash_is_slower(self) -> bool:
        return any(speed.tps > _WORTH_A_FLAG * self._with_flash(phase) for phase, speed in self.without_flash.items())

    def _with_flash(self, phase: Phase) -> float:
        return max(self.speeds[phase][case].tps for case in CASES[:2])

    @cached_property
    def fast_prefill(self) -> Speed | None:
        """If --fast was not asked for, and would gain."""
        speed = speed_of(replace(self.run, scenario=replace(self.run.scenario, fast=True)), "prefill", "layoutc")
        return speed if speed.tps > NO_GAIN * self.speeds["prefill"]["layoutc"].tps else None

    def gain(self, phase: Phase, over: Case | None = None) -> float:
        """By default, over llama.cpp at its best."""
        unfused = self.without_flash[phase].tps if self.without_flash and self.run.workload.is_interleaved else 0
        theirs = self.speeds[phase][over].tps if over else max(self._with_flash(phase), unfused)
        return self.speeds[phase]["layoutc"].tps / theirs

    def timing(self, phase: Phase) -> Timing:
        return self.run.decode() if phase == "decode" else self.run.prefill()

    @cached_property
    def useful_threads(self) -> int:
        """The fewest that decode, or failing that prefill, within noise of the best count."""
        run, step = self.run, Step.of(self.run.phases[-1], self.run.scenario)
        speeds = {threads: with_threads(run, threads).time(step, "layoutc").tps for threads in thread_counts(run)}
        enough = max(speeds.values()) / NO_GAIN
        return next(threads for threads, tps in speeds.items() if tps >= enough)

    @cached_property
    def traffic(self) -> dict[str, Traffic]:
        workload = self.run.workload
        sums: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for kind, totals in workload.groups.items():
            sums[kind.type][0] += totals.size * kind.read()
            sums[kind.type][1] += totals.weights * kind.multiplied
        ordered = sorted(sums.items(), key=lambda item: -item[1][0])
        return {name: Traffic(*figures) for name, figures in ordered if figures[0]}

    def fits(self) -> bool | None:
        return self.run.fits

    @cached_property
    def assumptions(self) -> tuple[str, ...]:
        run, device = self.run, self.run.machine.device
        notes = [*run.workload.assumptions, *run.machine.notes]
        if run.detailed:
            notes += self._kernel_notes()
            if (run.scenario.threads or 0) > run.threads:
                notes.append(f"It has only {plural(run.threads, 'core')}, so no more threads are counted.")
        if self.draft.model and self.remedies and not (drafted := self.remedies[-1]).helps:
            outcome = f"would decode {rate_text(drafted.tps)} tokens/s" if drafted.fits else "does not fit beside it"
            notes.append(f"The draft model does not help: it {outcome}.")
        if device.assumed:
            notes.append(f"Assumed: {', '.join(device.assumed)}.")
        return tuple(notes)

    @property
    def unmodelled_build(self) -> str | None:
        device = self.run.machine.device
        return "AMX" if device.amx else "KleidiAI" if device.target in _KLEIDIAI_TARGETS else None

    def _kernel_notes(self) -> list[str]:
        machine, workload = self.run.machine, self.run.workload
        kinds = [kind for kind in workload.groups if kind.multiplied]
        guessed = {kind.type for kind in kinds if machine.kernel(kind, "plain").cost.estimated}
        counted = {kind.layout.name for kind in kinds if kind.layout and machine.kernel(kind, "layoutc").cost.estimated}
        notes = []
        if machine.is_modelled:
            notes.append(f"Kernel speeds are modelled ({machine.core.name}).")
        elif machine.device.name != HOST:
            notes.append(f"Kernel speeds were timed on another CPU ({machine.core.name}) and scaled by the clock.")
        if unmodelled := self.unmodelled_build:
            notes.append(f"llama.cpp's {unmodelled} is not modelled.")
        if guessed:
            notes.append(f"No kernel was measured for {', '.join(sorted(guessed))}: a similar type stands in.")
        if counted:
            notes.append(f"The cost of {', '.join(sorted(counted))} is estimated from operation counts.")
        return notes

    def as_json(self) -> dict[str, Any]:
        run, device = self.run, self.run.machine.device
        result: dict[str, Any] = {
            "model": run.workload.header.name,
            "device": device.name,
            "bandwidth_gb_s": device.bandwidth,
            "peak_bandwidth_gb_s": device.memory.peak if device.memory else None,
            "context": run.scenario.context,
            "batch": run.scenario.batch,
            "weight_bytes_per_token": round(run.workload.weight_bytes()),
            "kv_bytes_per_token": round(self.cache_bytes_per_token),
            "decodes": run.workload.replies,
            "ceiling_tps": self.ceiling_tps,
            "fits": self.fits(),
            "needed_bytes": round(run.needed_bytes),
        }
        if run.workload.described:
            result["kv_cache_bytes"] = round(run.stored_cache_bytes(run.scenario.context))
            result["types"] = {
                name: {"bytes_per_token": round(part.bytes), "multiply_adds_per_token": round(part.multiply_adds)}
                for name, part in self.traffic.items()
            }
        if run.detailed:
            result |= {"threads": run.threads, "prompt": run.scenario.prompt, "answer": run.scenario.answer}
            for phase, speeds in self.speeds.items():
                result[phase] = {case: asdict(speed) for case, speed in speeds.items()}
            result["without_flash_attention"] = {phase: asdict(speed) for phase, speed in self.without_flash.items()}
            result["fast_prefill"] = self.fast_prefill and asdict(self.fast_prefill)
            result["reply_seconds"] = {case: run.reply_seconds(case) for case in CASES}
            limits = {phase: self.timing(phase).limit.name.lower() for phase in run.phases}
            result["limit"] = {phase: limits.get(phase, "none") for phase in PHASES}
            result["useful_threads"] = self.useful_threads
            result["memory_bytes"] = {case: round(run.memory_bytes(case)) for case in CASES}
            result["load_seconds"] = {case: run.load_seconds(case) for case in CASES}
        offered = [{"name": each.name, "change": each.change, "tps": each.tps} for each in self.helpful_remedies]
        return result | {"remedies": offered, "assumptions": [*run.workload.warnings, *self.assumptions]}
