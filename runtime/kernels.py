"""Generated C on numpy arrays, through cffi. Every call releases the GIL, and any object may be shared by threads."""

import operator
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cffi import FFI
from numpy.typing import ArrayLike, NDArray

from layoutc.compiler import reference
from layoutc.compiler.headers import declarations
from layoutc.compiler.model import Layout
from layoutc.compiler.schedule import Schedule
from layoutc.errors import LayoutcError
from layoutc.runtime.building import kernel_library, kernel_text, repack_library
from layoutc.runtime.hardware.cpu import host_target, runnable_targets, why_not_runnable
from layoutc.runtime.toolchain import CompileError, NoCompilerError, find_compiler, loadable

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
ACT_ALIGNMENT = 64
_REPACK = "void {}(void *, const void *, int64_t, int64_t);"


class LayoutWarning(UserWarning):
    """The layout gives right answers on this target, but slowly."""


class ArrayError(LayoutcError, ValueError):
    """An array of the wrong type or shape."""


class _Extent(NamedTuple):
    """An array's place in memory."""

    start: int
    stop: int
    shape: tuple[int, ...]
    is_contiguous: bool


class _PackedMatrices:
    """Where `pack` has written. Bit planes span a whole matrix, so only those very bytes are a matrix again."""

    def __init__(self) -> None:
        self._extents: dict[int, list[_Extent]] = {}  # by the id of the array that owns them, the latest first
        self._lock = threading.Lock()

    def add(self, packed: Bytes) -> None:
        owner, new = _owner(packed), _extent(packed)
        with self._lock:
            if id(owner) not in self._extents:
                weakref.finalize(owner, self._extents.pop, id(owner))
            earlier = self._extents.get(id(owner), [])
            self._extents[id(owner)] = [new, *(old for old in earlier if old.start < new.start or old.stop > new.stop)]

    def is_cut_by(self, array: Bytes) -> bool:
        given = _extent(array)
        extents = self._extents.get(id(_owner(array)), [])
        return given != next((each for each in extents if each.start < given.stop and given.start < each.stop), given)


