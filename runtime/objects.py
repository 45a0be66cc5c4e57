"""Each kind of generated kernel, as C and as a cached object file. A hit in the cache generates nothing."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from layoutc.compiler.attention.cache_types import CacheTypes
from layoutc.compiler.canonical import digest
from layoutc.compiler.model import Layout
from layoutc.compiler.targets import FLOAT_TARGETS, target_named
from layoutc.runtime.building import compiled, kernel_text
from layoutc.runtime.cache import kernels_version
from layoutc.runtime.schedules import schedule_for
from layoutc.runtime.toolchain import Compiler


class KernelObject(ABC):
    """It defines `symbol`, a `struct c_type` that starts with a descriptor."""

    target: str

    @property
    @abstractmethod
    def c_type(self) -> str: ...

    @property
    @abstractmethod
    def symbol(self) -> str: ...

    @abstractmethod
    def source(self) -> str: ...

    @property
    def architecture(self) -> str | None:
        return FLOAT_TARGETS[self.target].architecture

    @property
    def flags(self) -> tuple[str, ...]:
        return FLOAT_TARGETS[self.target].flags

    def warnings(self) -> Sequence[str]:
        return ()

    def compile(self, compiler: Compiler) -> Path:
        return self._built(compiler, "-c", ".o")

    def library(self, compiler: Compiler) -> Path:
        return self._built(compiler, "-shared", ".so")

    def _built(self, compiler: Compiler, kind: str, suffix: str) -> Path:
        key = self.symbol, self._variant, kernels_version()
        return compiled(key, self.source, compiler, [*self.flags, kind], suffix)

    @property
    def _variant(self) -> object:
        """Whatever changes its C, but not its symbol."""
        return None

    @property
    def _stem(self) -> str:
        return f"lc_{self.target.replace('-', '_')}"


@dataclass(frozen=True)
class MatmulObject(KernelObject):
    c_type = "layoutc_kernel"
    layout: Layout
    target: str
    fast: bool = True  # a library cannot know whether LAYOUTC_FAST will be set

    def __str__(self) -> str:
        return f"{self.layout.name} for {self.target}{' with --fast' if self.fast else ''}"

    @property
    def symbol(self) -> str:
        return f"{self._prefix}{self.layout.name}_kernel"

    @property
    def architecture(self) -> str | None:
        return target_named(self.target).architecture

    @property
    def flags(self) -> tuple[str, ...]:
        return target_named(self.target).flags

    def source(self) -> str:
        return f"#define LAYOUTC_PREFIX {self._prefix}\n{kernel_text(self.layout, self.target, fast=self.fast).source}"

    def warnings(self) -> Sequence[str]:
        return kernel_text(self.layout, self.target, fast=self.fast).warnings

    @property
    def _variant(self) -> object:
        return digest(self.layout), self.fast, schedule_for(self.layout, self.target)

    @property
    def _prefix(self) -> str:
        """Names do not tell layouts apart."""
        return f"{self._stem}_{digest(self.layout)[:12]}_"


@dataclass(frozen=True)
class AttentionObject(KernelObject):
    c_type = "layoutc_attention"
    types: CacheTypes
    target: str

    def __str__(self) -> str:
        return f"{self.types} attention for {self.target}"

    @property
    def symbol(self) -> str:
        return f"{self._stem}_attention_{self.types.key}_{self.types.value}"

    def source(self) -> str:
        from layoutc.compiler.attention.generate import generate_attention

        return generate_attention(self.types, self.target, self.symbol).source


@dataclass(frozen=True)
class OperatorObject(KernelObject):
    name: str
    target: str

    @property
    def c_type(self) -> str:
        return f"layoutc_{self.name}"

    def __str__(self) -> str:
        return f"the operator {self.name} for {self.target}"

    @property
    def symbol(self) -> str:
        return f"{self._stem}_{self.name}"

    @property
    def flags(self) -> tuple[str, ...]:
        from layoutc.compiler.operators.generate import operator_flags

        return operator_flags(self.target)

    def source(self) -> str:
        from layoutc.compiler.operators.generate import generate_operator

        return generate_operator(self.name, self.target, self.symbol)
