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
LEAP = Variable("leap", Type.INDEX)  # tiles that a stream skips between this call and the next


def levels_for(plan: KernelPlan, kernel: Microkernel) -> tuple[int, ...]:
    """The caches that a gemv microkernel can prefetch into. Each is a function: a branch in the loop would spill."""
    if plan.layout.rows == 1:
        return (2,)  # it fetches a whole call ahead, which can be more than the L1 cache holds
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
    for plane in plan.layout.planes:
        statements = _in_plane(outside, plan, kernel, plane, level, statements, blocks, left)
    return statements


def _in_plane(
    outside: Body,
    plan: KernelPlan,
    kernel: Microkernel,
    plane: range,
    level: int,
    statements: list[Statement],
    blocks: Index,
    left: Index,
) -> list[Statement]:
    tile_bytes, prefix = len(plane), "low_" if plane.start else ""
    distance = Variable(f"{prefix}ahead", Type.INDEX)
    streams = plan.streams(kernel)
    step, leap = streams.step * tile_bytes, LEAP * tile_bytes
    if streams.step > 1:
        # The rows of a stream's next step lie end to end, and are fetched in that order.
        ahead = outside.let(f"{prefix}end", blocks * (2 * step - tile_bytes) + leap) - left * (step - tile_bytes)
    else:
        # At the end of its rows, each pointer looks ahead to the rows that it will read in the next call.
        share = outside.let(f"{prefix}share", chosen("prefetch") // (len(streams) * len(plan.layout.planes)))
        ahead = share + select(less(share, left * tile_bytes), 0, leap)
    offsets = range(0, max(step - CACHE_LINE // 4, 1), CACHE_LINE)
    operation = "prefetch_far" if level == 2 else "prefetch_near"

    def among(others: Sequence[Statement], places: Iterable[Index]) -> list[Statement]:
        spread = [Do(apply(operation, tile_pointer(tile, plane), distance + at)) for at in places for tile in streams]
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
    body = Body()
    body.let(distance.name, ahead)
    return [*body.statements, *statements]
