"""Generated attention as cached objects and libraries. A hit in the cache generates nothing."""

from dataclasses import dataclass
from pathlib import Path

from layoutc.compiler.attention.cache_types import CacheTypes
from layoutc.compiler.targets import ATTENTION_TARGETS
from layoutc.runtime.building import compiled
from layoutc.runtime.cache import package_version
from layoutc.runtime.toolchain import Compiler


@dataclass(frozen=True)
class AttentionObject:
    types: CacheTypes
    target: str  # one of ATTENTION_TARGETS

    @property
    def symbol(self) -> str:
        return f"lc_{self.target.replace('-', '_')}_attention_{self.types.key}_{self.types.value}"

    @property
    def architecture(self) -> str | None:
        return ATTENTION_TARGETS[self.target].architecture

    @property
    def flags(self) -> tuple[str, ...]:
        return ATTENTION_TARGETS[self.target].flags

    def source(self) -> str:
        from layoutc.compiler.attention.generate import generate_attention

        return generate_attention(self.types, self.target, self.symbol).source

    def compile(self, compiler: Compiler) -> Path:
        return self._built(compiler, "-c", ".o")

    def library(self, compiler: Compiler) -> Path:
        return self._built(compiler, "-shared", ".so")

    def _built(self, compiler: Compiler, kind: str, suffix: str) -> Path:
        return compiled((self.symbol, package_version()), self.source, compiler, [*self.flags, kind], suffix)
