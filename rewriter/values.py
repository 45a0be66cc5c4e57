"""GGUF metadata values: reading them in bounded memory, and writing the few kinds that we add."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gguf import GGUFValueType

from layoutc.errors import printable
from layoutc.rewriter import limits
from layoutc.rewriter.files import Input, cut_off, damaged

_WINDOW = 1 << 18
_SHORT_BYTES = 64
_OBJECT_BYTES = 64  # what Python adds to each element of an array
_LENGTH = struct.Struct("<Q")
_NUMBER_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


@dataclass(frozen=True)
class Unread:
    """A string or array that was too large to be worth keeping, such as a vocabulary."""

    length: int

    def __len__(self) -> int:
        return self.length


Scalar = int | float | bool | str
Value = Scalar | tuple[Scalar, ...] | Unread


@dataclass
class Allowance:
    """Which values are worth decoding, and the memory that is left for them. Short ones are always kept."""

    each: int
    total: int

    def admits(self, size: int, elements: int = 0) -> bool:
        cost = size + elements * _OBJECT_BYTES
        if size <= _SHORT_BYTES:
            return True
        if size > self.each or cost > self.total:
            return False
        self.total -= cost
        return True


class Cursor:
    """Walks a header through a small window."""

    def __init__(self, file: Input) -> None:
        self.file = file
        self.position = 0
        self._window = bytearray()
        self._window_start = 0
        self.strings = 0  # in the arrays so far

    def skip(self, size: int) -> None:
        self.position += size
        if self.position > self.file.state.size:
            raise cut_off(self.file.path, "inside its header, or a length there is damaged")
        limits.HEADER_BYTES.check(self.file.path, self.position)

    def take(self, size: int) -> bytearray:
        start = self.position
        self.skip(size)
        if not self._window_start <= start <= self.position <= self._window_start + len(self._window):
            self._window = self.file.read(start, min(max(size, _WINDOW), self.file.state.size - start))
            self._window_start = start
        return self._window[start - self._window_start : self.position - self._window_start]

    def numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack("<" + codes, self.take(struct.calcsize("<" + codes)))

    def integer(self, code: str) -> int:
        return int(self.numbers(code)[0])

    def name(self, limit: limits.Limit) -> str:
        length = self.integer("Q")
        limit.check(self.file.path, length)
        return decode(self.take(length))

    def value(self, key: str, kind: int, keep: Allowance) -> Value:
        """Steps over a value, and decodes it if `keep` admits it."""
        if kind == GGUFValueType.ARRAY:
            return self._array(key, keep)
        if kind == GGUFValueType.STRING:
            return self._string(keep)
        number: Scalar = self.numbers(self._code(key, kind))[0]
        return number

    def _string(self, keep: Allowance) -> str | Unread:
        length = self.integer("Q")
        if keep.admits(length):
            return decode(self.take(length))
        self.skip(length)
        return Unread(length)

    def _array(self, key: str, keep: Allowance) -> Value:
        kind, count = self.numbers("IQ")
        start = self.position
        if kind == GGUFValueType.STRING:
            self._skip_strings(count)
        else:
            self.skip(count * struct.calcsize("<" + self._code(key, kind)))
        if not keep.admits(self.position - start, count):
            return Unread(count)
        self.position = start
        if kind == GGUFValueType.STRING:
            return tuple(decode(self.take(self.integer("Q"))) for _ in range(count))
        return self.numbers(f"{count}{self._code(key, kind)}")

    def _skip_strings(self, count: int) -> None:
        """Vocabularies make this the only hot loop of a header, so it runs inside the window."""
        self.strings += count
        limits.STRINGS.check(self.file.path, self.strings)
        unpack = _LENGTH.unpack_from
        while count:
            self.skip(self.integer("Q"))
            count -= 1
            window, last = self._window, len(self._window) - _LENGTH.size
            at = self.position - self._window_start
            while count and at <= last:
                at += 8 + unpack(window, at)[0]
                count -= 1
            self.skip(self._window_start + at - self.position)

    def _code(self, key: str, kind: int) -> str:
        if kind not in _NUMBER_CODES:
            what = (
                "a nested array, which llama.cpp refuses" if kind == GGUFValueType.ARRAY else f"of unknown type {kind}"
            )
            raise damaged(self.file.path, f"key {printable(key)} is {what}")
        return _NUMBER_CODES[GGUFValueType(kind)]


def decode(raw: bytes | bytearray) -> str:
    """GGUF strings need not be UTF-8; `encode_string` gives the same bytes back."""
    return raw.decode("utf-8", "surrogateescape")


def encode_string(text: str) -> bytes:
    raw = text.encode("utf-8", "surrogateescape")
    return _LENGTH.pack(len(raw)) + raw


def encode_key(key: str, kind: GGUFValueType, value: int | str | Sequence[int] | Sequence[str]) -> bytes:
    """A whole entry. `kind` is that of the value, or of an array's elements."""

    def element(item: int | str) -> bytes:
        return encode_string(item) if isinstance(item, str) else struct.pack("<" + _NUMBER_CODES[kind], item)

    if isinstance(value, int | str):
        return encode_string(key) + struct.pack("<I", kind) + element(value)
    head = struct.pack("<IIQ", GGUFValueType.ARRAY, kind, len(value))
    return encode_string(key) + head + b"".join(element(item) for item in value)
