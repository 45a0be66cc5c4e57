"""One record for each instruction set."""

from layoutc.compiler.targets.neon import NEON, NEON_DOTPROD, NEON_I8MM
from layoutc.compiler.targets.portable import PORTABLE
from layoutc.compiler.targets.target import FloatTarget, Target
from layoutc.compiler.targets.x86 import AVX2, AVX512_VNNI, AVX_VNNI
from layoutc.errors import LayoutcError

__all__ = ["EXTENSIONS", "FLOAT_TARGETS", "TARGET_NAMES", "FloatTarget", "Target", "target_named"]

_TARGETS = {each.name: each for each in (NEON_I8MM, NEON_DOTPROD, NEON, AVX512_VNNI, AVX_VNNI, AVX2, PORTABLE)}

TARGET_NAMES = tuple(_TARGETS)  # the best first
EXTENSIONS = {each.extension.name: each.extension for each in _TARGETS.values() if each.extension}
FLOAT_TARGETS = {each.name: each for target in _TARGETS.values() for each in target.float_targets}


def target_named(name: str) -> Target:
    if name in EXTENSIONS:
        return EXTENSIONS[name]
    if name not in _TARGETS:
        raise LayoutcError(f"there is no target {name!r}; choose from {', '.join(TARGET_NAMES)}")
    return _TARGETS[name]
