"""Everything that the report says about one model on one device, as figures. The views only format them."""

from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from layoutc.report.constants import HOST_SPREAD
from layoutc.report.gain import Setup, Timing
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


def speed_of(setup: Setup, phase: Phase, case: Case) -> Speed:
    if phase not in setup.phases:
        return Speed(0.0, 0.0, 0.0)
    constants = setup.machine.constants
    step = Step.of(phase, setup.scenario)
    spread = constants.decode_spread if phase == "decode" else constants.prefill_spread
    spread = HOST_SPREAD if setup.machine.calibration else spread
    tps = setup.time(step, case).tps
    scenario = setup.scenario if case == "layoutc" else replace(setup.scenario, fast_head=False)
    return Speed(tps, tps / spread, min(tps * spread, max(replace(setup, scenario=scenario).ceiling(step).tps, tps)))


def thread_counts(setup: Setup) -> list[int]:
    """Every count on a usual machine; a sample on a huge one."""
    most = setup.machine.all_cores
    return sorted({1, *range(most, 0, -(most // 128 + 1)), setup.machine.cores})


def with_threads(setup: Setup, threads: int) -> Setup:
    return replace(setup, scenario=replace(setup.scenario, threads=threads))


@dataclass(frozen=True)
class Summary:
    """One model on one device."""

    setup: Setup
    draft: Draft

    @cached_property
    def remedies(self) -> tuple[Remedy, ...]:
        return remedies(self.setup, self.draft) if self.setup.workload.replies else ()

    @property
    def helpful_remedies(self) -> list[Remedy]:
        return [remedy for remedy in self.remedies if remedy.helps]

    @property
    def ceiling_tps(self) -> float:
        return self.setup.ceiling(Step.decode(self.setup.scenario)).tps if self.setup.workload.replies else 0.0

    @property
    def cache_bytes_per_token(self) -> float:
        return self.setup.cache_bytes(Step.decode(self.setup.scenario)) / self.setup.scenario.batch

    @cached_property
    def speeds(self) -> dict[Phase, dict[Case, Speed]]:
        return {phase: {case: speed_of(self.setup, phase, case) for case in CASES} for phase in PHASES}

    @cached_property
    def without_flash(self) -> dict[Phase, Speed]:
        """llama.cpp's best under -fa off. Quantised values need flash attention."""
        if self.setup.scenario.cache_types[1].is_quantized:
            return {}
        setup = replace(self.setup, flash=False)
        return {
            phase: max((speed_of(setup, phase, case) for case in CASES[:2]), key=lambda speed: speed.tps)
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
        speed = speed_of(replace(self.setup, scenario=replace(self.setup.scenario, fast=True)), "prefill", "layoutc")
        return speed if speed.tps > NO_GAIN * self.speeds["prefill"]["layoutc"].tps else None

    @property
    def plain_load_seconds(self) -> float | None:
        """Under `layoutc run`; None where it leaves plain files to llama.cpp."""
        setup = self.setup
        if not setup.machine.serves_plain:
            return None
        return setup.load_seconds("layoutc") + (0 if setup.scenario.mapped else setup.interleaving_seconds)

    def texts_per_second(self, case: Case) -> float:
        """Each as long as the prompt, which is all that an encoder reads."""
        return self.speeds["prefill"][case].tps / self.setup.scenario.prompt

    def gain(self, phase: Phase, over: Case | None = None) -> float:
        """By default, over llama.cpp at its best."""
        unfused = self.without_flash[phase].tps if self.without_flash and self.setup.workload.is_interleaved else 0
        theirs = self.speeds[phase][over].tps if over else max(self._with_flash(phase), unfused)
        return self.speeds[phase]["layoutc"].tps / theirs

    def timing(self, phase: Phase) -> Timing:
        return self.setup.decode() if phase == "decode" else self.setup.prefill()

    @cached_property
    def useful_threads(self) -> int:
        """The fewest that decode, or failing that prefill, within noise of the best count."""
        setup, step = self.setup, Step.of(self.setup.phases[-1], self.setup.scenario)
        speeds = {threads: with_threads(setup, threads).time(step, "layoutc").tps for threads in thread_counts(setup)}
        enough = max(speeds.values()) / NO_GAIN
        return next(threads for threads, tps in speeds.items() if tps >= enough)

    @cached_property
    def traffic(self) -> dict[str, Traffic]:
        workload = self.setup.workload
        sums: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for kind, totals in workload.groups.items():
            sums[kind.type][0] += totals.size * kind.read()
            sums[kind.type][1] += totals.weights * kind.multiplied
        ordered = sorted(sums.items(), key=lambda item: -item[1][0])
        return {name: Traffic(*figures) for name, figures in ordered if figures[0]}

    def fits(self) -> bool | None:
        return self.setup.fits

    @cached_property
    def assumptions(self) -> tuple[str, ...]:
        setup, device = self.setup, self.setup.machine.device
        notes = [*setup.workload.assumptions, *setup.machine.notes]
        if setup.detailed:
            notes += self._kernel_notes()
            if (setup.scenario.threads or 0) > setup.threads:
                notes.append(f"It has only {plural(setup.threads, 'core')}, so no more threads are counted.")
        if self.draft.model and self.remedies and not (drafted := self.remedies[-1]).helps:
            outcome = f"would decode {rate_text(drafted.tps)} tokens/s" if drafted.fits else "does not fit beside it"
            notes.append(f"The draft model does not help: it {outcome}.")
        if device.assumed:
            notes.append(f"Assumed: {', '.join(device.assumed)}.")
        return tuple(notes)

    @property
    def unmodelled_build(self) -> str | None:
        device = self.setup.machine.device
        return "AMX" if device.amx else "KleidiAI" if device.target in _KLEIDIAI_TARGETS else None

    def _kernel_notes(self) -> list[str]:
        machine, workload = self.setup.machine, self.setup.workload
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
        if self.setup.scenario.mapped:
            notes.append("The cost of our kernels for bytes that are left alone is estimated from operation counts.")
        elif counted:
            notes.append(f"The cost of {', '.join(sorted(counted))} is estimated from operation counts.")
        return notes

    def as_json(self) -> dict[str, Any]:
        setup, device = self.setup, self.setup.machine.device
        result: dict[str, Any] = {
            "model": setup.workload.header.name,
            "device": device.name,
            "bandwidth_gb_s": device.bandwidth,
            "peak_bandwidth_gb_s": device.memory.peak if device.memory else None,
            "context": setup.scenario.context,
            "batch": setup.scenario.batch,
            "weight_bytes_per_token": round(setup.workload.weight_bytes()),
            "kv_bytes_per_token": round(self.cache_bytes_per_token),
            "decodes": setup.workload.replies,
            "ceiling_tps": self.ceiling_tps,
            "fits": self.fits(),
            "needed_bytes": round(setup.needed_bytes),
        }
        if setup.workload.described:
            result["kv_cache_bytes"] = round(setup.stored_cache_bytes(setup.scenario.context))
            result["types"] = {
                name: {"bytes_per_token": round(traffic.bytes), "multiply_adds_per_token": round(traffic.multiply_adds)}
                for name, traffic in self.traffic.items()
            }
        if setup.detailed:
            result |= {"threads": setup.threads, "prompt": setup.scenario.prompt, "answer": setup.scenario.answer}
            for phase, speeds in self.speeds.items():
                result[phase] = {case: asdict(speed) for case, speed in speeds.items()}
            result["without_flash_attention"] = {phase: asdict(speed) for phase, speed in self.without_flash.items()}
            result["fast_prefill"] = self.fast_prefill and asdict(self.fast_prefill)
            result["reply_seconds"] = {case: setup.reply_seconds(case) for case in CASES}
            result["texts_per_second"] = {case: self.texts_per_second(case) for case in CASES}
            limits = {phase: self.timing(phase).limit.name.lower() for phase in setup.phases}
            result["limit"] = {phase: limits.get(phase, "none") for phase in PHASES}
            result["useful_threads"] = self.useful_threads
            result["memory_bytes"] = {case: round(setup.memory_bytes(case)) for case in CASES}
            result["load_seconds"] = {case: setup.load_seconds(case) for case in CASES}
            result["plain_load_seconds"] = self.plain_load_seconds
        offered = [{"name": each.name, "change": each.change, "tps": each.tps} for each in self.helpful_remedies]
        return result | {"remedies": offered, "assumptions": [*setup.workload.warnings, *self.assumptions]}
