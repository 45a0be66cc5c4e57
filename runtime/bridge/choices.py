"""Which kernel the bridge takes for plain weights of a built-in format. Its C knows formats by name alone."""

from dataclasses import dataclass

from layoutc.compiler.language.builtin import source_layout
from layoutc.compiler.planes import coarse_layout, variance_layout
from layoutc.runtime.hardware.defaults import (
    default_layout,
    fewest_mapped_tokens,
    head_layout,
    most_against_narrow_sums,
    reason_to_stay_plain,
)
from layoutc.runtime.objects import MatmulObject

MAPPED = "mapped"
WAYS = ("interleaved", MAPPED)  # as c/registry/formats.c spells them
HEAD_WAYS = ("planes", "coarse", "variance")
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
        if self.way in WAYS:
            layout = source if self.way == MAPPED else default_layout(source, self.target)
            return MatmulObject(layout, self.target, self.fast)
        planes = head_layout(source, self.target)
        if self.way == "planes":
            return MatmulObject(planes, self.target, self.fast)
        return MatmulObject((coarse_layout if self.way == "coarse" else variance_layout)(planes), self.target, False)

    @property
    def symbol(self) -> str:
        return f"lc_{self.target.replace('-', '_')}_{self.way}_{self.format}"

    @property
    def fewest_tokens(self) -> int:
        source = source_layout(self.format)
        if self.way == MAPPED:
            return fewest_mapped_tokens(source, self.target)
        return _NEVER if self.way in WAYS and reason_to_stay_plain(source, self.target) else 1

    @property
    def most_against_narrow_sums(self) -> int:
        most = most_against_narrow_sums(source_layout(self.format), self.target)
        return _NEVER if most is None else most
