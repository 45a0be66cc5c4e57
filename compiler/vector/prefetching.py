"""Spreads one prefetch for each cache line of a block through the code that reads it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

from layoutc.compiler.ir.body import Body
from layoutc.compiler.ir.nodes import Do, Index, Loop, Statement, Variable, apply, less, select
from layoutc.compiler.ir.types import Type
from layoutc.compiler.vector.access import chosen
from layoutc.compiler.vector.activations import CACHE_LINE
from layoutc.compiler.vector.gather import tile_pointer
from layoutc.compiler.vector.plan import KernelPlan, Microkernel

_MOST_FAR_TOKENS = 2  # with more, arithmetic is the limit, and reading from L2 costs about a tenth
_AHEAD = Variable("ahead", Type.INDEX)


def levels_for(plan: KernelPlan, kernel: Microkernel) -> tuple[int, ...]:
    """The caches that a gemv microkernel can prefetch into. Each is a function: a branch in the loop would spill."""
    if kernel.tokens == 1:
        return 1, 2
    return (plan.schedule.prefetch_level if kernel.tokens <= _MOST_FAR_TOKENS else 1,)


def with_prefetches(
    outside: Body,
    plan: KernelPlan,
    kernel: Microkernel,
    level: int,
    statements: list[Statement],
    blocks: Index,
    left: Index,
) -> Sequence[Statement]:
    """`outside` is the code before the loop over `blocks`, of which `left` remain."""
    tiles, tile_bytes = plan.tiles(kernel), plan.layout.tile_bytes
    offsets = range(0, max(tile_bytes - CACHE_LINE // 4, 1), CACHE_LINE)
    share = outside.let("share", chosen("prefetch") // len(tiles))
    operation = "prefetch_far" if level == 2 else "prefetch_near"

    def among(others: Sequence[Statement], places: Iterable[Index]) -> list[Statement]:
        spread = [Do(apply(operation, tile_pointer(tile), _AHEAD + at)) for at in places for tile in tiles]
        mixed = list(others)
        for number, prefetch in reversed(list(enumerate(spread))):
            mixed.insert(number * len(others) // len(spread), prefetch)
        return mixed

    def in_each_iteration(loop: Loop) -> Loop:
        lines = offsets[: -(-len(offsets) // cast(int, loop.stop))]
        places = (loop.counter * (len(lines) * CACHE_LINE) + at for at in lines)
        return replace(loop, body=tuple(among(loop.body, places)))

    if rerolled := next((each for each in statements if isinstance(each, Loop)), None):
        statements = [in_each_iteration(rerolled) if each is rerolled else each for each in statements]
    else:
        statements = among(statements, offsets)
    # At the end of its rows, each pointer looks ahead to the rows that it will read in the next call.
    body, leap = Body(), select(less(share, left * tile_bytes), 0, blocks * (tiles[-1] * tile_bytes))
    body.let(_AHEAD.name, share + leap if len(tiles) > 1 else share)
    body.add(statements)
    return body.statements
