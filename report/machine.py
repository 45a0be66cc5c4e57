"""A device as the gain model sees it: what its cores charge for each kernel, and what its memory delivers."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from layoutc.compiler.language.builtin import source_layout
from layoutc.compiler.targets import target_named
from layoutc.compiler.vector.nest import FEWEST_ROUNDED
from layoutc.errors import LayoutcError
from layoutc.report.constants import HOST_BARRIER, ROUNDED_MODELLED, ROUNDED_TIMED, X86_STALL, Fitted, fitted
from layoutc.report.uses import Kind, Use
from layoutc.report.workload import TYPES_BY_NAME
from layoutc.runtime.hardware.costs import Core, Cost, core_named
from layoutc.runtime.hardware.defaults import default_layout, fewest_mapped_tokens
from layoutc.runtime.hardware.devices import Device

Case = Literal["plain", "runtime_repack", "layoutc"]
CASES: tuple[Case, ...] = ("plain", "runtime_repack", "layoutc")

_MODELLED_TOKENS, _TIMED_TOKENS = 32, 256  # at which the cost table measures gemm
_FLOAT_RATE = {"cortex-a55": 4, "cortex-a72": 4, "neoverse-n1": 8, "neoverse-n2": 8}  # f32 multiply-adds a cycle
_WIDE_FLOAT_RATE = 16  # of every other core
_DOT_RATE = {"neoverse-v1": 4, "neoverse-v2": 4}  # SDOT or SMMLA a cycle, in the cycle model
_USUAL_DOT_RATE = 2
_SDOT, _SMMLA = 16, 32  # multiply-adds
_QUANTISED_STAND_IN = "Q3_K"  # for a type with no measured cost: like most of those, it is slow to unpack
_FLOAT_STAND_IN = "F16"
_NEVER_ROUNDED = "F32"
TYPICAL_TYPE = "Q4_K"
_CLEARLY_MORE = 1.25
_USUAL_CORE_BANDWIDTH = 15.0  # GB/s, for a device file that gives none


@dataclass(frozen=True)
class PricedKernel:
    cost: Cost
    stall: float
    gemm_tokens: int
    repacked: bool = False  # by llama.cpp at load
    gemm_from: float = 1  # fewer tokens go through gemv one by one
    by_row: bool = False  # it finishes each row's sum apart, which short rows pay for
    rounded_gemm: float = math.inf  # under --fast

    def cycles(self, tokens: float, fast: bool = False) -> float:
        """Per weight, for all the tokens."""
        gemv, gemm = self.cost.gemv, self.cost.gemm
        if fast and tokens >= FEWEST_ROUNDED:
            return self.cycles(tokens) * min(self.rounded_gemm / gemm, 1)
        if tokens < self.gemm_from:
            return tokens * gemv
        if self.repacked:  # four tokens at a time, and the rest one by one
            return tokens // 4 * 4 * gemm + tokens % 4 * gemv
        if tokens >= self.gemm_tokens:
            return tokens * gemm
        # The first token pays for unpacking the weights, and the others share it.
        return gemv + (tokens - 1) * (self.gemm_tokens * gemm - gemv) / (self.gemm_tokens - 1)


@dataclass(frozen=True)
class Calibration:
    """What timing one kernel on the host showed."""

    gemv: float  # its cycles over the cost table's
    gemm: float
    stall: float


@dataclass(frozen=True)
class Machine:
    device: Device
    calibration: Calibration | None = None
    constants: Fitted = field(default_factory=fitted)
    notes: tuple[str, ...] = ()
    tiles_plain_rows: bool = True  # as llama.cpp has since April 2024; some published runs are older
    _kernels: dict[tuple[Kind, Case], PricedKernel] = field(default_factory=dict, init=False, compare=False)

    @property
    def knows_cores(self) -> bool:
        return None not in (self.device.core, self.device.cores, self.device.ghz)

    @property
    def cores(self) -> int:
        return self.device.cores or 1

    @property
    def all_cores(self) -> int:
        return self.cores + self.device.little_cores

    @property
    def hertz(self) -> float:
        return (self.device.ghz or math.nan) * 1e9

    @property
    def bandwidth(self) -> float:
        """Bytes a second."""
        return (self.device.bandwidth or math.nan) * 1e9

    @property
    def core_bandwidth(self) -> float:
        return min((self.device.core_bandwidth or _USUAL_CORE_BANDWIDTH) * 1e9, self.bandwidth)

    @property
    def can_fill_bus(self) -> bool:
        """If not, as in a small virtual machine, the bandwidth is only the sum of the cores' own."""
        return self.core_bandwidth * self.cores > _CLEARLY_MORE * self.bandwidth

    @cached_property
    def core(self) -> Core:
        return core_named(str(self.device.core), self.device.target)

    @cached_property
    def peer_core(self) -> Core:
        """llama.cpp chooses its kernels by feature flags."""
        if self.device.smmla_per_cycle:
            return core_named(self.core.name, "neon-i8mm")
        return self.core

    @property
    def is_modelled(self) -> bool:
        """No kernel was timed on such a CPU."""
        return self.core.modelled and not self.calibration

    @property
    def float_slowness(self) -> float:
        return _WIDE_FLOAT_RATE / _FLOAT_RATE.get(self.core.name, _WIDE_FLOAT_RATE)

    @property
    def barrier(self) -> float:
        return HOST_BARRIER if self.calibration else self.constants.barrier

    @property
    def serves_plain(self) -> bool:
        return target_named(self.device.target).serves_plain

    @property
    def has_byte_dots(self) -> bool:
        isa = target_named(self.device.target).isa
        return isa is not None and isa.has_byte_dots

    @property
    def own_stall(self) -> float:
        return self.calibration.stall if self.calibration else self.constants.stall

    @property
    def peer_stall(self) -> float:
        return self.constants.stall if self.core.modelled else X86_STALL

    def big_core_equivalents(self, threads: int) -> float:
        """For work that is handed out in chunks."""
        return min(threads, self.cores) + max(threads - self.cores, 0) * self.device.little_speed

    def slowest_core(self, threads: int) -> float:
        """Work that is split evenly, and every barrier, waits for it."""
        return self.device.little_speed if threads > self.cores else 1.0

    def kernel(self, kind: Kind, case: Case) -> PricedKernel:
        if (kind, case) not in self._kernels:
            self._kernels[kind, case] = self._choose(kind, case)
        return self._kernels[kind, case]

    def mapped_kernel(self, kind: Kind, tokens: float) -> PricedKernel:
        """For weights that stay in their source order."""
        if kind.layout and self.serves_plain:
            source = source_layout(kind.type)
            if tokens >= fewest_mapped_tokens(source, self.device.target):
                return self.kernel(replace(kind, layout=source), "layoutc")
        return self.kernel(kind, "plain")

    def _choose(self, kind: Kind, case: Case) -> PricedKernel:
        tokens = _MODELLED_TOKENS if self.core.modelled else _TIMED_TOKENS
        if case == "layoutc" and kind.layout:
            cost = self._real(self.core.layout(kind.layout), self.core)
            rounded_gemm = math.inf if kind.type == _NEVER_ROUNDED else self._rounded_gemm
            return PricedKernel(cost, self.own_stall, tokens, rounded_gemm=rounded_gemm)
        peer = self.peer_core
        # llama.cpp multiplies experts a token at a time, except in its tiled x86 path for K and IQ types.
        gemm_from = math.inf if kind.use is Use.EXPERTS else 1
        # Under `layoutc run` it still repacks what stayed plain.
        repacked = peer.repacked(kind.type) if case != "plain" and kind.repackable else None
        if not repacked and not peer.modelled and TYPES_BY_NAME[kind.type].block_size == 256:
            gemm_from = 8
        if not (repacked or self.tiles_plain_rows):
            gemm_from = math.inf
        cost = repacked or peer.plain(kind.type) or self._unmeasured(kind.type)
        return PricedKernel(self._real(cost, peer), self.peer_stall, tokens, bool(repacked), gemm_from, not repacked)

    @cached_property
    def _rounded_gemm(self) -> float:
        if not self.has_byte_dots:
            return math.inf
        typical = self.core.layout(default_layout(source_layout(TYPICAL_TYPE), self.device.target))
        return self._real(typical, self.core).gemm * (ROUNDED_MODELLED if self.core.modelled else ROUNDED_TIMED)

    def _unmeasured(self, type_name: str) -> Cost:
        floats = None if TYPES_BY_NAME[type_name].is_quantized else self.peer_core.plain(_FLOAT_STAND_IN)
        cost = floats or self.peer_core.plain(_QUANTISED_STAND_IN)
        if cost is None:
            raise LayoutcError(f"the cost table has no llama.cpp kernels for {self.peer_core.name}: reinstall layoutc")
        return replace(cost, estimated=True)

    def _real(self, cost: Cost, core: Core) -> Cost:
        """From the cost table's cycles to this machine's."""
        sdot = self._dot_delay(self.device.sdot_per_cycle) / _SDOT
        smmla = self._dot_delay(self.device.smmla_per_cycle) / _SMMLA if core.target == "neon-i8mm" else sdot
        usual = 1 / self.constants.efficiency if core.modelled else 1.0
        gemv, gemm = (self.calibration.gemv, self.calibration.gemm) if self.calibration else (usual, usual)
        return replace(cost, gemv=(cost.gemv + sdot) * gemv, gemm=(cost.gemm + smmla) * gemm)

    def _dot_delay(self, per_cycle: float | None) -> float:
        """The cycles that such an instruction takes here, beyond what the cycle model gave it."""
        return max(1 / per_cycle - 1 / _DOT_RATE.get(self.core.name, _USUAL_DOT_RATE), 0) if per_cycle else 0
