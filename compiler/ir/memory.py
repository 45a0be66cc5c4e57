"""Pointers as the interpreter has them: no access can leave the array that it began in."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Pointer:
    array: Bytes
    offset: int = 0

    @staticmethod
    def to(array: NDArray[Any]) -> "Pointer":
        """Writes reach the array, which must be contiguous."""
        return Pointer(np.frombuffer(array.data, np.uint8))

    def __add__(self, offset: int) -> "Pointer":
        return Pointer(self.array, self.offset + offset)

    def read(self, size: int) -> Bytes:
        return self._window(size).copy()

    def write(self, values: NDArray[Any] | np.generic) -> None:
        self._window(values.nbytes)[:] = np.frombuffer(values.tobytes(), np.uint8)

    def _window(self, size: int) -> Bytes:
        if not 0 <= self.offset <= len(self.array) - size:
            raise IndexError(f"{size} bytes at {self.offset} lie outside an array of {len(self.array)}")
        return self.array[self.offset : self.offset + size]
