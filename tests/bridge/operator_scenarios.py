"""Graphs of recurrent blocks and small operators, as llama.cpp builds them and as it does not.

python -m tests.bridge.operator_scenarios SCENARIO PLAIN.gguf MODEL.gguf THREADS

Each saves its results in results.npz. test_graphs.py runs it with the bridge and without, and compares those.
"""

import sys
from ctypes import CFUNCTYPE, POINTER, c_bool, c_int, c_void_p
from functools import partial
from itertools import product

import numpy as np

from layoutc.compiler.operators import reference
from tests.bridge.ggml import I32, Tensor, call, context, graph_of, new_tensor, op, op_name, scheduler
from tests.bridge.scenarios import DENSE, SHORT, TALL, constant, in_backend_memory, model, rng

CELLS = 6


class Graph:
    """ggml's allocator places its tensors, so they reuse each other's memory."""

    def __init__(self):
        self.ctx, self._first, self._inputs = context(no_alloc=True), [], []

    def __getattr__(self, name):
        return partial(op, name, self.ctx)

    def given(self, array):
        tensor = new_tensor(self.ctx, array.shape, I32 if array.dtype == np.int32 else 0)
        call("ggml_set_input", tensor)
        self._inputs.append((tensor, array))
        return tensor

    def then(self, node):
        self._first.append(node)
        return node

    def compute(self, *results, observer=None, placing=None):
        for result in results:
            call("ggml_set_output", result)
        sched = scheduler(int(sys.argv[4]))
        graph = graph_of(self.ctx, *self._first, *results, self.sqr(constant(np.ones(1, np.float32))))
        call("ggml_backend_sched_set_eval_callback", sched, observer, None)
        assert call("ggml_backend_sched_alloc_graph", sched, graph, result=c_bool)
        if placing:
            placing()
        for tensor, array in self._inputs:
            tensor.array(array.dtype)[...] = array
        assert call("ggml_backend_sched_graph_compute", sched, graph, result=c_int) == 0
        return [result.array().copy() for result in results]


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def gather(g, cache, ids, sequences, head):
    """The ids beyond the sequences' own are of states that only move."""
    size, stride, moved = cache.ne[0], cache.nb[1], ids.ne[0] - sequences
    rows = g.get_rows(cache, ids)
    states = g.then(g.view_2d(rows, size, sequences, stride, 0))
    others = g.view_2d(rows, size, moved, stride, sequences * stride)
    g.then(g.cpy(others, g.view_2d(cache, size, moved, stride, (head + sequences) * stride)))
    return states


def store(g, result, y_bytes, cache, sequences, snapshots, head):
    shape, stride = (cache.ne[0], sequences, snapshots), cache.nb[1]
    states = g.view_3d(result, *shape, stride, sequences * stride, y_bytes)
    g.then(g.cpy(states, g.view_3d(cache, *shape, stride, CELLS * stride, head * stride)))


# The cells that are read, how many of those are sequences of the batch, and the first cell that is written.
IN_PLACE, SWAPPED, FROM_ONE = ([1, 2, 3], 3, 1), ([2, 1], 2, 1), ([4, 4, 4], 3, 3)
ALONE, ROLLED_BACK, MOVING = ([2], 1, 2), ([1 + CELLS, 2 + 2 * CELLS], 2, 1), ([3, 1, 2], 1, 1)
ROUTES = IN_PLACE, SWAPPED, FROM_ONE, ALONE, ROLLED_BACK


def assert_near(found, expected):
    assert abs(found - expected).max() <= 2e-5 * abs(expected).max()


def delta_net(route, tokens, size=32, heads=6, key_heads=2, by_channel=False, room=1, poisoned=False, **options):
    flat = options.pop("flat", False)
    (ids, sequences, head), g = route, Graph()
    before = normal(3 * CELLS, heads * size * size)
    q, k = normal(2, sequences, tokens, key_heads, size) / np.float32(size**0.5)
    v, beta = normal(sequences, tokens, heads, size), rng.random((sequences, tokens, heads, 1), np.float32)
    gate = -np.float32(rng.choice([0, 0.01, 0.3, 5, 95], (sequences, tokens, heads, size if by_channel else 1)))
    if poisoned:
        before[ids[1]] = v[1] = np.nan
    cache = constant(before)
    shape = (cache.ne[0], 1, sequences, 1) if flat else (size, size, heads, sequences)
    state = g.reshape_4d(gather(g, cache, g.given(np.int32(ids)), sequences, head), *shape)
    result = g.gated_delta_net(*map(g.given, (q, k, v, gate, beta)), state, room)
    store(g, result, v.nbytes, cache, sequences, min(tokens, room), head)
    (y,) = g.compute(g.dup(g.view_1d(result, v.size, 0)), **options)
    y, after = y.reshape(v.shape), cache.array().reshape(3, CELLS, heads, size, size)
    for s, h in product(range(0, sequences, 1 + poisoned), range(heads)):
        shared = (each[s, :, h % key_heads] for each in (q, k))
        first = before[ids[s]].reshape(heads, size, size)[h]
        expected, states = reference.delta_net(first, *shared, v[s, :, h], gate[s, :, h], beta[s, :, h])
        assert_near(y[s, :, h], expected)
        assert_near(after[: min(tokens, room), head + s, h], states[::-1][:room])
    return y, after.copy()


