"""Hand-built ggml graphs. test_graphs.py runs each in a process of its own, with the bridge preloaded:

python -m tests.bridge.scenarios SCENARIO PLAIN.gguf REWRITTEN.gguf [ARGUMENT]
"""

import ctypes
import sys
import threading
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_int, c_size_t, c_void_p
from functools import cache, partial, reduce

import numpy as np

from layoutc.runtime.attending import attention_ffi
from tests.bridge.ggml import (
    F16,
    F32,
    I32,
    File,
    FileParams,
    call,
    compute,
    context,
    from_array,
    graph_of,
    new_tensor,
    op,
    op_name,
    scheduler,
)

DENSE, TALL, LONG = "blk.0.attn_q.weight", "blk.0.ffn_up.weight", "blk.0.ffn_down.weight"
SHORT = [f"blk.{layer}.attn_k.weight" for layer in range(3)]
EXPERTS = ["blk.0.ffn_up_exps.weight", "blk.0.ffn_down_exps.weight"]
SMALL_BLOCKS, TABLE = "blk.0.attn_v.weight", "token_embd.weight"
HEAD, RAGGED_EXPERTS = "blk.1.ffn_up.weight", "blk.1.ffn_up_exps.weight"  # their last rows fill no tile
FEW_BITS = {
    f"blk.{layer}.attn_output.weight": type
    for layer, type in enumerate(("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0"))
}
TENSORS = {  # type, and shape in GGUF order
    DENSE: ("Q4_K", (512, 48)),
    TALL: ("Q4_K", (512, 2064)),
    LONG: ("Q6_K", (768, 80)),
    SHORT[0]: ("Q4_K", (256, 8)),
    SHORT[1]: ("Q4_K", (256, 16)),
    SHORT[2]: ("Q4_K", (256, 24)),
    EXPERTS[0]: ("Q4_K", (256, 176, 6)),
    EXPERTS[1]: ("Q4_0", (96, 48, 6)),
    SMALL_BLOCKS: ("Q8_0", (256, 32)),
    TABLE: ("Q4_K", (256, 16)),
    HEAD: ("Q4_K", (512, 531)),
    RAGGED_EXPERTS: ("Q4_K", (256, 21, 6)),
}
rng = np.random.default_rng(0)


@cache
def model():
    return File(sys.argv[3])


@cache
def matrices(name):
    """[matrix, row, k], as stock ggml decodes them from the plain file."""
    ctx, weights = context(), File(sys.argv[2])[name]
    ids = from_array(ctx, np.tile(np.arange(weights.ne[1], dtype=np.int32), (weights.ne[2], 1)))
    return compute(ctx, op("get_rows", ctx, weights, ids))[0].astype(np.float64)


def whole_numbers(*shape):
    x = rng.integers(-127, 128, shape).astype(np.float32)
    x[..., ::32] = 127
    return x


def activations(*shape):
    """Every vector differs, and quantises exactly in blocks of any size."""
    return whole_numbers(*shape) * np.exp2(rng.integers(-9, -5, (*shape[:-1], 1))).astype(np.float32)


def assert_product(y, weights, x):
    """`weights` is [..., row, k], and broadcasts against x's leading axes."""
    expected, scale = ((a @ b[..., None])[..., 0] for a, b in ((weights, x), (abs(weights), abs(x))))
    assert (abs(y.reshape(expected.shape) - expected) <= 2e-5 * scale).all()


def product(ctx, name, x):
    return op("mul_mat", ctx, model()[name], from_array(ctx, x))


def check_product(name, tokens, threads):
    ctx, x = context(), activations(tokens, model()[name].ne[0])
    node = product(ctx, name, x)
    for _ in range(2):  # llama.cpp runs a graph again and again
        assert_product(compute(ctx, node, threads), matrices(name)[0], x)
    call("ggml_free", ctx)


def check_experts(name, tokens, broadcast, threads, ids=None):
    ctx, weights = context(), model()[name]
    ids = np.array([rng.permutation(6)[:3] for _ in range(tokens)] if ids is None else ids, np.int32)
    x = activations(tokens, 1 if broadcast else 3, weights.ne[0])
    wider = from_array(ctx, np.pad(ids, ((0, 0), (0, 3)), constant_values=99))  # as top-k leaves them
    node = op("mul_mat_id", ctx, weights, from_array(ctx, x), op("view_2d", ctx, wider, 3, tokens, wider.nb[1], 0))
    assert_product(compute(ctx, node, threads), matrices(name)[ids] * (ids >= 0)[..., None, None], x)
    call("ggml_free", ctx)


