"""What one file becomes, and the pieces in which its bytes get there. Nothing here touches a disk."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gguf import GGUFValueType

from layoutc.compiler.model import Layout
from layoutc.rewriter import limits
from layoutc.rewriter.container import PREAMBLE, Key
from layoutc.rewriter.foreign import IK_LLAMA_FILE_TYPES, STANDARD_FILE_TYPES
from layoutc.rewriter.plan import Choice
from layoutc.rewriter.shard import Shard
from layoutc.rewriter.stamp import (
    BLANK_CHECKSUM,
    FIRST_PRIVATE_TYPE,
    Checksums,
    Fingerprints,
    Stamp,
    StoredLayout,
    describe,
    own_keys,
)

PIECE_BYTES = limits.MIB  # read, hashed, packed and written while it is still in the cache


@dataclass(frozen=True, slots=True)
class Span:
    """Bytes of the input: whole row groups of a tensor and perhaps last rows, or bytes that pass through unchanged."""

    offset: int
    size: int
    output_offset: int
    tensor: int | None = None


@dataclass(frozen=True, slots=True)
class Edit:
    """Header bytes that differ between the original and the output."""

    output_offset: int
    original: bytes
    output: bytes


@dataclass(frozen=True)
class Conversion:
    """The input is first taken back to its original, then on to these layouts, type ids and keys."""

    shard: Shard
    layouts: tuple[Layout | None, ...]
    type_ids: tuple[int, ...]
    stamp: Stamp | None  # its checksums are blank
    original_file_type: int | None
    file_type: int | None

    @property
    def changes_nothing(self) -> bool:
        def digests(layouts: Sequence[Layout | None]) -> list[str | None]:
            return [describe(layout)[0] if layout else None for layout in layouts]

        return (
            (self.stamp is None) == (self.shard.stamp is None)
            and self.file_type == _file_type(self.shard)
            and self.type_ids == tuple(record.type_id for record in self.shard.header.records)
            and digests(self.layouts) == digests([tensor.layout for tensor in self.shard.tensors])
        )

    @cached_property
    def stamp_offset(self) -> int:
        header = self.shard.header
        return min((header.keys[name].start for name in own_keys(header)), default=header.keys_end)

    @cached_property
    def growth(self) -> int:
        """How far everything after the keys moves."""
        old_size = self.shard.header.keys_end - self.stamp_offset
        return (len(self.encode_stamp(self.stamp.checksums, BLANK_CHECKSUM)) if self.stamp else 0) - old_size

    @property
    def size(self) -> int:
        return self.shard.size + self.growth

    def encode_stamp(self, checksums: Checksums, header_checksum: str) -> bytes:
        if self.stamp is None:
            return b""
        header = self.shard.header
        original_header_size = self.stamp_offset + header.end - header.keys_end
        return replace(self.stamp, checksums=checksums).encode(header_checksum, original_header_size, header.alignment)

    def pieces(self) -> Iterator[Span | Edit]:
        """All but the stamp, in the original's order."""
        yield from self._header_pieces()
        header = self.shard.header
        position = header.end
        for index, (record, tensor) in enumerate(zip(header.records, self.shard.tensors, strict=True)):
            start = header.data_start + record.offset
            yield from _spans(position, start, self.growth)
            # Row groups start afresh in each matrix, so a piece may cross into the next only if there are no last rows.
            has_last_rows = tensor.rows % self._group_rows(index) != 0
            stride = (tensor.rows * tensor.row_bytes if has_last_rows else tensor.size) or 1
            for first in range(start, start + tensor.size, stride):
                yield from _spans(first, first + stride, self.growth, self.step(index), index)
            position = start + tensor.size
        yield from _spans(position, self.shard.size, self.growth)

    def step(self, index: int) -> int:
        """The size of a tensor's pieces: whole row groups of both its old and its new layout."""
        tensor = self.shard.tensors[index]
        group = self._group_rows(index) * tensor.row_bytes if tensor.layout or self.layouts[index] else 0
        return max(PIECE_BYTES // group, 1) * group if group else PIECE_BYTES

    def _group_rows(self, index: int) -> int:
        layouts = self.shard.tensors[index].layout, self.layouts[index]
        return max((layout.rows for layout in layouts if layout), default=1)

    def _header_pieces(self) -> Iterator[Span | Edit]:
        header = self.shard.header
        keys = len(header.keys) - len(own_keys(header))
        added = self.stamp.key_count if self.stamp else 0
        yield Edit(0, *(PREAMBLE.pack(b"GGUF", header.version, len(header.records), n) for n in (keys, keys + added)))
        position = PREAMBLE.size
        if (key := _file_type_key(self.shard)) and self.original_file_type is not None and self.file_type is not None:
            yield from _spans(position, key.end - 4, 0)
            yield Edit(key.end - 4, self.original_file_type.to_bytes(4, "little"), self.file_type.to_bytes(4, "little"))
            position = key.end
        yield from _spans(position, self.stamp_offset, 0)
        source_ids = [tensor.type.id for tensor in self.shard.tensors]
        yield Edit(header.keys_end + self.growth, self._records(source_ids), self._records(self.type_ids))

    def _records(self, type_ids: Sequence[int]) -> bytes:
        records = self.shard.header.records
        return b"".join(record.encode(type_id) for record, type_id in zip(records, type_ids, strict=True))


def _spans(start: int, end: int, shift: int, step: int = PIECE_BYTES, tensor: int | None = None) -> Iterator[Span]:
    return (Span(offset, min(step, end - offset), offset + shift, tensor) for offset in range(start, end, step))


def to_original(shard: Shard) -> Conversion:
    file_type = _original_file_type(shard)
    type_ids = tuple(tensor.type.id for tensor in shard.tensors)
    return Conversion(shard, (None,) * len(type_ids), type_ids, None, file_type, file_type)


def to_standard(shard: Shard) -> Conversion:
    """As `to_original`, but a file that another program interleaved also gets a standard general.file_type."""
    conversion = to_original(shard)
    if shard.stamp or conversion.file_type not in STANDARD_FILE_TYPES:
        return conversion
    file_type = STANDARD_FILE_TYPES[conversion.file_type]
    return replace(conversion, original_file_type=file_type, file_type=file_type)


def to_interleaved(
    shard: Shard, choices: Sequence[Choice], for_ik_llama: bool, fingerprints: Fingerprints | None
) -> Conversion:
    ids: dict[Layout, int] = {}
    stored = {}
    for choice in choices:
        if (layout := choice.layout) and layout not in ids:
            ids[layout] = layout.type_id if for_ik_llama and layout.type_id else FIRST_PRIVATE_TYPE + len(ids)
            stored[ids[layout]] = StoredLayout(choice.tensor.type, layout)
    original = file_type = _original_file_type(shard)
    if for_ik_llama and original in IK_LLAMA_FILE_TYPES:
        file_type = IK_LLAMA_FILE_TYPES[original]
    reasons = tuple(choice.reason or "" for choice in choices)
    blank = Checksums((BLANK_CHECKSUM,) * len(choices), BLANK_CHECKSUM)
    changed_from = None if file_type == original else original
    stamp = Stamp(stored, reasons, changed_from, blank, fingerprints)
    type_ids = tuple(ids[choice.layout] if choice.layout else choice.tensor.type.id for choice in choices)
    conversion = Conversion(shard, tuple(choice.layout for choice in choices), type_ids, stamp, original, file_type)
    _check_limits(conversion, stamp)
    return conversion


def _check_limits(conversion: Conversion, stamp: Stamp) -> None:
    """We must never write a file that we would then refuse to restore."""
    header = conversion.shard.header
    limits.KEYS.check(header.path, len(header.keys) - len(own_keys(header)) + stamp.key_count)
    limits.STRINGS.check(header.path, header.strings + 2 * len(header.records) + 2 * len(stamp.layouts))
    limits.HEADER_BYTES.check(header.path, header.end + conversion.growth)
    limits.OWN_KEY_BYTES.check(header.path, len(stamp.encode(BLANK_CHECKSUM, original_header_size=0, alignment=1)))


def _file_type_key(shard: Shard) -> Key | None:
    key = shard.header.keys.get("general.file_type")
    return key if key and key.kind in (GGUFValueType.UINT32, GGUFValueType.INT32) else None


def _file_type(shard: Shard) -> int | None:
    key = _file_type_key(shard)
    return key.value & 0xFFFFFFFF if key and isinstance(key.value, int) else None


def _original_file_type(shard: Shard) -> int | None:
    changed = shard.stamp.original_file_type if shard.stamp else None
    return _file_type(shard) if changed is None else changed
