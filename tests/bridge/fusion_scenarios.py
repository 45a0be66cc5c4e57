"""Graphs with something to fuse, which test_graphs.py runs as it runs those of scenarios.py."""

import sys
from ctypes import CFUNCTYPE, POINTER, c_bool, c_int, c_void_p
from functools import partial, reduce

import numpy as np

from tests.bridge.attention_scenarios import error, node_of
from tests.bridge.ggml import Tensor, call, context, from_array, graph_of, new_tensor, op, op_name, scheduler
from tests.bridge.scenarios import (
    DENSE,
    EXPERTS,
    TALL,
    activations,
    assert_product,
    constant,
    in_backend_memory,
    matrices,
    model,
    rng,
)
from tests.support.attention import causal, make_problem

CHOICES = 3
early = []  # nodes that join the graph first, as llama.cpp has the views of the experts do


def computed(build, x, threads=3, observer=None, before_compute=None):
    """The values of the nodes that `build` gives. As outputs, they are never skipped."""
    ctx, sched = context(no_alloc=True), scheduler(threads)
    given = new_tensor(ctx, x.shape)
    call("ggml_set_input", given)
    early.clear()
    results = build(ctx, given)
    for result in results:
        call("ggml_set_output", result)
    ending = op("scale", ctx, constant(np.ones(1, np.float32)), 1.0)  # a graph's last node is never fused
    graph = graph_of(ctx, *early, *results, ending)
    nodes = [op("graph_node", graph, n) for n in range(call("ggml_graph_n_nodes", graph, result=c_int))]
    call("ggml_backend_sched_set_eval_callback", sched, observer, None)
    assert call("ggml_backend_sched_alloc_graph", sched, graph, result=c_bool)
    if before_compute:
        before_compute(nodes[:-1])
    stock = [op_name(node) for node in nodes]
    for values in (-x, x):
        given.array()[...] = values
        assert call("ggml_backend_sched_graph_compute", sched, graph, result=c_int) == 0
    assert [op_name(node) for node in nodes] == stock
    return [result.array().copy() for result in results]


def gated(ctx, x):
    """Gate and up are halves of one product, so their rows have a stride of their own."""
    both = op("mul_mat", ctx, in_backend_memory(TALL), x)
    halves = (op("view_2d", ctx, both, 512, x.ne[1], both.nb[1], offset) for offset in (0, 4096))
    gate = op("swiglu_split", ctx, *halves)
    return gate, op("mul_mat", ctx, in_backend_memory(DENSE), gate)


def gated_experts(ctx, x, ids):
    both = op("scale", ctx, x, 1.0)
    shape = 256, CHOICES, x.ne[2], both.nb[1], both.nb[2]
    gate = op("swiglu_split", ctx, *(op("view_3d", ctx, both, *shape, offset) for offset in (0, 1024)))
    return gate, op("mul_mat_id", ctx, in_backend_memory(EXPERTS[0]), gate, ids)


def summing(tokens):
    ids, weights = random_ids(tokens), constant(rng.random((tokens, CHOICES, 1), np.float32))

    def build(ctx, x):
        results = op("mul_mat_id", ctx, in_backend_memory(EXPERTS[0]), x, ids)
        product = op("mul", ctx, results, op("scale", ctx, weights, 1.0))
        views = [op("view_2d", ctx, product, 176, tokens, product.nb[2], n * product.nb[1]) for n in range(CHOICES)]
        early.extend(views)
        return product, reduce(partial(op, "add", ctx), views)

    return build


def last_alone(build):
    return lambda ctx, x: build(ctx, x)[1:]


def random_ids(tokens):
    return constant(np.array([rng.permutation(6)[:CHOICES] for _ in range(tokens)], np.int32))


def assert_near(fused, stock):
    """An activation that differs in its last bit may round to the next byte."""
    assert np.median(np.linalg.norm(fused - stock, axis=-1) / np.linalg.norm(stock, axis=-1)) < 1e-5
    assert np.linalg.norm(fused - stock) < 1e-3 * np.linalg.norm(stock)


def gates():
    cases = [(gated, activations(tokens, 512)) for tokens in (33, 150)]
    cases += [(partial(gated_experts, ids=random_ids(n)), 40 * activations(n, CHOICES, 512)) for n in (2, 71)]
    for build, x in cases:
        _, stock = computed(build, x)
        for threads in (1, 5):
            assert_near(computed(last_alone(build), x, threads)[0], stock)


def skipped_slots():
    """Their zeros land on gate and up, which ggml has freed by then."""
    ids = constant(rng.integers(-1, 6, (40, CHOICES), np.int32))
    build, x = partial(gated_experts, ids=ids), 40 * activations(40, CHOICES, 512)

    def results_over_gates(nodes):
        assert op_name(nodes[0]) == "SCALE"
        nodes[-1].data = nodes[0].data

    stock, (fused,) = computed(build, x)[1], computed(last_alone(build), x, before_compute=results_over_gates)
    assert not fused.reshape(-1, 176)[ids.array(np.int32).ravel() < 0].any()
    assert np.linalg.norm(fused - stock) < 1e-3 * np.linalg.norm(stock)


