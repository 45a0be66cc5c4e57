"""The layers that a token passes through. Where a model loops, several of them use one block's weights."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from layoutc.report.settings import MAX_LAYERS, Settings, split_name
from layoutc.rewriter.tensors import Tensor


class Layer(NamedTuple):
    place: int  # in the metadata's lists
    block: int
    suffixes: frozenset[str]  # the names of that block's tensors, after blk.N.
    idle: bool  # it has a cache, but a token does not pass through it


def layers_of(settings: Settings, tensors: Sequence[Tensor]) -> list[Layer]:
    suffixes: defaultdict[int, set[str]] = defaultdict(set)
    for tensor in tensors:
        block, suffix = split_name(tensor.name)
        if block is not None:
            suffixes[block].add(suffix)
    if suffixes and min(suffixes) >= settings.layers:  # prediction layers alone are a draft, and each token takes one
        order = [(block, block) for block in range(settings.layers, settings.blocks)]
        busy = MAX_LAYERS if settings.traits.borrows_caches else 1
    else:
        order = list(islice(_trunk(settings), MAX_LAYERS))
        busy = settings.count("decoder_block_count") or MAX_LAYERS
    names = {block: frozenset(suffixes[block]) for block in {block for _, block in order}}
    return [Layer(place, block, names[block], number >= busy) for number, (place, block) in enumerate(order)]


def _trunk(settings: Settings) -> Iterator[tuple[int, int]]:
    count = settings.layers
    if stack := settings.count("hrm.layers_per_stack"):
        # The low stack runs for its cycles, then the high one once.
        period = settings.count("hrm.l_cycles") + 1
        for place in range(count):
            iteration, block = divmod(place, stack)
            is_high = iteration % period == period - 1
            yield place, stack + block if is_high else block
        return
    stored = max(count // max(settings.count("metis.pass_count"), 1), 1)
    yield from ((place, place % stored) for place in range(count))
    looped = range(settings.count("loop.start"), min(settings.count("loop.end") or count, count))
    for _ in range(1, min(settings.count("num_loops") or settings.count("loop.count"), MAX_LAYERS)):
        yield from ((block, block) for block in looped)