class Repacker:
    """Moves weights between a layout and its source. This class does so with numpy; its subclasses call C."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._in_planes = _PackedMatrices()

    def pack(self, blocks: Bytes, out: Bytes | None = None) -> Bytes:
        """uint8 [rows, bytes per row] to the same shape, interleaved. More leading axes (experts) are allowed."""
        packed = self._repack("pack", blocks, out)
        if self.layout.low_bits and packed.size:
            self._in_planes.add(packed)
        return packed

    def unpack(self, packed: Bytes, out: Bytes | None = None) -> Bytes:
        self._refuse_slice_of_planes(packed)
        return self._repack("unpack", packed, out)

    def _repack(self, way: str, weights: Bytes, out: Bytes | None) -> Bytes:
        weights, rows, k = self._matrix(weights) if self.layout.low_bits else self._weights(weights)
        result = self._output(out, weights.shape, np.uint8, weights)
        if weights.size:
            self._move(way, result.reshape(rows, -1), weights.reshape(rows, -1), k)
        return result

    def _move(self, way: str, to: Bytes, start: Bytes, k: int) -> None:
        (reference.pack if way == "pack" else reference.unpack)(self.layout, start, to)

    def _weights(self, weights: Bytes) -> tuple[Bytes, int, int]:
        """The array, made contiguous, with its count of rows and its k."""
        weights, layout, format = np.asarray(weights), self.layout, self.layout.format
        if weights.dtype != np.uint8 or weights.ndim < 2:
            raise self._error(f"weights must be uint8 [rows, bytes per row], not {_describe(weights)}")
        *_, rows, row_bytes = weights.shape
        if row_bytes % format.block_bytes or not row_bytes:
            raise self._error(f"a row of {row_bytes} bytes is not made of blocks of {format.block_bytes} bytes")
        if rows % layout.rows:
            raise self._error(f"{rows} rows are not a multiple of the layout's {layout.rows}")
        k = row_bytes // format.block_bytes * format.block_size
        return np.ascontiguousarray(weights), weights.size // row_bytes, k

    def _matrix(self, packed: Bytes) -> tuple[Bytes, int, int]:
        if np.ndim(packed) > 2:
            raise self._error(f"give one matrix at a time, not {_describe(np.asarray(packed))}")
        return self._weights(packed)

    def _refuse_slice_of_planes(self, packed: Bytes) -> None:
        packed = np.asarray(packed)
        if self.layout.low_bits and packed.ndim == 2 and packed.size and self._in_planes.is_cut_by(packed):
            raise self._error("these rows hold the wrong parts of their bit planes; pack them by themselves, with out=")

    def _output(
        self, out: NDArray[Any] | None, shape: tuple[int, ...], dtype: type[np.generic], *inputs: NDArray[Any]
    ) -> NDArray[Any]:
        if out is None:
            return np.empty(shape, dtype)
        if not isinstance(out, np.ndarray) or out.dtype != dtype or out.shape != shape or not out.flags.carray:
            raise self._error(f"out must be a writable, contiguous {np.dtype(dtype)} array of shape {list(shape)}")
        if any(np.may_share_memory(out, each) for each in inputs):
            raise self._error("out may not overlap an input")
        return out

    def _error(self, cause: str) -> ArrayError:
        return ArrayError(f"{self.layout.name}: {cause}")


class _CompiledRepacker(Repacker):
    def __init__(self, layout: Layout, path: Path, prefix: str, declarations: str = "") -> None:
        super().__init__(layout)
        self._prefix = prefix
        self._ffi = FFI()
        self._ffi.cdef(declarations + _REPACK.format(f"{prefix}_pack") + _REPACK.format(f"{prefix}_unpack"))
        try:
            self._library: Any = self._ffi.dlopen(str(loadable(path)))
        except OSError as error:
            raise NoCompilerError(
                f"{path}: cannot load the compiled kernels ({error}). If programs may not run from that folder, "
                "set LAYOUTC_CACHE to another."
            ) from error

    def _move(self, way: str, to: Bytes, start: Bytes, k: int) -> None:
        move = getattr(self._library, f"{self._prefix}_{way}")
        move(self._pointer(to), self._pointer(start), len(start), k)

    def _pointer(self, array: NDArray[Any]) -> Any:
        """The caller keeps the array alive."""
        return self._ffi.cast("void *", array.ctypes.data)


class Kernels(_CompiledRepacker):
    """One layout, compiled for one target."""

    def __init__(self, layout: Layout, target: str, path: Path, warnings: Iterable[str] = ()) -> None:
        super().__init__(
            layout, path, layout.name, declarations("kernel.h") + f"extern struct layoutc_kernel {layout.name}_kernel;"
        )
        self.target, self.path, self.warnings = target, path, tuple(warnings)
        self._kernel = getattr(self._library, f"{layout.name}_kernel")
        self._rounds = bool(self._kernel.rounding)

    def __repr__(self) -> str:
        return f"<Kernels {self.layout.name} for {self.target}>"

    def matmul(self, packed: Bytes, x: Floats, out: Floats | None = None) -> Floats:
        """float32 [tokens, k] to float32 [tokens, rows]; in general, [..., k] to [..., rows]."""
        self._refuse_slice_of_planes(packed)
        packed, rows, k = self._matrix(packed)
        x = np.asarray(x)
        if x.dtype != np.float32 or x.shape[-1:] != (k,):
            raise self._error(f"x must be float32 [tokens, {k}] for these weights, not {_describe(x)}")
        x = np.require(x, requirements=["C", "A"])
        y = self._output(out, (*x.shape[:-1], rows), np.float32, packed, x)
        if y.size:
            tokens, null = x.size // k, self._ffi.NULL
            kernel = self._for_batch(tokens)
            act = aligned_bytes(kernel.act_size(tokens, k))
            kernel.quantize(self._pointer(act), self._pointer(x), k, null, tokens, k)
            kernel.matmul(self._pointer(y), rows, null, self._pointer(packed), self._pointer(act), rows, tokens, k)
        return y

    def _for_batch(self, tokens: int) -> Any:
        exact = self._kernel
        if exact.rounding and tokens >= exact.fewest_rounded:
            return exact.rounding
        return exact.batched if exact.batched and tokens >= exact.fewest_batched else exact

    def dequantize(self, packed: Bytes, rows: ArrayLike | None = None) -> Floats:
        """The weights of the given rows, or of all: float32 [..., k], with the shape of `rows` in front."""
        self._refuse_slice_of_planes(packed)
        packed, count, k = self._matrix(packed)
        wanted = np.arange(count) if rows is None else np.asarray(rows)
        if wanted.size and (wanted.dtype.kind not in "iu" or wanted.min() < 0 or wanted.max() >= count):
            raise self._error(f"rows must be integers from 0 to {count - 1}")
        y = np.empty((*wanted.shape, k), np.float32)
        planes = list(map(self._pointer, reference.planes_of(self.layout, packed))) if count else []
        look_up = (self._kernel.planes or self._kernel).dequantize_row
        for to, row in zip(y.reshape(-1, k), wanted.flat, strict=True):
            look_up(self._pointer(to), *planes, operator.index(row), k)
        return y


def build(layout: Layout, target: str | None = None, schedule: Schedule | None = None, fast: bool = False) -> Kernels:
    """Compiles the layout, or finds it in the cache. Its warnings are left in `.warnings`."""
    target = target or host_target()
    if reason := why_not_runnable(target):
        raise LayoutcError(f"cannot run {target} here: {reason}. Choose from {', '.join(runnable_targets())}.")
    path = kernel_library(layout, target, find_compiler(), schedule, fast)
    return Kernels(layout, target, path, kernel_text(layout, target, schedule, fast).warnings)


def repacker(layout: Layout) -> Repacker:
    """The same bytes either way: from C, or more slowly from numpy if there is no compiler."""
    try:
        return _CompiledRepacker(layout, repack_library(layout, find_compiler()), "repack")
    except (NoCompilerError, CompileError, OSError):  # such as a cache on a full disk
        return Repacker(layout)


def aligned_bytes(size: int) -> Bytes:
    spacious = np.empty(size + ACT_ALIGNMENT, np.uint8)
    return spacious[-spacious.ctypes.data % ACT_ALIGNMENT :][:size]


def _owner(array: NDArray[Any]) -> NDArray[Any]:
    return _owner(array.base) if isinstance(array.base, np.ndarray) else array


def _extent(array: NDArray[Any]) -> _Extent:
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(min(reach, 0) for reach in reaches)
    return _Extent(start, start + sum(map(abs, reaches)) + array.itemsize, array.shape, array.flags.c_contiguous)


def _describe(array: NDArray[Any]) -> str:
    return f"{array.dtype} {list(array.shape)}"
