"""Hand-built graphs with flash attention. test_attention.py runs each in a process of its own, with the bridge:

python -m tests.bridge.attention_scenarios SCENARIO [ARGUMENT]
"""

import ctypes
import sys
from ctypes import CFUNCTYPE, POINTER, c_bool, c_int, c_void_p
from dataclasses import replace

import numpy as np
from gguf import GGMLQuantizationType

from layoutc.runtime.hardware.cpu import float_target
from tests.bridge.ggml import Tensor, call, context, from_array, graph_of, new_tensor, op, op_name, scheduler
from tests.support.attention import causal, expected, make_problem, random_problem

rng = np.random.default_rng(0)


def cache_tensor(ctx, name, rows, size):
    """It keeps the array's strides."""
    tensor = new_tensor(ctx, (*rows.shape[:3], size), GGMLQuantizationType[name.upper()].value)
    tensor.data, tensor.nb[1:] = rows.ctypes.data, rows.strides[2::-1]
    return tensor


def node_of(ctx, problem):
    sizes = problem.queries.shape[3], problem.out_shape[3]
    k, v = map(cache_tensor, [ctx] * 2, problem.types, (problem.keys, problem.values), sizes)
    q, mask = cache_tensor(ctx, "f32", problem.queries, sizes[0]), None
    if problem.mask is not None:
        mask = from_array(ctx, problem.mask)
    numbers = float(problem.scale), float(problem.max_bias), float(problem.cap)
    if problem.cell_rows is None:
        node = op("flash_attn_ext", ctx, q, k, v, mask, *numbers)
    else:
        node = op("flash_attn_ext_rows", ctx, q, k, v, mask, from_array(ctx, problem.cell_rows), *numbers)
    if problem.sinks is not None:
        call("ggml_flash_attn_ext_add_sinks", node, from_array(ctx, problem.sinks))
    return node


def compute(ctx, *nodes, threads=2, observer=None, times=1):
    """The tensors have memory of their own, which a scheduler takes only if they name a buffer."""
    sched, graph = scheduler(threads), graph_of(ctx, *nodes)
    everything = call("ggml_backend_cpu_buffer_from_ptr", 64, 1 << 62)
    tensor = call("ggml_get_first_tensor", ctx, result=POINTER(Tensor))
    while tensor:
        tensor.contents.buffer = everything.value
        tensor = call("ggml_get_next_tensor", ctx, tensor.contents, result=POINTER(Tensor))
    call("ggml_backend_sched_set_eval_callback", sched, observer, None)
    for _ in range(times):
        for node in nodes:
            node.array()[...] = np.nan
        assert call("ggml_backend_sched_graph_compute", sched, graph, result=c_int) == 0


def error(node, problem):
    meant = expected(problem, float_target())
    return abs(node.array() - meant).max() / (abs(meant).max() or 1)


def ggml_can_say(problem):
    streams = len(problem.queries), len(problem.keys)
    if problem.cell_rows is None:
        return streams[0] == streams[1] and (problem.mask is not None or not problem.max_bias)
    return streams[1] == 1 and problem.mask is not None and hasattr(ctypes.CDLL(None), "ggml_flash_attn_ext_rows")


def random_nodes(types):
    """Several to a graph, so that they share memory which has to grow."""
    for threads in (1, 2, 3, 5) * 3:
        ctx, problems = context(), list(filter(ggml_can_say, (random_problem(types, rng, 500_000) for _ in range(8))))
        nodes = [node_of(ctx, problem) for problem in problems]
        before = [(node.op, list(node.op_params)) for node in nodes]
        compute(ctx, *nodes, threads=threads, times=2)
        assert max(map(error, nodes, problems), default=0) < 2e-5
        assert [(node.op, list(node.op_params)) for node in nodes] == before
        call("ggml_free", ctx)


def usual_problem(types="f16", **changes):
    return make_problem(types, rng, 5, 256, mask=causal(5, 256), **changes)


def every_feature():
    """Without the bridge, this holds the reference to ggml."""
    plain = usual_problem(sharing=3)
    distances = np.where(plain.mask == 0, -np.arange(256)[::-1] / 8, -np.inf).astype(np.float16)
    sinks = np.float32(6 + rng.standard_normal(6))
    for changes in ({}, {"cap": 2}, {"sinks": sinks}, {"max_bias": 8, "mask": distances}):
        ctx, problem = context(), replace(plain, **changes)
        compute(ctx, node := node_of(ctx, problem))
        assert error(node, problem) < 0.01 and (not changes or error(node, plain) > 0.1)


def quantised_keys():
    """ggml rounds queries to bytes as well, so it is nearer to our reference for that than to the exact result."""
    ctx, problem = context(), usual_problem("q8_0/f32")
    compute(ctx, node := node_of(ctx, problem))
    rounded, exact = (abs(node.array() - expected(problem, target)).mean() for target in ("neon-dotprod", "neon"))
    assert rounded < exact / 5


def observed():
    ctx, problem, seen = context(), usual_problem(cap=2), []

    @CFUNCTYPE(c_bool, POINTER(Tensor), c_bool, c_void_p)
    def observer(node, ask, _):
        seen.append(
            (op_name(node.contents), list(node.contents.op_params), ask or error(node.contents, problem) < 2e-5)
        )
        return True

    compute(ctx, node := node_of(ctx, problem), observer=observer)
    assert seen == [("FLASH_ATTN_EXT", list(node.op_params), True)] * 2


def usual(change="nothing"):
    """ggml itself ignores the parameter and the input."""
    ctx, problem = context(), usual_problem(sizes=(16, 16) if change == "small heads" else (64, 64))
    node = node_of(ctx, problem)
    if change == "a new parameter":
        node.op_params[9] = 1
    if change == "a new input":
        node.src[7] = ctypes.pointer(new_tensor(ctx, (1,)))
    compute(ctx, node)
    assert error(node, problem) < 0.01


def another_type():
    ctx = context()
    k = new_tensor(ctx, (1, 1, 256, 256), GGMLQuantizationType.Q6_K.value)
    ctypes.memset(k.data, 0, k.nb[3])
    v, q = from_array(ctx, np.ones((256, 32), np.float16)), from_array(ctx, np.ones((1, 256), np.float32))
    compute(ctx, node := op("flash_attn_ext", ctx, q, k, v, None, 1.0, 0.0, 0.0))
    assert np.allclose(node.array(), 1)


if __name__ == "__main__":
    call("ggml_cpu_init")
    globals()[sys.argv[1]](*sys.argv[2:])