def leftover_batches():
    for tokens in (*range(1, 10), 15, 17, 19, 33, 150):
        for name in (DENSE, LONG):
            check_product(name, tokens, threads=3)
        for name in EXPERTS:
            for broadcast in (False, True):
                check_experts(name, tokens, broadcast, threads=3)


def last_rows():
    for tokens, threads in ((1, 1), (1, 26), (3, 2), (19, 3), (150, 6)):
        check_product(HEAD, tokens, threads)
        for broadcast in (False, True):
            check_experts(RAGGED_EXPERTS, tokens, broadcast, threads)


def calibrating():
    """A large graph, run until each size of batch has its choice."""
    weights = in_backend_memory(TALL)
    for tokens, graphs in ((1, 24), (3, 18), (128, 5)):
        ctx, sched, x = context(no_alloc=True), scheduler(), constant(activations(tokens, 512))
        total = reduce(partial(op, "add", ctx), (op("mul_mat", ctx, weights, x) for _ in range(64)))
        graph, results = graph_of(ctx, total), set()
        for _ in range(graphs):
            assert call("ggml_backend_sched_graph_compute", sched, graph, result=c_int) == 0
            results.add(total.array().tobytes())
        assert len(results) == 1


def fast():
    for name in (TALL, LONG, SMALL_BLOCKS, HEAD):
        check_product(name, 31, threads=3)
        ctx, x = context(), activations(77, model()[name].ne[0])
        node, wanted = product(ctx, name, x), x @ matrices(name)[0].T
        y = compute(ctx, node, 1).reshape(77, -1).copy()
        assert np.allclose(compute(ctx, node, 14).reshape(77, -1), y, 1e-5, 1e-5 * abs(y).max())
        print(np.linalg.norm(y - wanted) / np.linalg.norm(wanted))
    check_experts(EXPERTS[0], 63, False, threads=2)  # on average an expert has too few
    ctx, x, ids = context(), activations(200, 1, 256), rng.integers(0, 6, (200, 3), np.int32)
    y = compute(ctx, op("mul_mat_id", ctx, model()[EXPERTS[0]], from_array(ctx, x), from_array(ctx, ids)), 3)
    wanted = (matrices(EXPERTS[0])[ids] @ x[..., None])[..., 0]
    print(np.linalg.norm(y.reshape(wanted.shape) - wanted) / np.linalg.norm(wanted))


def few_bits():
    for name in FEW_BITS:
        for tokens in (1, 3, 40):
            check_product(name, tokens, threads=2)


def thread_counts():
    for threads in (1, 3, 6, 26, 64, 128):
        for name in SHORT:
            check_product(name, 1, threads)
        check_product(TALL, 1, threads)
        check_product(DENSE, 131, threads)
        check_experts(EXPERTS[0], 1, False, threads)
        check_experts(EXPERTS[0], 19, True, threads)


def same_numbers_as_ggml():
    """On every path, with scales that f16 cannot hold. Leaving those unrounded would differ by 2e-4."""
    ctx, plain = context(), File(sys.argv[2])

    def check(function, name, x, *ids):
        x[..., 1::2] = np.clip(x[..., 1::2], -100, 100) + 0.3  # clear of ties, which ggml's builds break differently
        blocks = x.reshape(-1, 32)
        blocks *= rng.uniform(0.5, 1, (len(blocks), 1)) if name != DENSE else 0.7
        inputs = [from_array(ctx, each) for each in (x, *ids)]
        ours, theirs = (compute(ctx, op(function, ctx, file[name], *inputs)) for file in (model(), plain))
        assert np.linalg.norm(ours - theirs) < 1e-5 * np.linalg.norm(theirs), (name, x.shape)

    for tokens in (1, 3, 71):
        ids = np.array([rng.permutation(6)[:3] for _ in range(tokens)], np.int32)
        check("mul_mat", DENSE, whole_numbers(tokens, 512))
        check("mul_mat", SMALL_BLOCKS, whole_numbers(tokens, 256))
        check("mul_mat_id", EXPERTS[1], whole_numbers(tokens, 3, 96), ids)


