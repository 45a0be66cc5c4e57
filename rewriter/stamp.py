"""The `layoutc.*` keys, by which a rewritten file describes itself. docs/file-format.md is their specification."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import TypeVar, cast

from gguf import GGUFValueType
from xxhash import xxh3_128

from layoutc.compiler.model import Layout
from layoutc.errors import LayoutcError, printable
from layoutc.rewriter import limits
from layoutc.rewriter.container import OWN_PREFIX, PADDING_KEY, Header, round_up
from layoutc.rewriter.files import Input, damaged
from layoutc.rewriter.foreign import IK_LLAMA_TYPES
from layoutc.rewriter.tensors import TYPES, TensorType
from layoutc.rewriter.values import encode_key

LATEST = 3  # the format version that is written; every earlier one is read
FIRST_PRIVATE_TYPE = 1_000_000
ALGORITHM = "xxh3-128"
BLANK_CHECKSUM = "0" * 32
_DATA_ALIGNMENT = 64  # a cache line
_USUAL_KEYS = 12  # all but the original file type and the two fingerprints

_VERSION = "layoutc.version"
_TYPES = "layoutc.layout.types"
_SOURCE_TYPES = "layoutc.layout.source_types"
_DIGESTS = "layoutc.layout.digests"
_TEXTS = "layoutc.layout.texts"
_REASONS = "layoutc.reasons"
_FILE_TYPE = "layoutc.original.file_type"
_ALGORITHM = "layoutc.checksum.algorithm"
_TENSORS = "layoutc.checksum.tensors"
_REST = "layoutc.checksum.rest"
_HEADER = "layoutc.checksum.header"
_SHARD = "layoutc.fingerprint.shard"
_SET = "layoutc.fingerprint.set"
_KEYS = "layoutc.checksum.keys"

Item = TypeVar("Item", int, str)


@dataclass(frozen=True)
class Checksums:
    """Of the original's bytes."""

    tensors: tuple[str, ...]
    rest: str


@dataclass(frozen=True)
class Fingerprints:
    """Of samples of the original's weights."""

    shard: str
    set: str


@dataclass(frozen=True)
class StoredLayout:
    source_type: TensorType
    layout: Layout


@dataclass(frozen=True)
class Stamp:
    layouts: Mapping[int, StoredLayout]  # by the type id that tensors carry
    reasons: tuple[str, ...]  # why each tensor is plain; empty if it is not
    original_file_type: int | None
    checksums: Checksums
    fingerprints: Fingerprints | None  # in the shards of a set; the first release wrote none
    has_header_checksum: bool = True  # the first release wrote none
    version: int = LATEST

    @property
    def key_count(self) -> int:
        """Of the keys that `encode` writes."""
        return _USUAL_KEYS + (0 if self.original_file_type is None else 1) + (2 if self.fingerprints else 0)

    def encode(self, header_checksum: str, original_header_size: int, alignment: int) -> bytes:
        """In the latest version. Its length does not depend on the checksums' values."""
        described = [describe(stored.layout) for stored in self.layouts.values()]
        number, string = GGUFValueType.UINT32, GGUFValueType.STRING
        entries = [
            encode_key(_VERSION, number, LATEST),
            encode_key(_TYPES, number, list(self.layouts)),
            encode_key(_SOURCE_TYPES, number, [stored.source_type.id for stored in self.layouts.values()]),
            encode_key(_DIGESTS, string, [digest for digest, _ in described]),
            encode_key(_TEXTS, string, [text for _, text in described]),
            encode_key(_REASONS, string, self.reasons),
            b"" if self.original_file_type is None else encode_key(_FILE_TYPE, number, self.original_file_type),
            encode_key(_ALGORITHM, string, ALGORITHM),
            encode_key(_TENSORS, string, self.checksums.tensors),
            encode_key(_REST, string, self.checksums.rest),
            encode_key(_HEADER, string, header_checksum),
        ]
        if self.fingerprints:
            entries.append(encode_key(_SHARD, string, self.fingerprints.shard))
            entries.append(encode_key(_SET, string, self.fingerprints.set))
        closing = encode_key(PADDING_KEY, string, "") + encode_key(_KEYS, string, BLANK_CHECKSUM)
        unpadded = round_up(original_header_size, alignment) + sum(map(len, entries)) + len(closing)
        spaces = -unpadded % max(alignment, _DATA_ALIGNMENT)
        body = b"".join([*entries, encode_key(PADDING_KEY, string, " " * spaces)])
        return body + encode_key(_KEYS, string, xxh3_128(body).hexdigest())


def own_keys(header: Header) -> list[str]:
    return [name for name in header.keys if name.startswith(OWN_PREFIX)]