def delta_nets():
    for route, tokens, by_channel, room in product(ROUTES, (1, 2, 45), (False, True), (1, 3)):
        yield from delta_net(route, tokens, by_channel=by_channel, room=room)
    yield from delta_net(ALONE, 700, size=80, heads=1, key_heads=1)
    for tokens in (1, 20):
        yield from (np.nan_to_num(each, nan=7) for each in delta_net(IN_PLACE, tokens, poisoned=True))


def scan(route, tokens, rows, heads, groups, by_channel, room=1, width=32):
    (ids, sequences, head), g = route, Graph()
    before, given_ids = normal(3 * CELLS, heads * rows * width), g.given(np.int32(ids))
    x, dt = normal(sequences, tokens, heads, rows), 3 * normal(sequences, tokens, heads)
    a, (b, c) = -np.exp(2 * normal(heads, width if by_channel else 1)), normal(2, sequences, tokens, groups, width)
    cache = constant(before)
    states = g.reshape_4d(cache, width, rows, heads, 3 * CELLS)
    inputs = (g.given(x), g.given(dt), constant(a), g.given(b), g.given(c))
    result = g.then(g.ssm_scan(states, *inputs, g.view_1d(given_ids, sequences, 0), room))
    rest, stride, moved = g.get_rows(cache, g.view_1d(given_ids, len(ids) - 1, 4)), cache.nb[1], len(ids) - sequences
    others = g.view_2d(rest, cache.ne[0], moved, stride, (sequences - 1) * stride)
    g.then(g.cpy(others, g.view_2d(cache, cache.ne[0], moved, stride, (head + sequences) * stride)))
    store(g, result, x.nbytes, cache, sequences, min(tokens, room), head)
    (y,) = g.compute(g.dup(g.view_1d(result, x.size, 0)))
    y = y.reshape(x.shape)
    for s, h in product(range(sequences), range(0, heads, -(-heads // 6))):
        shared = (each[s, :, h // (heads // groups)] for each in (c, b))
        first = before[ids[s]].reshape(heads, rows, width)[h]
        assert_near(y[s, :, h], reference.scan(first, *shared, x[s, :, h], a[h], dt[s, :, h, None])[0])
    return y, cache.array().copy()


def scans():
    for route, tokens in product(ROUTES, (1, 2, 45)):
        yield from scan(route, tokens, rows=40, heads=6, groups=2, by_channel=False, room=3)
        yield from scan(route, tokens, rows=1, heads=144, groups=1, by_channel=True, width=16)
        yield from scan(route, tokens, rows=33, heads=3, groups=3, by_channel=True)
    yield from scan(ALONE, 700, rows=64, heads=2, groups=1, by_channel=False)


def convolution(route, tokens, taps, channels=560, extras=True, result_over_x=False, **options):
    (ids, sequences, head), g = route, Graph()
    cache = constant(normal(3 * CELLS, channels * (taps - 1)))
    history = g.reshape_3d(gather(g, cache, g.given(np.int32(ids)), sequences, head), taps - 1, channels, sequences)
    x = g.scale(g.given(normal(sequences, tokens, channels)), 1.0)
    join = g.concat(history, g.transpose(x), 0)
    last = g.view_3d(join, taps - 1, channels, sequences, join.nb[1], join.nb[2], 4 * tokens)
    g.then(g.cpy(last, g.view_2d(cache, cache.ne[0], sequences, cache.nb[1], head * cache.nb[1])))
    nodes = [g.ssm_conv(join, constant(normal(channels, taps)))]
    if extras:
        nodes.append(g.add(nodes[-1], constant(normal(channels))))
        nodes.append(g.silu(nodes[-1]))
    room = constant(np.zeros(2 * sequences * tokens * channels, np.float32))

    def overlap():
        x.data = join.src[1].contents.data = room.data + 4 * channels - 64
        for node in nodes:
            node.data = room.data

    (y,) = g.compute(g.scale(nodes[-1], 1.0), placing=overlap if result_over_x else None, **options)
    return y, cache.array().copy()


def rolled_back_convolution(tokens, slots=3, channels=48, sequences=2):
    """Its histories after each of the last tokens are overlapping windows of the join."""
    g, cache, written = Graph(), constant(normal(3 * CELLS, channels * 3)), min(tokens, slots)
    history = g.reshape_3d(gather(g, cache, constant(np.int32([2, 1 + CELLS])), sequences, 1), 3, channels, sequences)
    join = g.concat(history, g.transpose(g.scale(g.given(normal(sequences, tokens, channels)), 1.0)), 0)
    windows = g.view_4d(join, 3, written, channels, sequences, 4, join.nb[1], join.nb[2], 4 * (tokens + 1 - written))
    cells = g.view_4d(cache, 3, slots, channels, sequences, CELLS * cache.nb[1], 12, cache.nb[1], cache.nb[1])
    g.then(g.set_rows(cells, windows, constant(np.arange(written, dtype=np.int32)[::-1])))
    return *g.compute(g.scale(g.silu(g.ssm_conv(join, constant(normal(channels, 4)))), 1.0)), cache.array().copy()


def rolled_back_convolutions():
    for tokens in (1, 2, 3, 45):
        yield from rolled_back_convolution(tokens)


def convolutions():
    for route, tokens, taps in product(ROUTES, (1, 2, 45), (2, 3, 4)):
        yield from convolution(route, tokens, taps, extras=taps != 3, result_over_x=route is SWAPPED)


def older():
    """In b9222 a delta net's state is flat, and neither op has a parameter."""
    for route, tokens in product((IN_PLACE, SWAPPED), (1, 45)):
        yield from (*delta_net(route, tokens, flat=True), *convolution(route, tokens, 4))
        yield from scan(route, tokens, rows=40, heads=6, groups=2, by_channel=False)
    yield from rotations()


def unmatched():
    """States that only move, and sizes for which there is no kernel."""
    for tokens in (1, 9):
        yield from (*delta_net(MOVING, tokens), *delta_net(ALONE, tokens, size=24), *convolution(MOVING, tokens, 4))
        yield from (*scan(MOVING, tokens, 8, 2, 1, False), *scan(ALONE, tokens, 7, 2, 1, False, width=21))
        yield from (*convolution(ALONE, tokens, 5), *convolution(ALONE, tokens, 4, channels=37))


def observed():
    """It asks for every node of one op, and reads the node and its first source."""
    seen = []
    for wanted in ("GET_ROWS", "GATED_DELTA_NET", "CPY", "CONCAT", "SSM_CONV", "ADD", "SILU", "RESHAPE", "VIEW"):

        @CFUNCTYPE(c_bool, POINTER(Tensor), c_bool, c_void_p)
        def observer(pointer, ask, _, wanted=wanted):
            node = pointer.contents
            for each in () if ask else (node, node.src[0].contents):
                if 0 not in each.shape and call("ggml_is_contiguous", each, result=c_bool):
                    seen.append(each.array().copy())
            return op_name(node) == wanted or not ask

        yield from (*delta_net(SWAPPED, 9, observer=observer), *convolution(SWAPPED, 9, 4, observer=observer))
    assert len(seen) > 30
    yield from seen


ROPE_MODES = {"neighbours": 0, "halves": 2, "sections": 8, "vision": 24, "interleaved sections": 40}


def rotations():
    """Two layers share a table, and a third has another base."""
    for (name, mode), tokens, dims in product(ROPE_MODES.items(), (1, 11), (64, 128)):
        g, dims = Graph(), 64 if name == "vision" else dims
        positions = g.given(rng.integers(0, 9000, tokens * (4 if mode & 8 else 1), np.int32))
        factors, sections = constant(1 + rng.random(64, np.float32)), [np.int32([11, 11, 10, 0])] * bool(mode & 8)
        x = g.given(normal(tokens, 3, 128))
        for base in (1e4, 1e4, 5e5):
            heads = g.mul(g.rms_norm(x, 1e-5), constant(normal(128)))
            rope = g.rope_multi if sections else g.rope_ext
            x = rope(heads, positions, factors, dims, *sections, mode, 4096, base, 0.25, 1.0, 1.1, 32.0, 1.0)
        yield from g.compute(g.scale(x, 1.0))


def moved_positions():
    g, positions = Graph(), constant(np.int32([5]))

    def rotated():
        heads = g.reshape_3d(g.scale(constant(np.ones(64, np.float32)), 1.0), 64, 1, 1)
        return g.then(g.rope(heads, positions, 64, 0))

    first = rotated()
    g.then(g.cpy(constant(np.int32([77])), positions))
    yield from g.compute(first, rotated())


GATES = ("swiglu", "geglu", "geglu_erf", "geglu_quick")


def odd_rows():
    return row_operators(widths=(6, 100, 200), is_odd=True)


def row_operators(widths=(32, 768), is_odd=False):
    for tokens, width in product((1, 3, 40), widths):
        g = Graph()
        a, b = (g.given(2 * normal(tokens, 2, width)) for _ in "ab")
        results = [getattr(g, name)(a) for name in ("sigmoid", "silu", "softplus", "gelu", "gelu_erf", *GATES)]
        results += [getattr(g, f"{name}_split")(a, b) for name in GATES]
        results += [g.swiglu_swapped(a), g.swiglu_oai(a, b, 1.702, 2.5), g.scale_bias(a, 3.0, 0.5)]
        results += [getattr(g, name)(a, 1e-5) for name in ("rms_norm", "l2_norm", "norm")]
        for shape in ((width,), (tokens, 1, width), (2, 1), (1,), *[(2, width // 2)] * is_odd):
            results += [g.mul(a, constant(normal(*shape)))]
            results += [g.add(a, constant(normal(*shape)))] * (is_odd or shape[-1] == width)
        results += [g.cont_2d(g.view_3d(a, width // 2, 2, tokens, a.nb[1], a.nb[2], 4), width, tokens)]
        yield from g.compute(*results, *[g.cont(g.permute(a, 0, 2, 1, 3)), g.cont(g.transpose(a))] * is_odd)


def random_graphs_node_by_node():
    return random_graphs(CFUNCTYPE(c_bool, c_void_p, c_bool, c_void_p)(lambda *_: True))


def random_graphs(observer=None):
    """Small operators and products in any order, on views that cut across tokens. A missing barrier would show."""
    assert model()
    for tokens in (1, 2, 7, 40, 70) * 8:
        g = Graph()
        values = [g.then(g.scale(g.given(normal(tokens, 512)), 1.0)) for _ in range(2)]

        def product_of(name, x, g=g, tokens=tokens):
            """As wide as x again."""
            weights = in_backend_memory(name)
            y = g.mul_mat(weights, x if weights.ne[0] == 512 else g.view_2d(x, weights.ne[0], tokens, x.nb[1], 0))
            if y.ne[0] >= 512:
                return g.cont(g.view_2d(y, 512, tokens, y.nb[1], 4 * int(rng.integers(0, 1500))))
            return g.mul(x, g.view_2d(g.sigmoid(y), 1, tokens, y.nb[1], 4))

        makers = [
            g.add,
            g.mul,
            g.swiglu_split,
            lambda a, b, g=g: g.silu(a),
            lambda a, b, g=g: g.sqr(a),
            lambda a, b, g=g: g.add_inplace(g.scale(a, 0.5), b),
            lambda a, b, g=g: g.mul(g.rms_norm(a, 1e-5), constant(normal(512))),
            lambda a, b, g=g: g.reshape(g.norm(g.reshape_3d(a, 64, 8, a.ne[1]), 1e-5), a),
            lambda a, b, g=g: g.add(a, g.view_1d(b, 512, (b.ne[1] - 1) * b.nb[1])),
            lambda a, b, g=g: g.reshape(g.cont(g.permute(g.reshape_3d(a, 256, 2, a.ne[1]), 0, 2, 1, 3)), a),
            *(lambda a, b, name=name: product_of(name, a) for name in (TALL, DENSE, SHORT[1])),
        ]
        for _ in range(30):
            a, b = (values[-1 - int(rng.integers(min(len(values), 4)))] for _ in "ab")
            value = makers[rng.integers(len(makers))](a, b)
            values.append(g.then(g.rms_norm(value, 1e-5) if rng.random() < 0.5 else value))
        yield from g.compute(g.add(g.add(values[-1], values[-2]), g.scale(values[0], 0.01)), observer=observer)


if __name__ == "__main__":
    np.savez("results.npz", *globals()[sys.argv[1]]())
