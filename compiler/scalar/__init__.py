"""Plain C11 for any layout, derived from its address tables: repacking, row look-ups and the portable target."""

from layoutc.compiler.scalar.decode import emit_dequantize
from layoutc.compiler.scalar.repack import emit_repack
from layoutc.compiler.scalar.text import HELPERS

__all__ = ["HELPERS", "emit_dequantize", "emit_repack"]
