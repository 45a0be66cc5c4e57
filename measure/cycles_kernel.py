"""Runs a generated kernel under the Arm cycle model."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from layoutc.compiler.model import Layout
from layoutc.compiler.schedule import Schedule
from layoutc.measure import cycles
from layoutc.runtime.building import kernel_object, static_program
from layoutc.runtime.hardware.costs import Cost
from layoutc.runtime.toolchain import Compiler, NoCompilerError, working_compilers

FAMILIES = ("clang", "gcc")
_HERE = Path(__file__).parent
_HEADERS = sorted(_HERE.glob("cycles*.h"))


@dataclass(frozen=True)
class Work:
    function: Literal["matmul", "quantize"]
    tokens: int
    rows: int = 16
    k: int = 2048

    @property
    def arguments(self) -> tuple[str, ...]:
        return self.function, str(self.rows), str(self.tokens), str(self.k)

    @property
    def size(self) -> int:
        """Multiply-adds, or activations quantised."""
        return self.tokens * self.k * (self.rows if self.function == "matmul" else 1)


# The standard work, on which all modelled figures compare.
GEMV, GEMM, QUANTIZE = Work("matmul", 1), Work("matmul", 32), Work("quantize", 8)


@dataclass(frozen=True)
class KernelModel:
    layout: Layout
    target: str
    compiler: Compiler
    schedule: Schedule | None = None
    fast: bool = False

    def run(self, work: Work, cores: Sequence[str] = ()) -> cycles.Modelled:
        return cycles.model(self._program, self.fitted(work).arguments, cores)

    def fitted(self, work: Work) -> Work:
        """`work`, grown to hold a whole tile where it has to."""
        rows, k = max(work.rows, self.layout.rows), max(work.k, self.layout.format.block_size)
        return Work(work.function, work.tokens, rows, k)

    def unit_cycles(self, work: Work, cores: Sequence[str]) -> dict[str, float]:
        return {core: total / self.fitted(work).size for core, total in self.run(work, cores).cycles.items()}

    def costs(self, cores: Sequence[str]) -> dict[str, Cost]:
        gemv, gemm, quantize = (self.unit_cycles(work, cores) for work in (GEMV, GEMM, QUANTIZE))
        return {core: Cost(gemv[core], gemm[core], quantize[core]) for core in cores}

    @functools.cached_property
    def _program(self) -> Path:
        kernel = kernel_object(self.layout, self.target, self.compiler, "traced_", self.schedule, self.fast)
        flags = ["-O2", f"-DKERNEL=traced_{self.layout.name}_kernel"]
        return link(self.compiler, _HERE / "cycles_kernel.c", [kernel], flags)


@functools.cache
def arm_compiler(family: str) -> Compiler:
    """The newest clang or gcc that builds for AArch64."""
    found = next((each for each in working_compilers("aarch64") if family in Path(each.command[0]).name), None)
    if found is None:
        packages = "gcc-aarch64-linux-gnu" if family == "gcc" else "clang and gcc-aarch64-linux-gnu"
        raise NoCompilerError(f"no {family} that builds for aarch64 was found: install {packages}")
    return found


def link(compiler: Compiler, harness: Path, objects: Sequence[Path], flags: Sequence[str]) -> Path:
    """A static program for the model to trace. `harness` includes cycles.h."""
    return static_program(compiler, harness, objects, flags, _HEADERS)
