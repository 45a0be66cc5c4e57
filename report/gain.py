"""The gain model: how long one step of a model takes on a machine, and what the time goes on."""

from collections import defaultdict
from dataclasses import dataclass
from enum import Enum
from math import sqrt

from layoutc.errors import LayoutcError
from layoutc.hardware.devices import MAX_CORES
from layoutc.report import constants
from layoutc.report.machine import CASES, Case, Machine
from layoutc.report.workload import TYPES_BY_NAME, Kind, Use, Workload

KV_TYPES = ("f16", "bf16", "f32", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
MICRO_BATCH = 512  # llama.cpp's default
MAX_BATCH = 4096
_ATTENTION_TILE = 64  # tokens from which attention is tiled
_FEW_TOKENS = 8  # from here, kernels work on tiles
_TABLE_K = 2048  # the cost table already holds the cost of finishing rows this long
_MAX_TOKENS = 1 << 24


class Limit(Enum):
    BUS = "the memory bus"
    CORE_READS = "the cores' read rate"  # the bus has more to give than this many cores can ask for
    ARITHMETIC = "arithmetic"
    ATTENTION = "attention"
    OVERHEAD = "barriers and small operations"


@dataclass(frozen=True)
class Scenario:
    """How the model is run."""

    threads: int | None = None  # None: one for each big core
    context: int = 512  # tokens in each sequence's KV cache while decoding
    prompt: int = 512
    batch: int = 1  # sequences decoded together
    kv_type: str = "f16"

    def __post_init__(self) -> None:
        if self.kv_type not in KV_TYPES:
            raise LayoutcError(f"unknown KV cache type {self.kv_type!r}: choose one of {', '.join(KV_TYPES)}")
        ranges = {"context": (0, _MAX_TOKENS), "prompt": (1, _MAX_TOKENS), "batch": (1, MAX_BATCH)}
        for name, (low, high) in (ranges | {"threads": (1, MAX_CORES)}).items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise LayoutcError(f"{name} must be between {low} and {high:,}, not {value}")

    @property
    def kv_element_bytes(self) -> float:
        kind = TYPES_BY_NAME[self.kv_type.upper()]
        return kind.block_bytes / kind.block_size


@dataclass(frozen=True)
class Step:
    """One pass through the model. Its tokens stand, on average, evenly between two positions."""

    tokens: int
    outputs: int  # tokens whose logits are wanted
    sequences: int
    first: int
    last: int

    @classmethod
    def decode(cls, scenario: Scenario, per_sequence: int = 1) -> "Step":
        tokens = scenario.batch * per_sequence
        return cls(tokens, tokens, scenario.batch, scenario.context, scenario.context)

    @classmethod
    def prefill(cls, scenario: Scenario) -> "Step":
        return cls(min(scenario.prompt, MICRO_BATCH), 1, 1, 0, scenario.prompt)

    def attended(self, window: int | None) -> float:
        """The mean number of positions that a token looks at."""
        if window is None or window >= self.last:
            return (self.first + self.last) / 2
        if window <= self.first:
            return window
        return window - (window - self.first) ** 2 / (2 * (self.last - self.first))


@dataclass(frozen=True)
class Timing:
    tokens: int
    parts: dict[Limit, float]  # seconds, each put down to the limit that bound it

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    @property
    def tps(self) -> float:
        return self.tokens / self.seconds

    @property
    def limit(self) -> Limit:
        return max(self.parts, key=self.parts.__getitem__)


@dataclass(frozen=True)
class Run:
    """A model on a machine, in a scenario."""

    workload: Workload
    machine: Machine
    scenario: Scenario

    @property
    def detailed(self) -> bool:
        """Both the model and the cores are known, so there is more to say than the ceiling."""
        return self.workload.multiply_adds > 0 and self.machine.knows_cores

    @property
    def threads(self) -> int:
        return min(self.scenario.threads or self.machine.cores, self.machine.all_cores)

    def cache_bytes(self, step: Step) -> float:
        """Read from the KV cache in a step."""
        layers = self.workload.attention.items()
        elements = sum(count * layer.cached * step.attended(layer.window) for layer, count in layers)
        return elements * step.sequences * self.scenario.kv_element_bytes

    @property
    def stored_cache_bytes(self) -> float:
        elements = self.workload.cache_elements(self.scenario.context)
        return elements * self.scenario.batch * self.scenario.kv_element_bytes

    def bytes_read(self, step: Step) -> float:
        return self.workload.weight_bytes(step.tokens) + self.cache_bytes(step)

    def multiply_adds(self, step: Step) -> float:
        """With weights; attention's are not counted."""
        return sum(
            totals.weights * self.workload.share_multiplied(kind.use) * (step.outputs if kind.final else step.tokens)
            for kind, totals in self.workload.groups.items()
        )

    def peak_multiply_adds(self) -> float:
        """A second, by the fastest kernel that the model could use."""
        kinds = [kind for kind in self.workload.groups if self.workload.share_multiplied(kind.use)]
        cycles = min(self.machine.kernel(kind, case).cost.gemm for kind in kinds for case in CASES)
        return self.machine.hertz * self.machine.big_core_equivalents(self.threads) / cycles

    def ceiling(self, step: Step) -> Timing:
        """If only the memory bus took any time."""
        return Timing(step.tokens, {Limit.BUS: max(self.bytes_read(step), 1) / self.machine.bandwidth})

    def time(self, step: Step, case: Case) -> Timing:
        """The forecast, or the ceiling where there is too little to go on."""
        if not self.detailed:
            return self.ceiling(step)
        parts: defaultdict[Limit, float] = defaultdict(float)
        for kind in self.workload.groups:
            limit, seconds = self._weights(kind, step, case)
            parts[limit] += seconds
        limit, seconds = self._attention(step)
        parts[limit if limit is Limit.BUS else Limit.ATTENTION] += seconds
        parts[Limit.OVERHEAD] += self._overhead(step)
        return Timing(step.tokens, dict(parts))

    def decode(self, case: Case = "layoutc") -> Timing:
        return self.time(Step.decode(self.scenario), case)

    def prefill(self, case: Case = "layoutc") -> Timing:
        return self.time(Step.prefill(self.scenario), case)

    def memory_bytes(self, case: Case) -> float:
        """Resident at the peak. Repacking keeps its copy beside the mapped file."""
        copy = self._repacked_bytes(case) if self.detailed else 0
        return self.workload.size + copy + self.stored_cache_bytes + constants.PROGRAM_BYTES

    def load_seconds(self, case: Case) -> float:
        """With the file in the page cache."""
        cycles = self.workload.size * constants.MAP_CYCLES + self._repacked_bytes(case) * constants.REPACK_CYCLES
        return cycles / self.machine.hertz

    def _repacked_bytes(self, case: Case) -> int:
        groups = self.workload.groups.items()
        return sum(totals.size for kind, totals in groups if self.machine.kernel(kind, case).repacked)

    def _weights(self, kind: Kind, step: Step, case: Case) -> tuple[Limit, float]:
        totals = self.workload.groups[kind]
        tokens = step.outputs if kind.final else step.tokens
        read = self.workload.share_read(kind.use, tokens)
        multiplied = self.workload.share_multiplied(kind.use)
        if not multiplied:
            return Limit.BUS, totals.size * read / self.machine.bandwidth
        kernel = self.machine.kernel(kind, case)
        tokens_per_matrix = max(tokens * multiplied / read, 1)
        cycles = totals.weights * read * kernel.cycles(tokens_per_matrix)
        cycles += totals.inputs * tokens * kernel.cost.quantize
        if kernel.by_row and tokens_per_matrix < _FEW_TOKENS:
            short_rows = max(totals.outputs - totals.weights * multiplied / _TABLE_K, 0)
            cycles += short_rows * tokens * constants.ROW_CYCLES
        return self._stream(totals.size * read, cycles / self.machine.big_core_equivalents(self.threads), kernel.stall)

    def _attention(self, step: Step) -> tuple[Limit, float]:
        layers = self.workload.attention.items()
        work = step.tokens * sum(count * layer.multiply_adds * step.attended(layer.window) for layer, count in layers)
        tiled = step.tokens >= _ATTENTION_TILE * step.sequences
        cycles = work * (constants.TILED_ATTENTION_CYCLES if tiled else constants.ATTENTION_CYCLES)
        return self._stream(self.cache_bytes(step), self._evenly(cycles), self.machine.peer_stall)

    def _overhead(self, step: Step) -> float:
        groups = [(kind, totals) for kind, totals in self.workload.groups.items() if kind.use is not Use.UNUSED]
        outputs = sum(totals.outputs for kind, totals in groups if kind.use in (Use.MATMUL, Use.EXPERTS))
        outputs += sum(totals.weights for kind, totals in groups if kind.use is Use.ELEMENTWISE)
        elementwise = self._evenly(outputs * step.tokens * constants.ELEMENTWISE_CYCLES) / self.machine.hertz
        barrier = self.machine.barrier * sqrt(self.threads) / self.machine.slowest_core(self.threads)
        return elementwise + barrier * sum(totals.tensors for _, totals in groups)

    def _evenly(self, cycles: float) -> float:
        """The slowest thread's part of some float work."""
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
        return limit, (bus**constants.KNEE + cores**constants.KNEE) ** (1 / constants.KNEE)