def skipped_experts():
    for ids in ([[2, -1, 5]], [[-1, -1, -1]], [[-1, 0, 0], [4, -1, -1]], [[-1, -1, -1]] * 2):
        check_experts(EXPERTS[0], len(ids), False, 2, ids)


def batched_and_strided_activations():
    ctx = context()
    x = activations(2, 5, 512)
    assert_product(compute(ctx, product(ctx, DENSE, x)), matrices(DENSE)[0], x)
    x = activations(3, 2, 5, 512)
    permuted = op("permute", ctx, from_array(ctx, x), 0, 3, 1, 2)
    y = compute(ctx, op("mul_mat", ctx, model()[DENSE], permuted))
    assert_product(y, matrices(DENSE)[0], x.transpose(2, 0, 1, 3))
    for tokens in (3, 70):
        x = activations(tokens, 1024)
        right_half = op("view_2d", ctx, from_array(ctx, x), 512, tokens, 4096, 2048)
        assert_product(compute(ctx, op("mul_mat", ctx, model()[DENSE], right_half)), matrices(DENSE)[0], x[:, 512:])


def stacked_weights():
    for name in (*EXPERTS, RAGGED_EXPERTS):
        ctx, x = context(), activations(2, 12, 3, model()[name].ne[0])
        assert_product(compute(ctx, product(ctx, name, x)), matrices(name).repeat(2, axis=0)[:, None], x)


def no_tokens():
    ctx = context()
    node = op("mul_mat", ctx, model()[DENSE], new_tensor(ctx, (0, 512)))
    assert node.shape == (1, 1, 0, 48)
    assert call("ggml_graph_compute_with_ctx", ctx, graph_of(ctx, node), 2, result=c_int) == 0


def look_ups():
    cases = {TABLE: [[15, 0, 7, 7, 8]], EXPERTS[1]: rng.integers(0, 48, (6, 5)), RAGGED_EXPERTS: [range(21)] * 6}
    for name, ids in cases.items():
        ctx, ids = context(), np.array(ids, np.int32)
        node = op("get_rows", ctx, model()[name], from_array(ctx, ids))
        assert node.shape == (1, *ids.shape, model()[name].ne[0])
        expected = np.take_along_axis(matrices(name), ids[..., None], axis=1)
        np.testing.assert_allclose(compute(ctx, node, 3)[0], expected, atol=1e-6 * abs(expected).max())


def hinted():
    ctx, x = context(), activations(2, 512)
    node = product(ctx, DENSE, x)
    call("ggml_mul_mat_set_hint", node, 1)
    assert_product(compute(ctx, node), matrices(DENSE)[0], x)


def in_backend_memory(name, buffer_type=None):
    """A duplicate of the file's tensor, as llama.cpp's loader makes."""
    ctx, original = context(no_alloc=True), model()[name]
    copy = op("set_name", op("dup_tensor", ctx, original), name)
    call("ggml_backend_alloc_ctx_tensors_from_buft", ctx, buffer_type or call("ggml_backend_cpu_buffer_type"))
    if not buffer_type:
        call("ggml_backend_tensor_set", copy, original.data, 0, call("ggml_nbytes", copy, result=c_size_t))
    return copy


def read_back(tensor, offset, size):
    out = np.zeros(size, np.uint8)
    call("ggml_backend_tensor_get", tensor, out, offset, size)
    return out


def raw_reads():
    weights, plain = in_backend_memory(LONG), File(sys.argv[2])[LONG]
    row = plain.nb[1]
    assert ctypes.string_at(weights.data, 80 * row) != ctypes.string_at(plain.data, 80 * row)
    for offset, size in ((0, 80 * row), (17 * row, row), (15 * row + 5, 2 * row), (80 * row - 1, 1)):
        assert read_back(weights, offset, size).tobytes() == ctypes.string_at(plain.data + offset, size)
    weights, plain = in_backend_memory(RAGGED_EXPERTS), File(sys.argv[2])[RAGGED_EXPERTS]
    row = plain.nb[1]
    for offset, size in ((0, 126 * row), (20 * row + 5, 2 * row), (62 * row, 7), (126 * row - 1, 1)):
        assert read_back(weights, offset, size).tobytes() == ctypes.string_at(plain.data + offset, size)


