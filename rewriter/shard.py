"""One GGUF file with its tensors resolved: their source types, layouts and places."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_128

from layoutc.errors import LayoutcError, printable
from layoutc.rewriter import limits
from layoutc.rewriter.container import PREAMBLE, Header, Record, read_header, round_up
from layoutc.rewriter.files import Input, cut_off, damaged, open_input
from layoutc.rewriter.foreign import foreign_layout
from layoutc.rewriter.identify import require_gguf, require_model
from layoutc.rewriter.stamp import Fingerprints, Stamp, own_keys, read_stamp
from layoutc.rewriter.tensors import RECENT_TYPES, TYPES, Tensor


@dataclass(frozen=True)
class Shard:
    """A model in a single file is one shard."""

    header: Header
    stamp: Stamp | None  # None unless layoutc wrote the file
    tensors: tuple[Tensor, ...]  # in the order of header.records

    @property
    def path(self) -> Path:
        return self.header.path

    @property
    def size(self) -> int:
        return self.header.state.size

    @property
    def fingerprints(self) -> Fingerprints | None:
        """Those that it stores."""
        return self.stamp.fingerprints if self.stamp else None

    @property
    def is_plain(self) -> bool:
        return self.stamp is None and not any(tensor.layout for tensor in self.tensors)


def open_shard(path: Path) -> Shard:
    with open_input(path) as file:
        return read_shard(file)


def read_shard(file: Input) -> Shard:
    require_gguf(file)
    header = read_header(file)
    require_model(header)
    stamp = read_stamp(header, file)
    shard = Shard(header, stamp, tuple(_resolve(header, stamp, record) for record in header.records))
    _check_places(shard)
    if stamp and not stamp.has_header_checksum:
        _check_original_header(shard, stamp, file)
    return shard


def _check_original_header(shard: Shard, stamp: Stamp, file: Input) -> None:
    """The first release checksummed the header only as it was in the original, and together with the padding."""
    header, checksum = shard.header, xxh3_128()
    for chunk in _original_header(shard, stamp, file):
        checksum.update(chunk)
    position = header.end
    for record, tensor in zip(header.records, shard.tensors, strict=True):
        for chunk in file.chunks(position, header.data_start + record.offset):
            checksum.update(chunk)
        position = header.data_start + record.offset + tensor.size
    # A copy may have gained bytes at its end. So, like the bridge, try each place where the original could end.
    for end in (position, min(round_up(position, header.alignment), shard.size), shard.size):
        for chunk in file.chunks(position, end):
            checksum.update(chunk)
        if checksum.hexdigest() == stamp.checksums.rest:
            return
        position = end
    raise damaged(shard.path, "the header or padding does not match its checksum")


def _original_header(shard: Shard, stamp: Stamp, file: Input) -> Iterator[bytes | bytearray]:
    header, own = shard.header, own_keys(shard.header)
    yield PREAMBLE.pack(b"GGUF", header.version, len(header.records), len(header.keys) - len(own))
    position = PREAMBLE.size
    if stamp.original_file_type is not None and (key := header.keys.get("general.file_type")):
        yield from file.chunks(position, key.end - 4)
        yield stamp.original_file_type.to_bytes(4, "little")
        position = key.end
    yield from file.chunks(position, header.keys[own[0]].start)
    yield from (record.encode(tensor.type.id) for record, tensor in zip(header.records, shard.tensors, strict=True))


def _resolve(header: Header, stamp: Stamp | None, record: Record) -> Tensor:
    if stamp and (stored := stamp.layouts.get(record.type_id)):
        return Tensor(record.name, record.shape, stored.source_type, stored.layout)
    if record.type_id in TYPES:
        return Tensor(record.name, record.shape, TYPES[record.type_id])
    layout = None if stamp else foreign_layout(record.type_id)
    if layout is None or layout.source is None or layout.source.type_id is None:
        raise _unknown_type(header, record)
    return Tensor(record.name, record.shape, TYPES[layout.source.type_id], layout)


def _check_places(shard: Shard) -> None:
    header = shard.header
    offset = 0
    ends = [record.offset for record in header.records[1:]] + [shard.size - header.data_start]
    for record, tensor, end in zip(header.records, shard.tensors, ends, strict=False):
        if record.offset != offset:
            where = f"starts at offset {record.offset}, not {offset}, so it leaves a gap or overlaps another"
            raise damaged(shard.path, f"tensor {printable(record.name)} {where}")
        offset += round_up(tensor.size, header.alignment)
        if record.type_id in RECENT_TYPES and not record.offset + tensor.size <= end <= offset:
            raise _unknown_type(header, record)
        _check_shape(shard.path, record, tensor, shard.stamp.version if shard.stamp else 1)
    if shard.tensors:
        needed = header.data_start + header.records[-1].offset + shard.tensors[-1].size
        if needed > shard.size:
            raise cut_off(shard.path, f"in its tensor data: it has {shard.size:,} of {needed:,} bytes")


def _check_shape(path: Path, record: Record, tensor: Tensor, version: int) -> None:
    block_size = (tensor.layout.format if tensor.layout else tensor.type).block_size
    if tensor.k % block_size:
        cause = f"its rows of {tensor.k} weights are not whole blocks of {block_size}"
    elif tensor.layout and tensor.last_rows and version == 1:
        cause = f"its {tensor.rows} rows are not whole groups of {tensor.layout.rows}"
    else:
        limits.ROW_GROUP_BYTES.check(path, tensor.row_bytes * tensor.layout.rows if tensor.layout else 0)
        return
    raise damaged(path, f"tensor {printable(tensor.name)} has type {record.type_id}, but {cause}")


def _unknown_type(header: Header, record: Record) -> LayoutcError:
    return LayoutcError(
        f"{header.path}: tensor {printable(record.name)} has the unknown type {record.type_id}. If the file is sound, "
        "a fork or a newer llama.cpp wrote it: use a standard quantisation, or upgrade layoutc."
    )
