"""Tells whether shards are of one model, from a sample of each tensor. docs/file-format.md has the definition."""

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


def describe_mixture(shards: Sequence[Shard]) -> str | None:
    """None if they are of one model, or if no shard has fingerprints to judge by."""
    claims = {shard.path: shard.fingerprints.set for shard in shards if shard.fingerprints}
    if not claims:
        return None
    witness, claim = next(iter(claims.items()))
    if stranger := next((path for path in claims if claims[path] != claim), None):
        cause = f"it and {stranger.name} are shards of different models"
    elif fingerprints_of(shards)[0].set != claim:
        suspects = [shard.path.name for shard in shards if not shard.fingerprints] or ["another shard"]
        which = suspects[0] if len(suspects) == 1 else f"one of the {len(suspects)} shards from {suspects[0]} on"
        cause = f"{which} is of a different model, or damaged"
    else:
        return None
    return f"{witness}: this set's shards do not belong together: {cause}."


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
