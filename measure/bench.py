"""Times kernels on this machine. A timed call quantises its activations too, as it would in a model."""

import functools
import math
import mmap
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from layoutc.compiler.model import Layout
from layoutc.compiler.reference import planes_of, random_blocks
from layoutc.compiler.schedule import Schedule
from layoutc.measure.peaks import uncached_bytes
from layoutc.measure.timing import Name, Sample, alternate, seconds, together
from layoutc.runtime.hardware.costs import Cost
from layoutc.runtime.kernels import Bytes, Floats, Kernels, aligned_bytes, build
from layoutc.runtime.threads import in_parallel

Call = Callable[[], object]
_SAMPLE_ROWS = 64  # larger matrices repeat these: no kernel's speed depends on the values
_DURATION = 0.05  # seconds, for one reading


@dataclass(frozen=True)
class Shape:
    rows: int
    k: int
    tokens: int

    @property
    def multiply_adds(self) -> int:
        return self.rows * self.k * self.tokens

    def rate(self, call: Call) -> float:
        """One reading, in 10^9 multiply-adds a second."""
        return self.multiply_adds / seconds(call, _DURATION) / 1e9


PREFILL = Shape(2048, 2048, 256)
_IN_CACHE, _NEARLY_EMPTY = Shape(512, 2048, 1), Shape(64, 2048, 1)


def uncached(layout: Layout, k: int = 2048, tokens: int = 1, threads: int = 1) -> Shape:
    """One thread's share of weights that are far larger than the caches."""
    rows = uncached_bytes(threads) // threads // (k // layout.format.block_size * layout.format.block_bytes)
    return Shape(max(rows // _SAMPLE_ROWS, 1) * _SAMPLE_ROWS, k, tokens)


def sample_blocks(layout: Layout, k: int) -> Bytes:
    """In source order, with scales that keep every sum clear of slow subnormal numbers."""
    return random_blocks(layout, max(_SAMPLE_ROWS, layout.rows), k, np.random.default_rng(0), exact=True)


def repeated(sample: Bytes, rows: int) -> Bytes:
    """In ordinary pages, as a mapped model is: numpy would ask for huge ones."""
    copies = math.ceil(rows / len(sample))
    pages = np.frombuffer(mmap.mmap(-1, copies * sample.nbytes, mmap.MAP_PRIVATE), np.uint8)
    pages.reshape(copies, -1)[...] = sample.reshape(-1)
    return pages.reshape(-1, sample.shape[1])


def activations(shape: Shape) -> Floats:
    return np.random.default_rng(0).standard_normal((shape.tokens, shape.k), np.float32)


class HostKernel(Kernels):
    """Kernels with calls prepared in advance, so that Python's share of a timing is a microsecond or two."""

    def __init__(
        self, layout: Layout, target: str | None = None, schedule: Schedule | None = None, fast: bool = False
    ) -> None:
        built = build(layout, target, schedule, fast)
        super().__init__(layout, built.target, built.path, built.warnings)

    def weights(self, shape: Shape) -> Bytes:
        sample = self.pack(sample_blocks(self.layout, shape.k))
        whole = repeated(sample, shape.rows)
        if self.layout.low_bits:
            for plane, part in zip(planes_of(self.layout, whole), planes_of(self.layout, sample), strict=True):
                plane.reshape(-1, part.size)[...] = part.ravel()
        return whole

    def call(self, shape: Shape, weights: Bytes | None = None) -> Call:
        weights = self.weights(shape) if weights is None else weights
        kernel, null = self._for_batch(shape.tokens), self._ffi.NULL
        rows, k, tokens = len(weights), shape.k, shape.tokens
        w, act = (self._ffi.from_buffer(each.data) for each in (weights, aligned_bytes(kernel.act_size(tokens, k))))
        x, y = (
            self._ffi.from_buffer("float[]", each.data) for each in (activations(shape), np.ones(tokens * rows, "f4"))
        )

        def multiply() -> None:
            kernel.quantize(act, x, k, null, tokens, k)
            kernel.matmul(y, rows, self._ffi.NULL, w, act, rows, tokens, k)  # `self` keeps the library loaded

        return multiply

    def meter(self, shape: Shape, threads: int = 1) -> Callable[[], float]:
        """Gives one reading a call, in 10^9 multiply-adds a second. Each thread has weights of its own."""
        calls = [self.call(shape) for _ in range(threads)]
        return lambda: together(calls, _DURATION) * shape.multiply_adds / 1e9


@dataclass(frozen=True)
class KernelSpeed:
    gemv: Mapping[int, Sample]  # GB/s of weights read from memory, by thread count
    gemm: Sample  # 10^9 multiply-adds a second on one thread


def build_all(layouts: Sequence[Layout], target: str) -> list[HostKernel]:
    return list(in_parallel(lambda layout: HostKernel(layout, target), layouts))


def kernel_speeds(kernels: Sequence[HostKernel], threads: int, rounds: int) -> list[KernelSpeed]:
    def gemv(kernel: HostKernel, count: int) -> Callable[[], float]:
        # The weights are made for each reading, so that a small board holds only one set at a time.
        format, shape = kernel.layout.format, uncached(kernel.layout, threads=count)
        return lambda: kernel.meter(shape, count)() * format.block_bytes / format.block_size

    counts, numbered = sorted({1, threads}), list(enumerate(kernels))
    reads = alternate({(index, count): gemv(kernel, count) for index, kernel in numbered for count in counts}, rounds)
    products = alternate({index: kernel.meter(PREFILL) for index, kernel in numbered}, rounds)
    return [KernelSpeed({count: reads[index, count] for count in counts}, products[index]) for index, _ in numbered]


def timed_costs(makers: Mapping[Name, Callable[[Shape], Call]], ghz: float, rounds: int) -> dict[Name, Cost]:
    """The cycles of an undisturbed core, so each is the best of its readings, or of many the second best: in a virtual
    machine the thread's clock may stand still through a call.

    gemv is the difference between two sizes that fit the cache, which leaves the fixed cost of a call out.
    gemm includes quantising, so that has no cost of its own.
    """
    shapes = (_IN_CACHE, _NEARLY_EMPTY, PREFILL)
    calls = {(name, shape): make(shape) for name, make in makers.items() for shape in shapes}
    times = alternate({key: functools.partial(_best_time, call) for key, call in calls.items()}, rounds)
    rank = 1 if rounds > 3 else 0

    def cost(name: Name) -> Cost:
        full, empty, prefill = (sorted(times[name, shape].values)[rank] * ghz * 1e9 for shape in shapes)
        gemv = (full - empty) / (_IN_CACHE.multiply_adds - _NEARLY_EMPTY.multiply_adds)
        return Cost(gemv, prefill / PREFILL.multiply_adds, 0.0)

    return {name: cost(name) for name in makers}


def _best_time(call: Call) -> float:
    """On the thread's own clock, which stops while other work has the core."""
    readings: list[float] = []
    while sum(readings) < 0.01 and len(readings) < 100:
        start = time.thread_time()
        call()
        readings.append(time.thread_time() - start)
    return min(readings)
