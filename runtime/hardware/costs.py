"""What a matmul costs on each core: llama.cpp's kernels and ours, measured the same way.

`python -m benchmarks.costs` regenerates costs.json.
"""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from layoutc.compiler.targets import target_named
from layoutc.errors import LayoutcError, printable

if TYPE_CHECKING:
    from layoutc.compiler.model import Layout

TABLE = Path(__file__).with_name("costs.json")

# The cores that the cycle model knows, by LLVM's names, each with the best target that it runs.
MODELLED_CORES = {
    "cortex-a72": "neon",
    "cortex-a55": "neon-dotprod",
    "neoverse-n1": "neon-dotprod",
    "neoverse-n2": "neon-i8mm",
    "neoverse-v1": "neon-i8mm",
    "neoverse-v2": "neon-i8mm",
}
TIMED_CORES = {"x86-avx2": "avx2", "x86-avx512-vnni": "avx512-vnni"}
CORE_NAMES = (*MODELLED_CORES, *TIMED_CORES)

_CYCLES_PER_OPERATION = 0.5  # two vector pipes; used only where no layout of the target was measured


@dataclass(frozen=True)
class Cost:
    """Cycles of one core, with the weights in cache."""

    gemv: float  # per weight, for one token
    gemm: float  # per multiply-add, for 32 tokens
    quantize: float  # per activation
    estimated: bool = False  # scaled from operation counts, not measured


@dataclass(frozen=True)
class Core:
    name: str
    target: str
    modelled: bool  # False: timed on real hardware
    method: str
    ghz: float | None  # of a timed core, in the run that gave its costs
    dot_peak: float | None  # likewise, in multiply-adds per cycle
    _entry: Mapping[str, Any]
    _borrowed: bool = False  # its layouts were measured on a lesser target, which this one at least matches

    def plain(self, type_name: str) -> Cost | None:
        """llama.cpp without repacking; None for a type that was not measured."""
        return _cost(self._entry["plain"].get(type_name))

    def repacked(self, type_name: str) -> Cost | None:
        """llama.cpp after repacking at load; None where it does not repack the type."""
        return _cost(self._entry["repacked"].get(type_name))

    def layout(self, layout: "Layout") -> Cost:
        """Our kernel: as measured if the table has this very layout, else estimated."""
        from layoutc.compiler.canonical import digest

        measured = _cost(self._entry["layouts"].get(digest(layout)))
        return replace(measured, estimated=self._borrowed) if measured else self._estimate(layout)

    def _estimate(self, layout: "Layout") -> Cost:
        """Counts the kernel's operations, at the cycles per operation of its nearest measured relatives."""
        measured = list(self._entry["layouts"].values())
        peers = [row for row in measured if row["format"] == layout.format.name] or measured
        operations = operations_per_multiply_add(layout, self.target)

        def scaled(kernel: str) -> float:
            rates = [row[kernel] / row["operations"][kernel] for row in peers if row["operations"][kernel]]
            return operations[kernel] * float(median(rates or [_CYCLES_PER_OPERATION]))

        quantize = median(row["quantize"] for row in peers or self._entry["plain"].values())
        return Cost(scaled("gemv"), scaled("gemm"), quantize, estimated=True)


@functools.cache
def operations_per_multiply_add(layout: "Layout", target: str) -> dict[str, float]:
    from layoutc.compiler.generate import generate
    from layoutc.compiler.vector.describe import MULTIPLY_ADDS

    operations = generate(layout, target).operations
    return {kernel: sum(counts.values()) / MULTIPLY_ADDS for kernel, counts in operations.items()}


def core_named(name: str, target: str | None = None) -> Core:
    """A core running `target`, by default its best.

    For a target that was not measured on it, llama.cpp's costs are those of its best, and ours are estimates.
    """
    if name not in CORE_NAMES:
        raise LayoutcError(f"no kernel costs for a core '{printable(name)}': choose one of {', '.join(CORE_NAMES)}")
    best = (MODELLED_CORES | TIMED_CORES)[name]
    target = target or best
    entry = _table().get(f"{name}/{target}")
    borrowed = entry is None and target_named(target).core == name and target_named(target).isa is not None
    if entry is None:
        entry = _table()[f"{name}/{best}"] | ({} if borrowed else {"layouts": {}})
    modelled = name in MODELLED_CORES
    return Core(name, target, modelled, entry["method"], entry.get("ghz"), entry.get("dot_peak"), entry, borrowed)


def core_for_target(target: str) -> Core:
    """The core that stands in for a CPU of which only the target is known."""
    return core_named(target_named(target).core, target)


@functools.cache
def _table() -> dict[str, Any]:
    table: dict[str, Any] = json.loads(TABLE.read_text())
    return table


def _cost(row: Mapping[str, Any] | None) -> Cost | None:
    return Cost(row["gemv"], row["gemm"], row["quantize"]) if row else None
