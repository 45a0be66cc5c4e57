"""Which kernel the bridge takes for plain weights of a built-in format. Its C knows formats by name alone."""

from dataclasses import dataclass

from layoutc.compiler.language.builtin import source_layout
from layoutc.runtime.hardware.defaults import default_layout, fewest_mapped_tokens, pays_at_load
from layoutc.runtime.objects import MatmulObject

MAPPED = "mapped"
WAYS = ("interleaved", MAPPED)  # as c/registry/formats.c spells them
_NEVER = 2**31 - 1  # tokens


@dataclass(frozen=True)
class Choice:
    way: str
    format: str
    target: str
    fast: bool = True

    @property
    def kernel(self) -> MatmulObject:
        source = source_layout(self.format)
        return MatmulObject(
            source if self.way == MAPPED else default_layout(source, self.target), self.target, self.fast
        )

    @property
    def symbol(self) -> str:
        return f"lc_{self.target.replace('-', '_')}_{self.way}_{self.format}"

    @property
    def fewest_tokens(self) -> int:
        source = source_layout(self.format)
        if self.way == MAPPED:
            return fewest_mapped_tokens(source, self.target)
        return 1 if pays_at_load(source, self.target) else _NEVER

    def definition(self) -> str:
        """C that needs registry/registry.h, and the kernel's declaration."""
        descriptor = f'{{LAYOUTC_KERNEL_ABI, "{self.way}", "{self.format}", "{self.target}"}}'
        fields = f"{descriptor}, &{self.kernel.symbol}, {self.fewest_tokens}"
        return f"static const struct lc_choice {self.symbol} = {{{fields}}};"
