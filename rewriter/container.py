"""The header of one GGUF file, held to llama.cpp's rules. It knows nothing of tensor types."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path

from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from layoutc.errors import LayoutcError, printable
from layoutc.rewriter import limits
from layoutc.rewriter.files import FileState, Input, damaged
from layoutc.rewriter.values import Allowance, Cursor, Value, encode_string

PREAMBLE = struct.Struct("<4sIQQ")  # magic, version, tensor count, key count
OWN_PREFIX = "layoutc."
PADDING_KEY = "layoutc.padding"


@dataclass(frozen=True, slots=True)
class Key:
    """A metadata entry, and the bytes of the file that it takes."""

    kind: int
    value: Value
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Record:
    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int  # from the start of the data

    def encode(self, type_id: int) -> bytes:
        rank = len(self.shape)
        return encode_string(self.name) + struct.pack(f"<I{rank}QIQ", rank, *self.shape, type_id, self.offset)


@dataclass(frozen=True)
class Header:
    path: Path
    state: FileState
    version: int
    keys: Mapping[str, Key]
    records: tuple[Record, ...]
    alignment: int
    strings: int  # in all its arrays
    keys_end: int
    end: int

    @property
    def data_start(self) -> int:
        return round_up(self.end, self.alignment)

    def value(self, key: str) -> Value | None:
        return self.keys[key].value if key in self.keys else None


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def read_header(file: Input) -> Header:
    """The caller has checked the magic."""
    cursor = Cursor(file)
    _, version, tensor_count, key_count = PREAMBLE.unpack(cursor.take(PREAMBLE.size))
    _check_version(file.path, version)
    limits.KEYS.check(file.path, key_count)
    limits.TENSORS.check(file.path, tensor_count)
    keys = _read_keys(cursor, key_count)
    keys_end = cursor.position
    records = tuple(_read_record(cursor) for _ in range(tensor_count))
    alignment = _alignment(file.path, keys)
    return Header(file.path, file.state, version, keys, records, alignment, cursor.strings, keys_end, cursor.position)


def _check_version(path: Path, version: int) -> None:
    if version in (2, 3):
        return
    if version >> 24 in (1, 2, 3) and not version & 0xFFFFFF:
        raise LayoutcError(
            f"{path}: this is a big-endian GGUF file, and layoutc reads only little-endian ones. "
            "Convert it with gguf-convert-endian, or download the usual build."
        )
    way_out = "Convert the model again." if version == 1 else "If the file is sound, upgrade layoutc."
    raise LayoutcError(f"{path}: this is GGUF version {version}, and layoutc reads versions 2 and 3. {way_out}")


def _read_keys(cursor: Cursor, count: int) -> dict[str, Key]:
    keys: dict[str, Key] = {}
    theirs = Allowance(4096, 2 * limits.MIB)  # enough for arrays with a number for each layer
    ours = Allowance(limits.OWN_KEY_BYTES.most, 2 * limits.OWN_KEY_BYTES.most)
    own_bytes = 0
    for _ in range(count):
        start = cursor.position
        name = cursor.name(limits.KEY_BYTES)
        if not name or name in keys:
            raise damaged(cursor.file.path, f"key {printable(name)} occurs twice" if name else "a key has no name")
        kind = cursor.integer("I")
        own = name.startswith(OWN_PREFIX) and name != PADDING_KEY
        value = cursor.value(name, kind, ours if own else theirs)
        own_bytes += cursor.position - start if own else 0
        limits.OWN_KEY_BYTES.check(cursor.file.path, own_bytes)
        keys[name] = Key(kind, value, start, cursor.position)
    return keys


def _read_record(cursor: Cursor) -> Record:
    name = cursor.name(limits.NAME_BYTES)
    rank = cursor.integer("I")
    limits.DIMENSIONS.check(cursor.file.path, rank)
    *shape, type_id, offset = cursor.numbers(f"{rank}QIQ")
    if max(prod(shape), *shape, 0) >= 1 << 63:
        raise damaged(cursor.file.path, f"tensor {printable(name)} has the impossible shape {shape}")
    return Record(name, tuple(shape), type_id, offset)


def _alignment(path: Path, keys: Mapping[str, Key]) -> int:
    key = keys.get("general.alignment")
    if key is None:
        return GGUF_DEFAULT_ALIGNMENT
    if key.kind != GGUFValueType.UINT32 or not isinstance(key.value, int):
        raise damaged(path, "general.alignment is not a 32-bit unsigned number")
    if key.value.bit_count() != 1:
        raise damaged(path, f"its alignment, {key.value}, is not a power of two")
    limits.ALIGNMENT.check(path, key.value)
    return key.value
