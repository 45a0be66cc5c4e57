"""The gain model: how long one step of a model takes on a machine, and what the time goes on."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from math import sqrt

from layoutc.report import constants
from layoutc.report.attention import Path, attention_cycles
from layoutc.report.caches import MICRO_BATCH, Cache
from layoutc.report.machine import CASES, Case, Machine
from layoutc.report.planes import HeadReading, head_reading
from layoutc.report.scenario import PHASES, Phase, Scenario, Step
from layoutc.report.uses import Kind, Use
from layoutc.report.workload import Workload

_FEW_TOKENS = 8  # from here, kernels work on tiles
_TABLE_K = 2048  # the cost table already holds the cost of finishing rows this long
_STATE_BYTES = 4


class Limit(Enum):
    BUS = "the memory bus"
    CORE_READS = "the cores' read rate"  # the bus has more to give than this many cores can ask for
    ARITHMETIC = "arithmetic"
    ATTENTION = "attention"
    OVERHEAD = "waiting threads and small operations"


@dataclass(frozen=True)
class Timing:
    tokens: int
    by_limit: dict[Limit, float]  # seconds, each put down to the limit that bound it

    @property
    def seconds(self) -> float:
        return sum(self.by_limit.values())

    @property
    def tps(self) -> float:
        return self.tokens / self.seconds

    @property
    def limit(self) -> Limit:
        return max(self.by_limit, key=self.by_limit.__getitem__)


@dataclass(frozen=True)
class Setup:
    """A model on a machine, in a scenario."""

    workload: Workload
    machine: Machine
    scenario: Scenario
    flash: bool = True  # llama.cpp's default; False is -fa off

    @property
    def detailed(self) -> bool:
        """Both the model and the cores are known, so there is more to say than the ceiling."""
        return self.workload.multiply_adds > 0 and self.machine.knows_cores

    @property
    def phases(self) -> tuple[Phase, ...]:
        """Those that it has, and so the only ones to show."""
        return PHASES if self.workload.replies else ("prefill",)

    @property
    def threads(self) -> int:
        return min(self.scenario.threads or self.machine.cores, self.machine.all_cores)

    def cache_bytes(self, step: Step) -> float:
        """Read from the caches and the state in a step."""
        return self._sequence_bytes(step.cells) * step.sequences

    def stored_cache_bytes(self, context: int) -> float:
        return self._sequence_bytes(lambda cache: cache.cells(context)) * self.scenario.batch

    def _sequence_bytes(self, cells: Callable[[Cache], float]) -> float:
        memory = self.workload.memory
        cached = sum(count * self.scenario.cell_bytes(cache) * cells(cache) for cache, count in memory.caches.items())
        return cached + memory.state * _STATE_BYTES

    def bytes_read(self, step: Step) -> float:
        readings = ((self._head_reading(kind, step), totals) for kind, totals in self.workload.groups.items())
        saved = sum(totals.size * (1 - reading.share) for reading, totals in readings if reading)
        return self.workload.weight_bytes(step.tokens) - saved + self.cache_bytes(step)

    def multiply_adds(self, step: Step) -> float:
        """With weights; attention's are not counted."""
        return sum(
            totals.weights * kind.multiplied * (step.outputs if kind.final else step.tokens)
            for kind, totals in self.workload.groups.items()
        )

    def peak_multiply_adds(self) -> float:
        """A second, by the fastest kernel that the model could use."""
        kinds = [kind for kind in self.workload.groups if kind.multiplied]
        kernels = (self.machine.kernel(kind, case) for kind in kinds for case in CASES)
        cycles = min(kernel.cycles(MICRO_BATCH, self.scenario.fast) for kernel in kernels) / MICRO_BATCH
        return self.machine.hertz * self.machine.big_core_equivalents(self.threads) / cycles

    def ceiling(self, step: Step) -> Timing:
        """If only the memory bus took any time."""
        return Timing(step.tokens, {Limit.BUS: max(self.bytes_read(step), 1) / self.machine.bandwidth})

    def time(self, step: Step, case: Case) -> Timing:
        """The forecast, or the ceiling where there is too little to go on."""
        if not self.detailed:
            return self.ceiling(step)
        by_limit: defaultdict[Limit, float] = defaultdict(float)
        for kind in self.workload.groups:
            limit, seconds = self._weights(kind, step, case)
            by_limit[limit] += seconds
        limit, seconds = self._attention(step, case)
        by_limit[limit if limit is Limit.BUS else Limit.ATTENTION] += seconds
        by_limit[Limit.OVERHEAD] += self._overhead(step)
        return Timing(step.tokens, dict(by_limit))

    def decode(self, case: Case = "layoutc") -> Timing:
        return self.time(Step.decode(self.scenario), case)

    def prefill(self, case: Case = "layoutc") -> Timing:
        return self.time(Step.prefill(self.scenario), case)

    def reply_seconds(self, case: Case = "layoutc") -> float:
        """From the prompt's arrival to the answer's last token, for a whole batch of them."""
        scenario = self.scenario
        reading = scenario.batch * scenario.prompt / self.prefill(case).tps
        written = scenario.answer if self.workload.replies else 0
        return reading + written * self.time(Step.answering(scenario), case).seconds

    @property
    def needed_bytes(self) -> float:
        """In every case: the system can drop the mapped pages of a tensor that llama.cpp has repacked."""
        held = self.workload.size - self.workload.on_disk
        return held + self.stored_cache_bytes(self.scenario.longest) + constants.PROGRAM_BYTES

    @property
    def fits(self) -> bool | None:
        ram = self.machine.device.ram
        return None if ram is None else self.needed_bytes <= ram * 1e9

    def memory_bytes(self, case: Case) -> float:
        """Resident at the peak. Repacking keeps its copy beside the mapped file."""
        return self.needed_bytes + (self._repacked_bytes(case) if self.detailed else 0)

    def load_seconds(self, case: Case) -> float:
        """With the file in the page cache."""
        mapped = self.workload.size - self.workload.on_disk
        cycles = mapped * constants.MAP_CYCLES + self._repacked_bytes(case) * constants.REPACK_CYCLES
        return cycles / self.machine.hertz

    @property
    def interleaving_seconds(self) -> float:
        """What a plain file adds to a start, unless it is left alone."""
        size = sum(totals.size for kind, totals in self.workload.groups.items() if kind.layout and not kind.is_floats)
        return size * constants.INTERLEAVE_CYCLES / self.machine.hertz / self.machine.big_core_equivalents(self.threads)

    def _is_mapped(self, case: Case) -> bool:
        return case == "layoutc" and self.scenario.mapped

    def _repacked_bytes(self, case: Case) -> int:
        groups = () if self._is_mapped(case) else self.workload.groups.items()
        return sum(totals.size for kind, totals in groups if self.machine.kernel(kind, case).repacked)

    def _head_reading(self, kind: Kind, step: Step) -> HeadReading | None:
        is_wanted = self.scenario.fast_head and self.detailed
        return head_reading(self.workload, kind, step.tokens, self.machine.device.target) if is_wanted else None

    def _weights(self, kind: Kind, step: Step, case: Case) -> tuple[Limit, float]:
        totals = self.workload.groups[kind]
        tokens = step.outputs if kind.final else step.tokens
        read = kind.read(tokens)
        multiplied = kind.multiplied
        if not multiplied:
            return Limit.BUS, totals.size * read / self.machine.bandwidth
        tokens_per_matrix = max(tokens * multiplied / read, 1)
        mapped = self._is_mapped(case)
        kernel = self.machine.mapped_kernel(kind, tokens_per_matrix) if mapped else self.machine.kernel(kind, case)
        cycles = totals.weights * read * kernel.cycles(tokens_per_matrix, self.scenario.fast)
        if case == "layoutc" and (reading := self._head_reading(kind, step)):
            kernel = self.machine.kernel(replace(kind, layout=reading.coarse), case)
            cycles, read = cycles * reading.finished + totals.weights * kernel.cycles(tokens), reading.share
        cycles += totals.inputs * tokens * kernel.cost.quantize
        if kernel.by_row and tokens_per_matrix < _FEW_TOKENS:
            short_rows = max(totals.outputs - totals.weights * multiplied / _TABLE_K, 0)
            cycles += short_rows * tokens * constants.ROW_CYCLES
        return self._stream(totals.size * read, cycles / self.machine.big_core_equivalents(self.threads), kernel.stall)

    def _attention(self, step: Step, case: Case) -> tuple[Limit, float]:
        ours = case == "layoutc" and self.workload.is_interleaved
        path: Path = "ours" if ours else "flash" if self.flash else "matmuls"
        cycles = self._recurrence_cycles(step, ours) + sum(
            count * step.cells(cache) * attention_cycles(cache, step, path, self.machine, self.scenario)
            for cache, count in self.workload.memory.caches.items()
        )
        stall = self.machine.own_stall if ours else self.machine.peer_stall
        written = self.workload.memory.state * _STATE_BYTES * step.sequences
        return self._stream(self.cache_bytes(step) + written, self._evenly(cycles), stall)

    def _recurrence_cycles(self, step: Step, ours: bool) -> float:
        """A sequence's first token pays for fetching and storing the state."""
        table = constants.OUR_STATE_CYCLES if ours else constants.PEER_STATE_CYCLES
        cycles = 0.0
        for rule, values in self.workload.memory.states.items():
            in_a_batch, alone = table[rule]
            cycles += values * (step.sequences * alone + (step.tokens - step.sequences) * in_a_batch)
        return cycles

    def _overhead(self, step: Step) -> float:
        groups = [(kind, totals) for kind, totals in self.workload.groups.items() if kind.use is not Use.UNUSED]
        outputs = sum(totals.outputs for kind, totals in groups if kind.use in (Use.MATMUL, Use.EXPERTS))
        outputs += sum(totals.weights * kind.passes for kind, totals in groups if kind.use is Use.ELEMENTWISE)
        elementwise = self._evenly(outputs * step.tokens * constants.ELEMENTWISE_CYCLES) / self.machine.hertz
        barrier = self.machine.barrier * sqrt(self.threads) / self.machine.slowest_core(self.threads)
        return elementwise + barrier * sum(totals.tensors for _, totals in groups)

    def _evenly(self, cycles: float) -> float:
        """The slowest thread's share of some float work."""
        return cycles * self.machine.float_slowness / (self.threads * self.machine.slowest_core(self.threads))

    def _stream(self, size: float, cycles_per_core: float, stall: float) -> tuple[Limit, float]:
        """Each core reads and computes, with some overlap; together they cannot outrun the bus."""
        machine = self.machine
        size /= constants.MAPPED_SHARE if machine.calibration else 1
        computing = cycles_per_core / machine.hertz * (1 + machine.constants.imbalance * (self.threads - 1))
        reading = size / (machine.core_bandwidth * machine.big_core_equivalents(self.threads))
        cores = max(computing, reading) + stall * min(computing, reading)
        bus = size / machine.bandwidth
        limit = Limit.BUS if bus >= cores else Limit.ARITHMETIC if computing > reading else Limit.CORE_READS
        if not machine.can_fill_bus:
            return limit, max(bus, cores)
        # Reads queue as the bus fills, so the two limits meet in a curve.
        knee = machine.constants.knee
        return limit, (bus**knee + cores**knee) ** (1 / knee)
