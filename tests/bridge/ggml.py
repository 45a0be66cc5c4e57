"""Just enough of ggml, through ctypes, for the hand-built graphs of scenarios.py. It holds no test."""

import ctypes
from ctypes import POINTER, Structure, c_bool, c_char, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p

import numpy as np

F32, F16, I32 = 0, 1, 26


class Tensor(Structure):
    @property
    def shape(self):
        return tuple(self.ne)[::-1]

    def array(self, dtype=np.float32):
        """The memory of a contiguous tensor, in numpy's order."""
        size = int(np.prod(self.shape)) * np.dtype(dtype).itemsize
        return np.frombuffer((c_char * size).from_address(self.data), dtype).reshape(self.shape)


Tensor._fields_ = [
    *[("type", c_int), ("buffer", c_void_p), ("ne", c_int64 * 4), ("nb", c_size_t * 4), ("op", c_int)],
    *[("op_params", c_int * 16), ("flags", c_int), ("src", POINTER(Tensor) * 10), ("view_src", c_void_p)],
    *[("view_offs", c_size_t), ("data", c_void_p), ("name", c_char * 64)],
]


class ContextParams(Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class FileParams(Structure):
    _fields_ = (("no_alloc", c_bool), ("context", POINTER(c_void_p)))


def _argument(value):
    if isinstance(value, Tensor):
        return ctypes.byref(value)
    if isinstance(value, np.ndarray):
        return c_void_p(value.ctypes.data)
    if isinstance(value, str):
        return value.encode()
    return {int: c_int64, float: c_float}.get(type(value), lambda same: same)(value)


def call(name, *args, result=c_void_p):
    """Looks in the global scope, as a linked program does, so the bridge comes first."""
    function = ctypes.CDLL(None)[name]
    function.restype = result
    value = function(*map(_argument, args))
    return c_void_p(value) if result is c_void_p else value


def op(name, *args):
    return call(f"ggml_{name}", *args, result=POINTER(Tensor)).contents


def op_name(tensor):
    return call("ggml_op_desc", tensor, result=c_char_p).decode()


def context(no_alloc=False):
    return call("ggml_init", ContextParams(256 << 20, None, no_alloc))


def new_tensor(ctx, shape, type=F32):
    return op("new_tensor", ctx, type, len(shape), np.array(shape[::-1], np.int64))


def from_array(ctx, array):
    tensor = new_tensor(ctx, array.shape, {np.float32: F32, np.float16: F16, np.int32: I32}[array.dtype.type])
    tensor.array(array.dtype)[...] = array
    return tensor


def graph_of(ctx, *results):
    graph = call("ggml_new_graph", ctx)
    for result in results:
        call("ggml_build_forward_expand", graph, result)
    return graph


def compute(ctx, result, threads=2):
    """With no scheduler. The output starts as NaN, so that a row that nobody wrote shows."""
    result.array()[...] = np.nan
    assert call("ggml_graph_compute_with_ctx", ctx, graph_of(ctx, result), threads, result=c_int) == 0
    return result.array()


def scheduler(threads=2):
    backend = call("ggml_backend_cpu_init")
    call("ggml_backend_cpu_set_n_threads", backend, threads)
    return call("ggml_backend_sched_new", (c_void_p * 1)(backend), None, 1, 2048, False, False)


class File:
    """A GGUF file's tensors: read with the header, or, with `load` false, left without memory."""

    def __init__(self, path, load=True):
        self.context = c_void_p()
        self.handle = call("gguf_init_from_file", path, FileParams(not load, ctypes.pointer(self.context)))
        if not self.handle:
            raise SystemExit(f"cannot open {path}")

    def __getitem__(self, name):
        return op("get_tensor", self.context, name)
