"""Bounds on what a file may ask of us, far above real use. docs/rewriting.md states them."""

from dataclasses import dataclass
from pathlib import Path

from layoutc.errors import LayoutcError

MIB = 1 << 20


@dataclass(frozen=True)
class Limit:
    what: str
    most: int
    advice: str = "The file is probably damaged: download it again."

    def check(self, path: Path, value: int) -> None:
        if value > self.most:
            raise LayoutcError(f"{path}: {value:,} {self.what} is past the limit of {self.most:,}. {self.advice}")


KEYS = Limit("metadata keys", 8192)
SET_KEYS = Limit("metadata keys in a set of shards", 65536)
KEY_BYTES = Limit("bytes in a key's name", 1024)
STRINGS = Limit("strings in metadata arrays", 8 * MIB)
HEADER_BYTES = Limit("bytes of header", 1024 * MIB)
ALIGNMENT = Limit("bytes of alignment", 64 * MIB)
TENSORS = Limit("tensors", 65536)
NAME_BYTES = Limit(
    "bytes in a tensor's name", 63, "llama.cpp cannot load it either: use the program that it was made for."
)
DIMENSIONS = Limit("dimensions in a tensor", 4)
LAYOUTS = Limit("layouts", 64)
OWN_KEY_BYTES = Limit("bytes in layoutc's keys", 16 * MIB)
ROW_GROUP_BYTES = Limit("bytes in one group of interleaved rows", 4 * MIB)
