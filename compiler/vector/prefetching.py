"""Spreads one prefetch for each cache line of a block through the code that streams it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

from layoutc.compiler.ir.body import Body
from layoutc.compiler.ir.nodes import Do, If, Index, Loop, Statement, Variable, apply, below, choose
from layoutc.compiler.ir.types import Type
from layoutc.compiler.vector.access import chosen
from layoutc.compiler.vector.activations import CACHE_LINE
from layoutc.compiler.vector.gather import tile_pointer
from layoutc.compiler.vector.plan import KernelPlan, Microkernel

MOST_FAR_TOKENS = 2  # with more, arithmetic is the limit, and reading from L2 costs about a tenth
_BURST = 6  # prefetches that share one test of which cache they are for
_AHEAD = Variable("ahead", Type.INDEX)


def with_prefetches(
    outside: Body, plan: KernelPlan, kernel: Microkernel, statements: list[Statement], blocks: Index, left: Index
) -> Sequence[Statement]:
    """`outside` is the code before the loop over `blocks`, of which `left` remain."""
    tiles, tile_bytes = plan.tiles(kernel), plan.layout.tile_bytes
    offsets = range(0, max(tile_bytes - CACHE_LINE // 4, 1), CACHE_LINE)
    share = outside.let("share", chosen("prefetch") // len(tiles))
    far = outside.let("far", below(1, chosen("prefetch_level"))) if kernel.tokens <= MOST_FAR_TOKENS else None

    def prefetches(lines: Sequence[tuple[int, Index]], operation: str) -> tuple[Statement, ...]:
        return tuple(Do(apply(operation, tile_pointer(tile), _AHEAD + at)) for tile, at in lines)

    def among(others: Sequence[Statement], places: Iterable[Index]) -> list[Statement]:
        lines = [(tile, at) for at in places for tile in tiles]
        bursts = (lines[first : first + _BURST] for first in range(0, len(lines), _BURST))
        spread: Sequence[Statement] = (
            [If(far, prefetches(each, "prefetch_far"), prefetches(each, "prefetch_near")) for each in bursts]
            if far
            else prefetches(lines, "prefetch_near")
        )
        mixed = list(others)
        for number, prefetch in reversed(list(enumerate(spread))):
            mixed.insert(number * len(others) // len(spread), prefetch)
        return mixed

    def in_turns(loop: Loop) -> Loop:
        lines = offsets[: -(-len(offsets) // cast(int, loop.stop))]
        places = (loop.counter * (len(lines) * CACHE_LINE) + at for at in lines)
        return replace(loop, body=tuple(among(loop.body, places)))

    if rolled := next((each for each in statements if isinstance(each, Loop)), None):
        statements = [in_turns(rolled) if each is rolled else each for each in statements]
    else:
        statements = among(statements, offsets)
    # At the end of its rows, each pointer looks ahead to the rows that it will read in the next call.
    body, leap = Body(), choose(below(share, left * tile_bytes), 0, blocks * (tiles[-1] * tile_bytes))
    body.let(_AHEAD.name, share + leap if len(tiles) > 1 else share)
    body.add(statements)
    return body.statements