def read_stamp(header: Header, file: Input) -> Stamp | None:
    """Checks the header against its checksums, and each layout against its digest."""
    if not own_keys(header):
        return None
    _check_keys(header, file)
    has_header_checksum = _HEADER in header.keys
    if has_header_checksum:
        covered = chain(file.chunks(0, header.keys[_VERSION].start), file.chunks(header.keys_end, header.end))
        if checksum_of(covered) != _scalar(header, _HEADER, str):
            raise damaged(header.path, "the header does not match its checksum")
    checksums = Checksums(_array(header, _TENSORS, str), _scalar(header, _REST, str))
    reasons = _array(header, _REASONS, str)
    if not len(checksums.tensors) == len(reasons) == len(header.records):
        raise damaged(header.path, "its layoutc keys were written for other tensors")
    file_type = _scalar(header, _FILE_TYPE, int) if _FILE_TYPE in header.keys else None
    if file_type is not None and not 0 <= file_type < 1 << 32:
        raise damaged(header.path, f"{_FILE_TYPE} is out of range")
    bound = _SET in header.keys
    fingerprints = Fingerprints(_scalar(header, _SHARD, str), _scalar(header, _SET, str)) if bound else None
    version = _scalar(header, _VERSION, int)
    return Stamp(_read_layouts(header), reasons, file_type, checksums, fingerprints, has_header_checksum, version)


def checksum_of(chunks: Iterable[bytes | bytearray]) -> str:
    checksum = xxh3_128()
    for chunk in chunks:
        checksum.update(chunk)
    return checksum.hexdigest()


def _check_keys(header: Header, file: Input) -> None:
    version = _scalar(header, _VERSION, int)
    if not 1 <= version <= LATEST:
        raise LayoutcError(
            f"{header.path}: it has layoutc format version {version}, and this release reads 1 to {LATEST}. "
            "Upgrade layoutc."
        )
    names = own_keys(header)
    if list(header.keys)[-len(names) :] != names or (names[0], names[-1]) != (_VERSION, _KEYS):
        raise damaged(header.path, "its layoutc keys are not all in place")
    if _scalar(header, _ALGORITHM, str) != ALGORITHM:
        raise damaged(header.path, f"its checksums are not {ALGORITHM}")
    if checksum_of(file.chunks(header.keys[_VERSION].start, header.keys[_KEYS].start)) != header.value(_KEYS):
        raise damaged(header.path, "its layoutc keys do not match their checksum")


def _read_layouts(header: Header) -> dict[int, StoredLayout]:
    types, sources = _array(header, _TYPES, int), _array(header, _SOURCE_TYPES, int)
    digests, texts = _array(header, _DIGESTS, str), _array(header, _TEXTS, str)
    limits.LAYOUTS.check(header.path, len(types))
    if not len(set(types)) == len(types) == len(sources) == len(digests) == len(texts):
        raise damaged(header.path, "its lists of layouts disagree")
    layouts = {}
    for type_id, source_id, digest, text in zip(types, sources, digests, texts, strict=True):
        if type_id <= 0xFFFF and type_id not in IK_LLAMA_TYPES:
            raise damaged(header.path, f"it gives a layout the public type {type_id}")
        if source_id not in TYPES:
            raise LayoutcError(f"{header.path}: it holds a layout of the unknown type {source_id}. Upgrade layoutc.")
        try:
            layouts[type_id] = StoredLayout(TYPES[source_id], parse_stored(text, digest, TYPES[source_id]))
        except LayoutcError as error:
            cause = printable(str(error).partition("\n")[0])
            raise damaged(header.path, f"the layout of type {type_id} is not valid ({cause})") from error
    return layouts


@lru_cache(limits.LAYOUTS.most)
def parse_stored(text: str, digest: str, source_type: TensorType) -> Layout:
    from layoutc.compiler.language import parse_standalone

    layouts = [layout for layout in parse_standalone(text, "text") if layout.source is not None]
    if len(layouts) != 1 or describe(layouts[0])[0] != digest:
        raise LayoutcError("its text does not match its digest")
    layout = layouts[0]
    if layout.low_bits:
        raise LayoutcError("it has bit planes, which no file holds")
    if not (layout.source and layout.source.type_id == source_type.id and source_type.has_blocks_of(layout.format)):
        raise LayoutcError(f"it is not a layout of {source_type.name}")
    return layout


@lru_cache(limits.LAYOUTS.most)
def describe(layout: Layout) -> tuple[str, str]:
    """Its digest and its canonical text."""
    from layoutc.compiler.canonical import canonical_text, digest

    return digest(layout), canonical_text(layout)


def _scalar(header: Header, key: str, kind: type[Item]) -> Item:
    value = header.value(key)
    if not isinstance(value, kind):
        raise damaged(header.path, f"key {key} is missing or of the wrong type")
    return value


def _array(header: Header, key: str, kind: type[Item]) -> tuple[Item, ...]:
    value = header.value(key)
    if not isinstance(value, tuple) or not all(isinstance(item, kind) for item in value):
        raise damaged(header.path, f"key {key} is missing or of the wrong type")
    return cast(tuple[Item, ...], value)
