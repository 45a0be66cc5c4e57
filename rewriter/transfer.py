"""Streams one conversion: workers read, unpack, pack and write pieces, while this thread hashes them in order."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from layoutc.compiler.model import Layout
from layoutc.errors import LayoutcError, printable
from layoutc.rewriter.conversion import PIECE_BYTES, Conversion, Edit, Span
from layoutc.rewriter.files import Input, open_input
from layoutc.rewriter.model import distinct
from layoutc.rewriter.shard import Shard
from layoutc.rewriter.stamp import Checksums
from layoutc.runtime.hardware.allowance import usable_cpus
from layoutc.workers import Workers

if TYPE_CHECKING:
    from layoutc.runtime.kernels import Repacker

Write = Callable[[int, memoryview], None]  # called from several threads, with an offset in the output
Advance = Callable[[int], None]  # told of each piece's bytes; it may raise to stop the transfer
Bytes = NDArray[np.uint8]
_Moved = tuple[Span | Edit, memoryview]

_WORKERS = 3
_IN_FLIGHT = 6


def discard(offset: int, data: memoryview) -> None:
    """The `Write` of a transfer that only checks."""


def transfer(conversion: Conversion, write: Write, advance: Advance) -> Checksums:
    """Gives the checksums of the original's bytes, as it found them."""
    shard = conversion.shard
    tensors = [xxh3_128().hexdigest()] * len(shard.tensors)
    header, rest, current, current_index = xxh3_128(), xxh3_128(), xxh3_128(), None
    with open_input(shard.path) as file, Workers(min(_WORKERS, usable_cpus())) as pool:
        file.check_unchanged(shard.header.state)
        for piece, original in _Mover(conversion, file, write).run(pool):
            if isinstance(piece, Span) and piece.tensor is not None:
                if piece.tensor != current_index:
                    current, current_index = xxh3_128(), piece.tensor
                current.update(original)
                tensors[piece.tensor] = current.hexdigest()
            else:
                rest.update(original)
                if piece.output_offset < shard.header.end + conversion.growth:
                    header.update(piece.output if isinstance(piece, Edit) else original)
            advance(len(original))
        file.check_unchanged(shard.header.state)
    advance(shard.header.keys_end - conversion.stamp_offset)
    checksums = Checksums(tuple(tensors), rest.hexdigest())
    write(conversion.stamp_offset, memoryview(conversion.encode_stamp(checksums, header.hexdigest())))
    return checksums


def find_damage(shard: Shard, found: Checksums) -> list[str]:
    """The parts of a rewritten file that no longer match its stored checksums."""
    if shard.stamp is None:
        return []
    stored = shard.stamp.checksums
    pairs = zip(shard.tensors, stored.tensors, found.tensors, strict=True)
    parts = [f"tensor {printable(tensor.name)}" for tensor, old, new in pairs if old != new]
    if stored.rest != found.rest:
        parts.append("the header or padding")
    return parts


def damage_error(shard: Shard, parts: list[str]) -> LayoutcError:
    return LayoutcError(
        f"{shard.path}: the file is damaged: the checksum does not match for {listed(parts)}. "
        "Copy it again, or rewrite the original."
    )


def listed(parts: list[str], most: int = 8) -> str:
    return ", ".join(parts[:most]) + (f" and {len(parts) - most} more" if len(parts) > most else "")


@cache
def _repacker(layout: Layout) -> "Repacker":
    from layoutc.runtime.kernels import repacker

    return repacker(layout)


def _repack(move: Callable[..., object], layout: Layout, rows: Bytes, out: Bytes) -> None:
    tiled = len(rows) - len(rows) % layout.rows
    move(rows[:tiled], out=out[:tiled])
    out[tiled:] = rows[tiled:]


class _Mover:
    def __init__(self, conversion: Conversion, file: Input, write: Write) -> None:
        self._conversion = conversion
        self._file = file
        self._write = write

    def run(self, pool: Executor) -> Iterator[_Moved]:
        """Each piece and its original bytes, in order. The bytes are valid until the next is asked for."""
        conversion = self._conversion
        stored = [tensor.layout for tensor in conversion.shard.tensors]
        list(pool.map(_repacker, distinct([*stored, *conversion.layouts])))  # compiles them side by side
        largest = max((conversion.step(index) for index in range(len(stored))), default=0)
        buffers = np.empty((_IN_FLIGHT, 2, max(largest, PIECE_BYTES)), np.uint8)
        pending: deque[Future[_Moved]] = deque()
        for number, piece in enumerate(conversion.pieces()):
            if len(pending) == _IN_FLIGHT:
                yield pending.popleft().result()
            pending.append(pool.submit(self._move, piece, buffers[number % _IN_FLIGHT]))
        while pending:
            yield pending.popleft().result()

    def _move(self, piece: Span | Edit, buffers: Bytes) -> _Moved:
        if isinstance(piece, Edit):
            self._write(piece.output_offset, memoryview(piece.output))
            return piece, memoryview(piece.original)
        original, spare = buffers[:, : piece.size]
        self._file.read_into(original.data, piece.offset)
        output = original
        if piece.tensor is not None:
            tensor = self._conversion.shard.tensors[piece.tensor]
            rows = (-1, tensor.row_bytes)
            if tensor.layout:
                _repack(_repacker(tensor.layout).unpack, tensor.layout, original.reshape(rows), spare.reshape(rows))
                output, original, spare = spare, spare, original
            if layout := self._conversion.layouts[piece.tensor]:
                _repack(_repacker(layout).pack, layout, original.reshape(rows), spare.reshape(rows))
                output = spare
        self._write(piece.output_offset, output.data)
        return piece, original.data
