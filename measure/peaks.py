"""What this machine can do at best: read memory, and multiply-add bytes. Measured once, then cached."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from heapq import nlargest
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutc.compiler.targets import target_named
from layoutc.measure.results import cached_json
from layoutc.measure.timing import seconds, together
from layoutc.runtime.cache import cache_dir, cached
from layoutc.runtime.hardware.allowance import usable_cpus, usable_memory
from layoutc.runtime.hardware.cpu import host_name, runnable_targets
from layoutc.runtime.threads import at_once
from layoutc.runtime.toolchain import NoCompilerError, find_compiler, loadable

_PROBES = Path(__file__).with_suffix(".c")
_DECLARATIONS = """uint64_t probe_read(const void *, size_t, size_t, size_t, int);
    int64_t probe_clock(int64_t); int64_t probe_dot(int64_t);"""
# Streams, bytes ahead and level of cache: every CPU has its own best. They take in all that the kernels can do.
_PATTERNS = [(streams, 0, 0) for streams in (1, 4, 8)] + list(product((1, 2, 4, 8), (512, 2048, 4096, 8192), (1, 2)))
_FINALISTS = 3
_TRIES = 3  # a limit is the best of these: other work only ever lowers a reading
_MIB = 1 << 20
_Reader = Callable[[NDArray[np.uint8]], object]
_most_bytes = ContextVar("most_bytes", default=1 << 40)


@dataclass(frozen=True)
class Peaks:
    bandwidth: Mapping[int, float]  # GB/s read, by thread count
    ghz: float | None  # None with no C compiler
    dot_peak: Mapping[str, float]  # 10^9 multiply-adds a second on one core, by target; empty with no C compiler

    @property
    def threads(self) -> int:
        return max(self.bandwidth)

    def read_bandwidth(self, threads: int | None = None) -> float:
        """GB/s with that many threads, or with the best number."""
        if threads is None:
            return max(self.bandwidth.values())
        return float(np.interp(threads, list(self.bandwidth), list(self.bandwidth.values())))


def host_peaks(refresh: bool = False) -> Peaks:
    """`refresh` measures again, and replaces the cached figures."""
    cpus = usable_cpus()  # containers with other limits may share this cache
    probes = [_probes_text(target) for target in runnable_targets()]
    key = ["limits", probes, host_name(), cpus, _affordable_bytes(cpus), _has_compiler()]
    saved = cached_json(key, lambda: asdict(measure()), refresh)
    return Peaks({int(threads): rate for threads, rate in saved["bandwidth"].items()}, saved["ghz"], saved["dot_peak"])


def measure() -> Peaks:
    if not _has_compiler():
        return Peaks(_bandwidth([np.max]), None, {})
    ffi, probes = _probes(runnable_targets()[0])

    def read(pattern: tuple[int, ...], data: NDArray[np.uint8]) -> object:
        return probes.probe_read(ffi.from_buffer(data), data.nbytes, *pattern)

    bandwidth = _bandwidth([functools.partial(read, pattern) for pattern in _PATTERNS])
    rates = {name: _billions_a_second(_probes(name)[1].probe_dot) for name in runnable_targets()}
    return Peaks(
        bandwidth, _billions_a_second(probes.probe_clock), {name: peak for name, peak in rates.items() if peak}
    )


def uncached_bytes(threads: int = 1) -> int:
    """Many times the caches that so many threads reach, yet small enough for a small board."""
    return min(_affordable_bytes(threads), _most_bytes.get())


def _affordable_bytes(threads: int) -> int:
    return min((512 + 16 * threads) * _MIB, usable_memory() // 8 // _MIB * _MIB)


@contextmanager
def streaming_at_most(size: int) -> Iterator[None]:
    """For a caller with a memory limit of its own. Bandwidth reads too high if the caches hold much of `size`."""
    token = _most_bytes.set(size)
    try:
        yield
    finally:
        _most_bytes.reset(token)


def _bandwidth(readers: Sequence[_Reader]) -> dict[int, float]:
    """With whichever reader is best. All are tried on one thread and on every CPU, and the leaders in between too."""
    cpus = usable_cpus()
    data = np.empty(uncached_bytes(cpus), np.uint8)
    # Under NUMA, pages go to the node of the thread that first writes them.
    at_once(lambda part: part.fill(1), np.array_split(data, cpus))

    def rate(threads: int, reader: _Reader) -> float:
        share = len(data) // threads // 4096 * 4096
        jobs = [functools.partial(reader, data[index * share : (index + 1) * share]) for index in range(threads)]
        return together(jobs, 0.02) * share / 1e9

    leaders = {
        each for threads in {1, cpus} for each in nlargest(_FINALISTS, readers, functools.partial(rate, threads))
    }
    counts = sorted({cpus, *(1 << power for power in range(cpus.bit_length()))})
    return {threads: max(rate(threads, each) for _ in range(_TRIES) for each in leaders) for threads in counts}


def _billions_a_second(probe: Callable[[int], int]) -> float:
    steps = 100_000
    return probe(steps) / min(seconds(lambda: probe(steps)) for _ in range(10 * _TRIES)) / 1e9


def _has_compiler() -> bool:
    try:
        find_compiler()
        loadable(cache_dir())
    except NoCompilerError:
        return False
    return True


def _probes_text(target: str) -> str:
    if (isa := target_named(target).isa) is None:
        return _PROBES.read_text()
    dot = isa.cheapest_dot(max(isa.gemv_tokens), isa.chunk)
    definitions = {
        "DOT(sum, w, x)": dot.spelling,
        "SUMS": "narrow" if dot.narrow else "ints",
        "PRODUCTS": isa.vector_bytes * dot.tokens,
    }
    macros = "".join(f"#define {name} {text}\n" for name, text in definitions.items())
    return isa.prelude + macros + _PROBES.read_text()


def _probes(target: str) -> tuple[Any, Any]:
    import cffi

    compiler, flags = find_compiler(), ["-O2", "-shared", "-fPIC", *target_named(target).flags]

    def build(path: Path) -> None:
        path.with_suffix(".c").write_text(_probes_text(target))
        compiler.run([*flags, path.with_suffix(".c"), "-o", path])

    ffi = cffi.FFI()
    ffi.cdef(_DECLARATIONS)
    library = cached(["probes", _probes_text(target), compiler.identity, *flags], ".so", build)
    return ffi, ffi.dlopen(str(loadable(library)))
