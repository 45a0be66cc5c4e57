"""Plain weights that a loader offers to repack, and then uses in other ways. They run as those of scenarios.py do."""

import ctypes
import mmap
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_size_t

import numpy as np

from tests.bridge.ggml import File, call, compute, context, from_array, new_tensor, op, scheduler
from tests.bridge.scenarios import TALL, activations, assert_product, matrices, model, read_back


def offered(is_used=True):
    """In ggml's own memory, after the question that llama.cpp's loader asks. Gives its bytes too."""
    described, ctx = File(sys.argv[2], load=False)[TALL], context(no_alloc=True)
    cpu = call("ggml_backend_get_device", call("ggml_backend_cpu_init"))
    registry = call("ggml_backend_dev_backend_reg", cpu)
    lister = call("ggml_backend_reg_get_proc_address", registry, "ggml_backend_dev_get_extra_bufts")
    repacking = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(lister.value)(cpu)[0]
    kind = ctypes.c_void_p(repacking) if repacking else call("ggml_backend_cpu_buffer_type")
    described.buffer = call("ggml_backend_buft_alloc_buffer", kind, 0).value
    question = op("mul_mat", ctx, described, new_tensor(ctx, (512, described.ne[0])))
    assert call("ggml_backend_dev_supports_op", cpu, question, result=c_bool) == (not repacking)
    described.buffer = None

    own = context(no_alloc=True)
    weights = op("set_name", op("dup_tensor", own, described), TALL)
    call("ggml_backend_alloc_ctx_tensors_from_buft", own, call("ggml_backend_cpu_buffer_type"))
    size = call("ggml_nbytes", weights, result=c_size_t)
    original = np.frombuffer(ctypes.string_at(model()[TALL].data, size), np.uint8)
    call("ggml_backend_tensor_set", weights, original, 0, size)
    if is_used:
        check(weights, matrices(TALL)[0])
        assert is_released(weights)
    return weights, original


def is_released(weights):
    return not any(ctypes.string_at(weights.data + 2 * mmap.PAGESIZE, 64))


def check(weights, expected):
    for tokens in (1, 40):
        ctx, x = context(), activations(tokens, weights.ne[0])
        assert_product(compute(ctx, op("mul_mat", ctx, weights, from_array(ctx, x))), expected, x)


def raced():
    """Several contexts meet it in their first graphs, while one of them is releasing its pages."""
    for _ in range(20):
        (weights, _), x, start = offered(is_used=False), activations(5, 512), threading.Barrier(4)
        contexts = [context() for _ in range(start.parties)]
        nodes = [op("mul_mat", ctx, weights, from_array(ctx, x)) for ctx in contexts]
        with ThreadPoolExecutor(start.parties) as pool:
            results = list(
                pool.map(lambda ctx, node, start=start: (start.wait(), compute(ctx, node))[1], contexts, nodes)
            )
        for result in results:
            assert_product(result, matrices(TALL)[0], x)
        assert is_released(weights)


def read():
    weights, original = offered()
    assert np.array_equal(read_back(weights, 0, len(original)), original)
    check(weights, matrices(TALL)[0])


def looked_up():
    (weights, _), ctx, rows = offered(), context(), np.array([1000, 3, 2063], np.int32)
    found = compute(ctx, op("get_rows", ctx, weights, from_array(ctx, rows)))
    assert np.array_equal(found[0, 0], matrices(TALL)[0][rows]) and is_released(weights)


def observed_later():
    weights, original = offered()
    call("ggml_backend_sched_set_eval_callback", scheduler(), ctypes.CFUNCTYPE(c_bool)(lambda: False), None)
    assert ctypes.string_at(weights.data, len(original)) == original.tobytes()


def viewed():
    (weights, _), ctx = offered(), context()
    check(op("view_2d", ctx, weights, 512, 1000, weights.nb[1], 500 * weights.nb[1]), matrices(TALL)[0][500:1500])


def aliased():
    """As ggml_opt makes its own graph."""
    weights, _ = offered()
    alias = op("dup_tensor", context(no_alloc=True), weights)
    alias.data, alias.buffer, alias.op_params = weights.data, weights.buffer, weights.op_params
    check(alias, matrices(TALL)[0])


def written():
    weights, original = offered()
    call("ggml_backend_tensor_set", weights, original, 700 * weights.nb[1], weights.nb[1])
    expected = matrices(TALL)[0].copy()
    expected[700] = expected[0]
    check(weights, expected)


def written_in_a_graph():
    (weights, _), ctx = offered(), context()
    first, later = (op("view_2d", ctx, each, 512, 1, each.nb[1], row * each.nb[1]) for each, row in
                    ((model()[TALL], 0), (weights, 700)))  # fmt: skip
    graph = call("ggml_new_graph", ctx)
    call("ggml_build_forward_expand", graph, op("cpy", ctx, first, later))
    call("ggml_graph_compute_with_ctx", ctx, graph, 2)
    expected = matrices(TALL)[0].copy()
    expected[700] = expected[0]
    check(weights, expected)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
