"""Tensors and their GGUF types."""

from dataclasses import dataclass
from math import prod

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from layoutc.compiler.model import Format, Layout


@dataclass(frozen=True)
class TensorType:
    id: int
    name: str
    block_size: int
    block_bytes: int

    @property
    def is_quantized(self) -> bool:
        return self.block_size > 1

    def has_blocks_of(self, format: Format) -> bool:
        """To GGUF, each float is a block."""
        count = format.block_size if format.is_floats else 1
        return (count * self.block_size, count * self.block_bytes) == (format.block_size, format.block_bytes)


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # in GGUF order: k, rows, experts
    type: TensorType  # the source type, even if the tensor is interleaved
    layout: Layout | None = None

    @property
    def k(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def rows(self) -> int:
        """Of one matrix: a tile never spans two experts."""
        return self.shape[1] if len(self.shape) > 1 else 1

    @property
    def last_rows(self) -> int:
        """Of each matrix: those that fill no tile, and so stay in source order."""
        return self.rows % self.layout.rows if self.layout else 0

    @property
    def row_bytes(self) -> int:
        return self.k // self.type.block_size * self.type.block_bytes

    @property
    def size(self) -> int:
        return self.row_bytes * prod(self.shape[1:])


# Newer than the gguf package. Forks have used these ids too, so the size must fit exactly before we believe them.
RECENT_TYPES = {42: TensorType(42, "Q2_0", 64, 18), 43: TensorType(43, "F8_E4M3", 1, 1)}

_BLOCKS = GGML_QUANT_SIZES | {GGMLQuantizationType.Q8_1: (32, 36)}  # the package's 40 bytes disagree with ggml
TYPES = RECENT_TYPES | {int(kind): TensorType(int(kind), kind.name, *block) for kind, block in _BLOCKS.items()}
