"""One record for each instruction set."""

from layoutc.compiler.schedule import Schedule
from layoutc.compiler.targets.neon import NEON, NEON_DOTPROD, NEON_I8MM
from layoutc.compiler.targets.target import Target
from layoutc.compiler.targets.x86 import AVX2, AVX512_VNNI, AVX_VNNI
from layoutc.errors import LayoutcError

__all__ = ["TARGET_NAMES", "Target", "target_named"]

_PORTABLE = Target("portable", None, (), (), rows=4, schedule=Schedule(1, 1, 1, 0, 0), core="cortex-a72", isa=None)
_TARGETS = {each.name: each for each in (NEON_I8MM, NEON_DOTPROD, NEON, AVX512_VNNI, AVX_VNNI, AVX2, _PORTABLE)}

TARGET_NAMES = tuple(_TARGETS)  # the best first


def target_named(name: str) -> Target:
    if name not in _TARGETS:
        raise LayoutcError(f"there is no target {name!r}; choose from {', '.join(TARGET_NAMES)}")
    return _TARGETS[name]