def sums():
    """ggml's own bits, also where the total is written over the weights."""

    def total_over_weights(nodes):
        product = next(node for node in nodes if op_name(node) == "MUL")
        product.src[1].contents.data = nodes[-1].data + 400

    for tokens in (1, 2, 67):
        build, x = summing(tokens), activations(tokens, 1, 256)
        product, total = computed(build, x)
        assert np.array_equal(
            total.ravel(), reduce(np.add, product.reshape(tokens, CHOICES, -1).swapaxes(0, 1)).ravel()
        )
        for threads, placing in ((1, None), (4, None), (3, total_over_weights)):
            assert np.array_equal(computed(last_alone(build), x, threads, before_compute=placing)[0], total)


def norming(gains, epsilon=1e-5):
    def build(ctx, x):
        norm = op("rms_norm", ctx, op("scale", ctx, x, 1.0), epsilon)
        return norm, op("mul", ctx, norm, constant(gains))

    return build


def norms():
    """Against ggml's own, also with gains for each head, and with squares whose sum only a double holds."""
    assert model()
    for shape, gains, size in (((1, 2048), (2048,), 1), ((7, 4, 64), (4, 64), 1e-3), ((3, 4096), (4096,), 1e18)):
        build, x = norming(rng.standard_normal(gains, np.float32)), size * rng.standard_normal(shape, np.float32)
        _, stock = computed(build, x)
        for threads in (1, 5):
            np.testing.assert_allclose(computed(last_alone(build), x, threads)[0], stock, rtol=2e-6)
        assert abs(stock).max() > 0.1


def attention_between():
    """Attention and products take turns with the same scratch memory, and a shared input waits meanwhile."""
    ctx, x, problem = context(), activations(70, 512), make_problem("f16", rng, 5, 1024, mask=causal(5, 1024))
    given = from_array(ctx, x)
    nodes = [op("mul_mat", ctx, model()[TALL], given), node_of(ctx, problem), op("mul_mat", ctx, model()[DENSE], given)]
    assert call("ggml_graph_compute_with_ctx", ctx, graph_of(ctx, *nodes), 12, result=c_int) == 0
    assert error(nodes[1], problem) < 2e-5
    assert_product(nodes[2].array(), matrices(DENSE)[0], x)


def racing():
    """A race on purpose, for the sanitizer to find: the result lies over the tokens that other threads still read."""
    ctx = context()
    node = op("mul_mat", ctx, model()[TALL], from_array(ctx, activations(1, 512)))
    node.src[1].contents.data = node.data
    assert call("ggml_graph_compute_with_ctx", ctx, graph_of(ctx, node), 4, result=c_int) == 0


def cases():
    norm = norming(np.full(64, 2, np.float32)), activations(5, 64)
    return (gated, activations(40, 512)), (summing(9), activations(9, 1, 256)), norm


def other_readers():
    for build, x in cases():

        def read_again(ctx, x, build=build):
            inner, last = build(ctx, x)
            return last, op("scale", ctx, op("reshape", ctx, inner, inner), 2.0)

        (inner, last), (also_last, doubled) = computed(build, x), computed(read_again, x)
        assert np.array_equal(doubled, 2 * inner) and np.array_equal(last, also_last)


def later_split():
    """The graph is cut in two, and only the second part reads what a fusion in the first would skip."""

    @CFUNCTYPE(c_bool, POINTER(Tensor), c_bool, c_void_p)
    def cut(node, ask, _):
        return op_name(node.contents) == "SQR" or not ask

    for build, x in cases():

        def read_later(ctx, x, build=build):
            inner, last = build(ctx, x)
            return op("sqr", ctx, last), op("scale", ctx, inner, 2.0)

        assert np.array_equal(computed(read_later, x, observer=cut)[1], 2 * computed(build, x)[0])


def observed():
    """It asks for a fusion's last node, and reads a source of that, as llama-imatrix does."""
    seen = []

    @CFUNCTYPE(c_bool, POINTER(Tensor), c_bool, c_void_p)
    def observer(node, ask, _):
        sources = [each.contents for each in node.contents.src if each]
        inner = [each for each in sources if op_name(each) in ("SWIGLU", "MUL")]
        if inner and not ask:
            seen.append(inner[0].array().copy())
        return bool(inner) or not ask

    for build, x in cases()[:2]:  # ggml itself skips the norm
        inner, _ = computed(build, x)
        computed(last_alone(build), x, observer=observer)
        assert np.array_equal(seen.pop(), inner)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[4:])
