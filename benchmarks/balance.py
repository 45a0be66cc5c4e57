"""How evenly the scheduler loads up to 192 threads, by its own measure of cost. It times nothing."""

import ctypes
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks.timing import main, table
from layoutc.compiler.attention.cache_types import CacheTypes
from layoutc.runtime.bridge import core
from layoutc.runtime.building import compiled
from layoutc.runtime.cache import package_version
from layoutc.runtime.hardware.cpu import float_target
from layoutc.runtime.objects import AttentionObject
from layoutc.runtime.toolchain import find_compiler

TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
THREADS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192)
AMPLE = 7  # tiles for each thread: from here on, one more is under 15% of a thread's share
KERNEL = (8, 16, 4)  # the rows of a layout's tile, and the rows and tokens of a register tile, as for Q4_K on Arm


class Matrices(NamedTuple):
    rows: int
    k: int
    experts: int = 1
    chosen: int = 1


class Heads(NamedTuple):
    heads: int
    cache_heads: int
    size: int


# Llama 3.2 1B, Llama 3.1 8B and Qwen3 4B; then the experts of Qwen3 30B-A3B, gpt-oss 20B and Mixtral.
DENSE = [Matrices(rows, 2048) for rows in (512, 2048, 8192, 128256)]
DENSE += [Matrices(rows, 4096) for rows in (1024, 4096, 14336)] + [Matrices(2560, 9728), Matrices(9728, 2560)]
EXPERTS = [Matrices(768, 2048, 128, 8), Matrices(2048, 768, 128, 8), Matrices(2880, 2880, 32, 4)]
EXPERTS += [Matrices(14336, 4096, 8, 2)]
HEADS = [Heads(32, 8, 64), Heads(32, 8, 128), Heads(32, 4, 128)]
DEPTHS = (0, 4096, 16384)


class Load(NamedTuple):
    costs: NDArray[np.float64]  # of each thread
    tiles: float  # for each thread, if they were all of the least size

    @property
    def ratio(self) -> float:
        return float(self.costs.max() / self.costs.mean())


class ProductLoad(NamedTuple):
    load: Load
    whole: int  # the cost of the product
    reach: NDArray[np.int64]  # for each thread, its first row and its end


def tokens_by_matrix(shape: Matrices, tokens: int) -> NDArray[np.int64]:
    """Some experts are far more popular than others."""
    rng = np.random.default_rng(0)
    scores = rng.gumbel(size=(tokens, shape.experts)) + rng.standard_normal(shape.experts)
    counts = np.bincount(np.argsort(scores)[:, -shape.chosen :].ravel())
    return np.array(counts[counts > 0], np.int64)


def product_load(
    shape: Matrices, tokens: int, threads: int, numa: bool, speeds: NDArray[np.float64] | None = None
) -> ProductLoad:
    counts, costs, reach = tokens_by_matrix(shape, tokens), np.zeros(threads), np.tile([shape.rows, 0], (threads, 1))
    speeds = np.ones(threads) if speeds is None else speeds
    sizes = shape.rows, shape.k * 9 // 16, counts, len(counts), threads, int(numa)
    whole = _call(_products(), "play_product", np.array(KERNEL, np.int64), *sizes, speeds, costs, reach)
    tiles = -(-shape.rows // KERNEL[0]) * int(np.sum(-(-counts // KERNEL[2])))
    return ProductLoad(Load(costs, tiles / threads), whole, reach)


def attention_load(shape: Heads, depth: int, tokens: int, threads: int) -> Load:
    """The least tile is the rows of one KV head that fill a register tile, against 256 cells."""
    costs, cells = np.zeros(threads), -(-(depth + tokens) // 256) * 256
    _call(_attention(), "play_attention", tokens, cells, *shape, threads, np.ones(threads), costs)
    row_tiles = shape.cache_heads * -(-tokens * shape.heads // shape.cache_heads // 48)
    return Load(costs, row_tiles * (cells // 256) / threads)


def _call(library: ctypes.CDLL, name: str, *arguments: int | NDArray[np.generic]) -> int:
    function = library[name]
    function.restype = ctypes.c_int64
    return int(function(*(each.ctypes if isinstance(each, np.ndarray) else ctypes.c_int64(each) for each in arguments)))


def _library(subject: str, driver: str, flags: list[str]) -> ctypes.CDLL:
    source = "\n".join([subject, *(Path(__file__).with_name(name).read_text() for name in ("balance.h", driver))])
    path = compiled((source, package_version()), lambda: source, find_compiler(), [*flags, "-shared"], ".so")
    return ctypes.CDLL(str(path))


@cache
def _products() -> ctypes.CDLL:
    return _library('#include "parallel/scheduler.c"', "balance_product.c", core.include_flags())


@cache
def _attention() -> ctypes.CDLL:
    kernel = AttentionObject(CacheTypes("f16", "f16"), float_target())
    return _library(kernel.source(), "balance_attention.c", [*kernel.flags, "-O0"])


def loads(kind: str, tokens: int, threads: int) -> Iterator[Load]:
    if kind == "attention":
        return (attention_load(*each, tokens, threads) for each in product(HEADS, DEPTHS))
    cases = product(DENSE if kind == "dense" else EXPERTS, (False, True))
    return (product_load(shape, tokens, threads, numa).load for shape, numa in cases)


def _cell(kind: str, batches: Sequence[int], teams: Sequence[int]) -> str:
    found = [load for tokens, threads in product(batches, teams) for load in loads(kind, tokens, threads)]
    ample = max((each.ratio for each in found if each.tiles >= AMPLE), default=1)
    scarce = max((each.ratio for each in found if 1 <= each.tiles < AMPLE), default=1)
    return f"{ample:.2f} ({scarce:.2f})" if scarce > ample else f"{ample:.2f}"


@click.command(help=__doc__)
def command() -> None:
    teams = {"1 to 16 threads": THREADS[:7], "24 to 64": THREADS[7:11], "96 to 192": THREADS[11:]}
    batches = {"1": TOKENS[:1], "2 to 16": TOKENS[1:5], "32 to 512": TOKENS[5:]}
    print(f"## The busiest thread over the mean, at worst\n\nIn brackets: with under {AMPLE} tiles for each thread.\n")
    rows = (
        [kind, name, *(_cell(kind, batches[name], team) for team in teams.values())]
        for kind, name in product(("dense", "experts", "attention"), batches)
    )
    table(["", "Tokens", *teams], rows)


if __name__ == "__main__":
    main(command)
