"""Generated attention on numpy arrays, through cffi, on the calling thread."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from cffi import FFI
from numpy.typing import NDArray

from layoutc.compiler.attention.reference import Problem
from layoutc.compiler.headers import declarations
from layoutc.errors import LayoutcError
from layoutc.runtime.kernels import aligned_bytes
from layoutc.runtime.objects import AttentionObject
from layoutc.runtime.toolchain import find_compiler, loadable


@cache
def attention_ffi() -> FFI:
    ffi = FFI()
    ffi.cdef(declarations("kernel.h", "team.h", "attention/attention.h"))
    return ffi


def c_problem(problem: Problem, out: NDArray[np.float32] | None) -> Any:
    """It points into the arrays, which must outlive it."""
    ffi, (streams, tokens, heads, value_size) = attention_ffi(), problem.out_shape

    def pointer(array: NDArray[Any] | None) -> Any:
        return ffi.cast("void *", 0 if array is None else array.ctypes.data)

    def rows(array: NDArray[Any] | None) -> tuple[Any, ...]:
        return pointer(array), *(() if array is None else array.strides[2::-1])

    mask_streams, mask_heads = (1, 1) if problem.mask is None else problem.mask.shape[:2]
    sizes = streams, tokens, heads, problem.cells, *problem.keys.shape[:2], mask_streams, mask_heads
    cell_rows = None if problem.cell_rows is None else problem.cell_rows[:, None, None]
    arrays = map(rows, (problem.queries, problem.keys, problem.values, problem.mask, cell_rows))
    rest = pointer(problem.sinks), problem.scale, problem.cap, problem.max_bias, pointer(out)
    return ffi.new("struct layoutc_attention_problem *", (*sizes, problem.queries.shape[3], value_size, *arrays, *rest))


def prepared(problem: Problem, target: str) -> Callable[[], NDArray[np.float32]]:
    """Each call solves the problem again, into the same array. This CPU must run the attention target."""
    kernel, ffi = AttentionObject(problem.types, target), FFI()
    ffi.include(attention_ffi())
    ffi.cdef(f"extern struct layoutc_attention {kernel.symbol};")
    library = ffi.dlopen(str(loadable(kernel.library(find_compiler()))))
    code, out = getattr(library, kernel.symbol), np.empty(problem.out_shape, np.float32)
    given = c_problem(problem, out)
    if refusal := code.refusal(given):
        raise LayoutcError(f"attention cannot take this shape: {os.fsdecode(ffi.string(refusal))}")
    wanted, counter = code.scratch(given, 1), ffi.new("int32_t *")
    memory = {"shared": aligned_bytes(wanted.shared), "own": aligned_bytes(wanted.own)}
    pointers = {name: ffi.cast("char *", array.ctypes.data) for name, array in memory.items()}
    team = ffi.new("struct layoutc_team *", {"threads": 1, "counter": counter, **pointers})

    def solve(kept_alive: object = (problem, library, memory)) -> NDArray[np.float32]:
        counter[0] = 0
        code.attend(given, team)
        return out

    return solve