@contextmanager
def spying(tensors, function, spy):
    """`spy` is shown every call of that function of their kernels."""
    ffi, kept = attention_ffi(), []
    for tensor in tensors:
        tag = np.frombuffer(tensor.op_params, np.uint64)
        real, copy = ffi.cast("struct layoutc_kernel *", int(tag[1])), ffi.new("struct layoutc_kernel *")
        copy[0], original = real[0], getattr(real, function)
        watched = ffi.callback(ffi.typeof(original), lambda *given, original=original: spy(*given) or original(*given))
        setattr(copy, function, watched)
        if function == "matmul":
            copy.matmul_as = ffi.NULL
        kept.append((tag, int(tag[1]), copy, watched))
        tag[1] = int(ffi.cast("uintptr_t", copy))
    yield
    for tag, address, *_ in kept:
        tag[1] = address


def scheduled(build_results, x, threads=3, again=()):
    """Gives the results, and how many tokens were quantised. `again` picks results to compute twice."""
    ctx, sched = context(no_alloc=True), scheduler(threads)
    given = new_tensor(ctx, x.shape)
    call("ggml_set_input", given)
    results = build_results(ctx, given)
    for result in results:
        call("ggml_set_output", result)
    graph, counts = graph_of(ctx, *results), []
    for index in again:
        call("ggml_graph_add_node", graph, results[index])
    products = (result for result in results if op_name(result).startswith("MUL_MAT"))
    weights = {each.src[0].contents.data: each.src[0].contents for each in products}.values()
    if not call("ggml_backend_sched_alloc_graph", sched, graph, result=c_bool):
        raise SystemExit("the scheduler refused the graph")
    for values in (-x, x):  # nothing may be left over from the first run
        given.array()[...] = values
        counts.clear()
        with spying(weights, "quantize", lambda *arguments: counts.append(arguments[4])):
            assert call("ggml_backend_sched_graph_compute", sched, graph, result=c_int) == 0
    return [result.array() for result in results], sum(counts)


def constant(array):
    ctx = context(no_alloc=True)
    tensor = new_tensor(ctx, array.shape, I32 if array.dtype == np.int32 else F32)
    call("ggml_backend_alloc_ctx_tensors_from_buft", ctx, call("ggml_backend_cpu_buffer_type"))
    tensor.array(array.dtype)[...] = array
    return tensor


def graphs_stay_stock():
    """Before and after a graph is computed, it and its tensors are what stock ggml makes."""
    ctx, x = context(), activations(70, 512)
    nodes = [
        product(ctx, DENSE, x),
        op(
            "mul_mat_id",
            ctx,
            model()[EXPERTS[0]],
            from_array(ctx, x[:, None, :256]),
            from_array(ctx, np.zeros((70, 3), np.int32)),
        ),
        op("get_rows", ctx, model()[TABLE], from_array(ctx, np.zeros(3, np.int32))),
    ]
    graph = graph_of(ctx, *nodes)
    before = list(map(bytes, nodes))
    assert call("ggml_graph_compute_with_ctx", ctx, graph, 2, result=c_int) == 0
    assert_product(nodes[0].array(), matrices(DENSE)[0], x)
    listed = [op("graph_node", graph, n) for n in range(call("ggml_graph_n_nodes", graph, result=c_int))]
    assert list(map(op_name, listed)) == ["MUL_MAT", "MUL_MAT_ID", "GET_ROWS"] and list(map(bytes, listed)) == before


def through_a_backend(planned=""):
    ctx, x, backend = context(), activations(70, 512), call("ggml_backend_cpu_init")
    node = product(ctx, DENSE, x)
    graph = graph_of(ctx, node)
    for threads in (1, 5):
        node.array()[...] = np.nan
        call("ggml_backend_cpu_set_n_threads", backend, threads)
        if planned:
            plan = call("ggml_backend_graph_plan_create", backend, graph)
            assert call("ggml_backend_graph_plan_compute", backend, plan, result=c_int) == 0
        else:
            assert call("ggml_backend_graph_compute", backend, graph, result=c_int) == 0
        assert_product(node.array(), matrices(DENSE)[0], x)


