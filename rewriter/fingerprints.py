"""Samples of each tensor, which tell whether shards are of one model. docs/file-format.md has the definition."""

from collections.abc import Iterator, Sequence

import numpy as np

from layoutc.rewriter.container import round_up
from layoutc.rewriter.files import Input, open_input
from layoutc.rewriter.shard import Shard, read_shard
from layoutc.rewriter.stamp import Fingerprints, checksum_of
from layoutc.rewriter.tensors import Tensor

_SAMPLE_BYTES = 4096


def fingerprints_of(shards: Sequence[Shard]) -> tuple[Fingerprints, ...]:
    each = [shard_fingerprint(shard) for shard in shards]
    whole = checksum_of(fingerprint.encode(errors="replace") for fingerprint in each)
    return tuple(Fingerprints(fingerprint, whole) for fingerprint in each)


def shard_fingerprint(shard: Shard) -> str:
    if shard.fingerprints:
        return shard.fingerprints.shard
    with open_input(shard.path) as file:
        # Another run's `--replace --shard` may have swapped the file by now, which keeps its fingerprint.
        current = shard if file.state == shard.header.state else read_shard(file)
        return checksum_of(_samples(current, file))


def _samples(shard: Shard, file: Input) -> Iterator[bytes]:
    for record, tensor in zip(shard.header.records, shard.tensors, strict=True):
        yield record.encode(tensor.type.id)
        if size := min(_SAMPLE_BYTES, tensor.size):
            start = shard.header.data_start + record.offset
            groups = round_up(size, tensor.layout.rows * tensor.row_bytes if tensor.layout else 1)
            yield _original(tensor, file.read(start, groups))[:size]
            yield _original(tensor, file.read(start + tensor.size - groups, groups))[-size:]


def _original(tensor: Tensor, row_groups: bytearray) -> bytes:
    if tensor.layout is None:
        return bytes(row_groups)
    from layoutc.compiler.reference import unpack

    return unpack(tensor.layout, np.frombuffer(row_groups, np.uint8).reshape(-1, tensor.row_bytes)).tobytes()
