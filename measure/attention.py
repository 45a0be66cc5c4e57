"""Generated attention by itself: timed on this machine, or under the Arm cycle model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from layoutc.compiler.attention.cache_types import CacheTypes
from layoutc.compiler.attention.reference import Problem, random_rows
from layoutc.measure import cycles
from layoutc.measure.cycles_kernel import link
from layoutc.measure.timing import Sample, alternate, seconds
from layoutc.runtime.attending import prepared
from layoutc.runtime.objects import AttentionObject
from layoutc.runtime.toolchain import Compiler

_SECONDS = 0.2


@dataclass(frozen=True)
class Shape:
    """The last `tokens` of a sequence of `cells`, with `sharing` query heads to a KV head."""

    tokens: int
    cells: int
    sharing: int = 4
    key_size: int = 64
    value_size: int = 64

    @property
    def arguments(self) -> tuple[str, ...]:
        return tuple(map(str, (self.tokens, self.cells, self.sharing, self.key_size, self.value_size)))

    @property
    def multiply_adds(self) -> int:
        """For one KV head, and only for the cells that each token sees."""
        seen = self.tokens * self.cells - self.tokens * (self.tokens - 1) // 2
        return seen * self.sharing * (self.key_size + self.value_size)


MODELLED = {"decode": Shape(1, 4096), "prefill": Shape(32, 4096)}
_TRACED_CELLS = (256, 320)


def program_cycles(program: Path, shape: Shape, cores: Sequence[str]) -> dict[str, int]:
    """Every further tile costs the same, so two short runs are traced, and the line through them is followed."""
    short, long = (
        cycles.model(program, replace(shape, cells=cells).arguments, cores, piecewise=shape.tokens > 1).cycles
        for cells in _TRACED_CELLS
    )
    steps = (shape.cells - _TRACED_CELLS[0]) / (_TRACED_CELLS[1] - _TRACED_CELLS[0])
    return {core: round(short[core] + steps * (long[core] - short[core])) for core in cores}


def modelled(types: CacheTypes, shape: Shape, target: str, compiler: Compiler, cores: Sequence[str]) -> dict[str, int]:
    code = AttentionObject(types, target)
    harness = Path(__file__).with_name("cycles_attention.c")
    program = link(compiler, harness, [code.compile(compiler)], ["-O2", f"-DCODE={code.symbol}"])
    return program_cycles(program, shape, cores)


def problem_of(types: CacheTypes, shape: Shape, cache_heads: int, layers: int = 1) -> Problem:
    """Laid out as llama.cpp does. Each layer is a stream, with a cache of its own."""
    rng = np.random.default_rng(0)
    keys, values = (
        np.tile(random_rows(name, 16 * cache_heads, size, rng), (layers * shape.cells // 16, 1))
        .reshape(layers, shape.cells, cache_heads, -1)
        .swapaxes(1, 2)
        for name, size in zip(types, (shape.key_size, shape.value_size), strict=True)
    )
    queries = rng.standard_normal((layers, shape.tokens, cache_heads * shape.sharing, shape.key_size), np.float32)
    seen = np.tri(shape.tokens, shape.cells, shape.cells - shape.tokens, dtype=bool)
    mask = np.where(seen, 0, -np.inf).astype(np.float16)[None, None]
    return Problem(types, queries.swapaxes(1, 2), keys, values, shape.key_size**-0.5, mask)


@dataclass(frozen=True)
class AttentionSpeed:
    prefill: Sample  # 10^9 multiply-adds a second
    decode: Sample  # GB of the cache a second


PREFILL, DECODE = Shape(128, 4096), Shape(1, 4096)
CACHE_HEADS, DECODE_LAYERS = 8, 16


def attention_speed(types: CacheTypes, target: str, rounds: int) -> AttentionSpeed:
    """On one thread, for the attention of a model shaped like Llama 3.2 1B."""

    def rate(problem: Problem, amount: int) -> Callable[[], float]:
        solve = prepared(problem, target)
        return lambda: amount / seconds(solve, _SECONDS) / 1e9

    step = problem_of(types, DECODE, CACHE_HEADS, DECODE_LAYERS)
    prefill = rate(problem_of(types, PREFILL, CACHE_HEADS), PREFILL.multiply_adds * CACHE_HEADS)
    decode = rate(step, step.keys.nbytes + step.values.nbytes)
    return AttentionSpeed(**alternate({"prefill": prefill, "decode": decode}, rounds))