def unseen_scheduler(library):
    """As ggml_opt does, it drives a scheduler past the wrappers. That was made before the file was opened."""
    sched, x, ctx = scheduler(3), activations(70, 512), context(no_alloc=True)
    node = op("mul_mat", ctx, in_backend_memory(DENSE), constant(x))
    graph, base = graph_of(ctx, node), ctypes.CDLL(library)
    assert base.ggml_backend_sched_graph_compute(sched, graph) == 0
    assert_product(node.array(), matrices(DENSE)[0], x)


def beside_blas(pinned=""):
    """The scheduler gives BLAS the plain weights of a large batch, and would give it the interleaved ones too."""
    x, ctx = activations(70, 512), context(no_alloc=True)
    backends = (c_void_p * 2)(call("ggml_backend_blas_init"), call("ggml_backend_cpu_init"))
    sched = call("ggml_backend_sched_new", backends, None, 2, 2048, False, True)
    weights = in_backend_memory(DENSE), constant(matrices(DENSE)[0].astype(np.float32))
    nodes = [op("mul_mat", ctx, each, constant(x)) for each in weights]
    for node in nodes:
        call("ggml_set_output", node)
    graph = graph_of(ctx, *nodes)
    if pinned:
        call("ggml_backend_sched_set_tensor_backend", sched, nodes[0], c_void_p(backends[0]))
    assert call("ggml_backend_sched_alloc_graph", sched, graph, result=c_bool)
    assert call("ggml_backend_sched_graph_compute", sched, graph, result=c_int) == 0
    assert [call("ggml_backend_sched_get_tensor_backend", sched, node).value for node in nodes] == list(backends)[::-1]
    assert_product(nodes[0].array(), matrices(DENSE)[0], x)


def unchosen_branch():
    """The first reader of an input is not computed, so the second must quantise it."""
    ctx, x = context(), activations(70, 512)
    given = from_array(ctx, x)
    nodes = [op("mul_mat", ctx, model()[name], given) for name in (TALL, DENSE)]
    graph = graph_of(ctx)
    call("ggml_build_forward_select", graph, (c_void_p * 2)(*map(ctypes.addressof, nodes)), 2, 1)
    nodes[0].array()[...] = 7
    assert call("ggml_graph_compute_with_ctx", ctx, graph, 3, result=c_int) == 0
    assert (nodes[0].array() == 7).all()
    assert_product(nodes[1].array(), matrices(DENSE)[0], x)


def shared_activations():
    dense, tall, x = in_backend_memory(DENSE), in_backend_memory(TALL), activations(70, 512)
    for threads in (1, 3, 26):
        ys, tokens = scheduled(lambda ctx, x: [op("mul_mat", ctx, w, x) for w in (dense, tall, dense)], x, threads)
        assert tokens == 70
        for y, name in zip(ys, (DENSE, TALL, DENSE), strict=True):
            assert_product(y, matrices(name)[0], x)


def shared_by_experts():
    """Gate and up share x and the ids. Other ids, a stacked product or another block length need their own input."""
    experts, small_blocks, short = map(in_backend_memory, (EXPERTS[0], SMALL_BLOCKS, SHORT[1]))
    x, ids = activations(72, 1, 256), [rng.integers(0, 6, (72, 3), np.int32) for _ in range(2)]
    first, second = map(constant, ids)

    def results(ctx, x):
        by_id = [op("mul_mat_id", ctx, experts, x, each) for each in (first, first, second)]
        return by_id + [op("mul_mat", ctx, weights, x) for weights in (short, experts, small_blocks)]

    ys, tokens = scheduled(results, x)
    assert tokens == 2 * 72 * 3 + 3 * 72
    stacked = matrices(EXPERTS[0])
    expected = [*(stacked[ids[i]] for i in (0, 0, 1)), matrices(SHORT[1])[0], stacked.repeat(12, axis=0)[:, None]]
    for y, weights in zip(ys, [*expected, matrices(SMALL_BLOCKS)[0]], strict=True):
        assert_product(y, weights, x)


