"""The types of the numbers that an instruction finds in the lanes of a register. Importing this loads no numpy."""

from enum import Enum
from typing import Literal


class ElementType(Enum):
    I8 = "signed", 8
    U8 = "unsigned", 8
    I16 = "signed", 16
    I32 = "signed", 32
    F16 = "float", 16
    BF16 = "bfloat", 16
    F32 = "float", 32

    def __init__(self, kind: Literal["signed", "unsigned", "float", "bfloat"], bits: int) -> None:
        self.kind, self.bits = kind, bits

    def __str__(self) -> str:
        return self.name.lower()

    @property
    def is_float(self) -> bool:
        return self.kind in ("float", "bfloat")

    @property
    def greatest(self) -> int:
        """Of an integer type."""
        assert not self.is_float
        return (1 << (self.bits - 1 if self.kind == "signed" else self.bits)) - 1