def inputs_alive_together():
    """Readers of several inputs in every order, so that memory is reused while other inputs wait in it."""
    dense, x = in_backend_memory(DENSE), activations(40, 512)
    for count in (2, 4, 7):
        order = rng.integers(0, count, 30).tolist()

        def results(ctx, x, count=count, order=order):
            inputs = [op("scale", ctx, x, 2.0**power) for power in range(count)]
            return [op("mul_mat", ctx, dense, inputs[power]) for power in order]

        ys, tokens = scheduled(results, x)
        assert count > 4 or tokens == 40 * count
        for y, power in zip(ys, order, strict=True):
            assert_product(y, matrices(DENSE)[0], 2**power * x)


def input_changed_in_place():
    dense, x = in_backend_memory(DENSE), activations(70, 512)

    def results(ctx, x):
        return [op("mul_mat", ctx, dense, x), op("scale_inplace", ctx, x, 2.0), op("mul_mat", ctx, dense, x)]

    (before, _, after), tokens = scheduled(results, x)
    assert tokens == 2 * 70
    assert_product(before, matrices(DENSE)[0], x)
    assert_product(after, matrices(DENSE)[0], 2 * x)
    (computed_twice, _, _), _ = scheduled(results, x, again=[0])
    assert_product(computed_twice, matrices(DENSE)[0], 2 * x)


def input_outlives_its_graph():
    given = from_array(context(), activations(70, 512))
    for _ in range(3):
        ctx, x = context(), activations(70, 512)
        given.array()[...] = x
        assert_product(compute(ctx, op("mul_mat", ctx, model()[DENSE], given)), matrices(DENSE)[0], x)
        call("ggml_free", ctx)


def tag_on_an_op_result():
    """An older ggml starts some results as duplicates of their input, tag and all."""
    ctx = context()
    ones = op("cont", ctx, from_array(ctx, np.ones((48, 512), np.float32)))
    ones.op_params = model()[DENSE].op_params
    assert (compute(ctx, op("mul_mat", ctx, ones, from_array(ctx, np.ones((1, 512), np.float32)))) == 512).all()


def plain_graph():
    (y,), _ = scheduled(lambda ctx, x: [op("scale", ctx, x, 2.0)], x := activations(1, 32))
    assert model()[DENSE].data and (y == 2 * x).all()


def row_ranges(ctx, node, threads):
    """What each thread asks of the kernel: a first row, rows and tokens."""
    weights, calls, ffi = node.src[0].contents, {}, attention_ffi()

    def note(y, y_stride, y_index, w, act, rows, tokens, k):
        first = (int(ffi.cast("uintptr_t", w)) - weights.data) // weights.nb[1]
        calls.setdefault(threading.get_native_id(), []).append((first, rows, tokens))

    with spying([weights], "matmul", note):
        compute(ctx, node, threads)
    return sorted(calls.values())


def every_row_once():
    ctx = context()
    cases = [(product(ctx, TALL, activations(tokens, 512)), np.full(2064, tokens)) for tokens in (1, 200)]
    for tokens in (1, 40):
        ids = rng.choice(6, (tokens, 3), p=[0.7, 0.1, 0.1, 0.05, 0.05, 0]).astype(np.int32)
        x = from_array(ctx, activations(tokens, 1, 256))
        node = op("mul_mat_id", ctx, model()[EXPERTS[0]], x, from_array(ctx, ids))
        cases.append((node, np.bincount(ids.ravel(), minlength=6).repeat(176)))
    for node, expected in cases:
        for threads in (1, 2, 3, 7, 26, 65, 192):
            met = np.zeros_like(expected)
            for calls in row_ranges(ctx, node, threads):
                for first, rows, tokens in calls:
                    met[first : first + rows] += tokens
            assert (met == expected).all(), threads


def fixed_ranges():
    ctx = context()
    nodes = [product(ctx, TALL, activations(tokens, 512)) for tokens in (1, 70)]
    decode, prefill = ([[each[:2] for each in calls] for calls in row_ranges(ctx, node, 4)] for node in nodes)
    assert decode == prefill and all(len(calls) == 1 and abs(calls[0][1] - 516) <= 128 for calls in decode)
    every_row_once()


def repack_buffer_type():
    name = "ggml_backend_dev_get_extra_bufts"
    registry = call("ggml_backend_cpu_reg")
    extra = CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(
        call("ggml_backend_reg_get_proc_address", registry, name).value
    )
    types = extra(call("ggml_backend_reg_dev_get", registry, 0))
    assert call("ggml_backend_buft_name", types[0], result=c_char_p)
    return c_void_p(types[0])


def past_the_bridge(library):
    """A handle gives ggml's own functions, as ctypes bindings of ggml itself get them."""
    opener = ctypes.CDLL(library).gguf_init_from_file
    opener.restype = c_void_p
    plain, rewritten = (opener(path.encode(), FileParams(False, ctypes.pointer(c_void_p()))) for path in sys.argv[2:4])
    assert plain and not rewritten


def misuse(name):
    """Each of these must stop the process."""
    ctx, w, experts = context(), model()[DENSE], model()[EXPERTS[0]]
    x, expert_x = new_tensor(ctx, (1, 512)), from_array(ctx, activations(2, 1, 256))

    def ids(*values):
        return from_array(ctx, np.array(values, np.int32))

    def reshaped_copy():
        copy = type(w).from_buffer_copy(w)
        copy.ne[0], copy.ne[1] = 256, 96
        op("dup_tensor", ctx, copy)

    def write_back(function, before=(), after=()):
        copy = in_backend_memory(DENSE)
        call(f"ggml_backend_tensor_{function}", *before, copy, read_back(copy, 0, 288), 0, 288, *after)

    {
        "view": lambda: compute(ctx, op("mul_mat", ctx, op("view_2d", ctx, w, 512, 3, w.nb[1], w.nb[1]), x)),
        "whole view": lambda: compute(ctx, op("mul_mat", ctx, op("view_tensor", ctx, w), x)),
        "reshape": lambda: compute(ctx, op("get_rows", ctx, op("reshape_2d", ctx, w, 256, 96), ids(1))),
        "cast": lambda: compute(ctx, op("cast", ctx, w, F32)),
        "when reserved": lambda: call(
            "ggml_backend_sched_reserve", scheduler(), graph_of(ctx, op("cast", ctx, w, F32))
        ),
        "gradient": lambda: compute(ctx, op("out_prod", ctx, w, new_tensor(ctx, (48, 2)))),
        "right operand": lambda: compute(ctx, op("mul_mat", ctx, x, w)),
        "reshaped at load": reshaped_copy,
        "f16 activations": lambda: compute(ctx, op("mul_mat", ctx, w, new_tensor(ctx, (1, 512), F16))),
        "transposed activations": lambda: compute(
            ctx, op("mul_mat", ctx, w, op("transpose", ctx, new_tensor(ctx, (512, 2))))
        ),
        "expert 6": lambda: compute(ctx, op("mul_mat_id", ctx, experts, expert_x, ids([0], [6]))),
        "expert -2": lambda: compute(ctx, op("mul_mat_id", ctx, experts, expert_x, ids([-2], [0]))),
        "row 48": lambda: compute(ctx, op("get_rows", ctx, w, ids(48))),
        "row -1": lambda: compute(ctx, op("get_rows", ctx, w, ids(-1))),
        "repack buffer": lambda: compute(ctx, op("mul_mat", ctx, in_backend_memory(DENSE, repack_buffer_type()), x)),
        "read a view": lambda: read_back(op("view_tensor", ctx, in_backend_memory(DENSE)), 0, 144),
        "read in 2-D": lambda: call("ggml_backend_tensor_get_2d", w, np.zeros(99), 0, 144, 2, 288, 144),
        "copy": lambda: call("ggml_backend_tensor_copy", in_backend_memory(DENSE), new_tensor(ctx, (48, 512), w.type)),
        "write back": lambda: write_back("set"),
        "write back later": lambda: write_back("set_async", before=[call("ggml_backend_cpu_init")]),
        "write back in 2-D": lambda: write_back("set_2d", after=(2, 288, 0)),
        "add to a file": lambda: call("gguf_add_tensor", call("gguf_init_empty"), w),
        "write its own file": lambda: call("gguf_write_to_file", model().handle, "copy.gguf", False),
    }[name]()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[4:])
