"""Runs generated attention for any target on any host, in a child process (attention.c), and makes problems for it."""

import ctypes
import os
import struct
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from layoutc.compiler.attention import reference
from layoutc.compiler.attention.cache_types import parse_cache_types
from layoutc.compiler.attention.plan import plan_for
from layoutc.compiler.attention.reference import Problem, dequantized, random_rows
from layoutc.compiler.targets import FLOAT_TARGETS
from layoutc.runtime.attending import attention_ffi, c_problem
from layoutc.runtime.building import C_FLAGS
from layoutc.runtime.objects import AttentionObject
from tests.support.harness import Way, compile_c

TOLERANCE = 2e-5  # of the largest value
DOT_TARGETS = [name for name in FLOAT_TARGETS if plan_for(parse_cache_types("q8_0"), name).dot]
UNDOTTED_TARGETS = [name for name in FLOAT_TARGETS if name not in DOT_TARGETS]  # for float keys the others repeat them


class Refused(Exception):
    pass


def expected(problem, target):
    rounds = plan_for(problem.types, target).dot
    return reference.attend(
        replace(problem, queries=reference.rounded_to_bytes(problem.queries)) if rounds else problem
    )


class Attender:
    """`edit` changes the generated C."""

    def __init__(self, types, target, compiler="clang", *, sanitize=(), edit=lambda source: source):
        self.types, way = parse_cache_types(types), Way(target, compiler, attention=True)
        self.target, kernel = target, AttentionObject(self.types, target)
        source = way.source(edit(kernel.source())) + Path(__file__).with_suffix(".c").read_text()
        flags = [*C_FLAGS, "-D_DEFAULT_SOURCE", f"-DCODE={kernel.symbol}", "-pthread", *way.flags, *sanitize]
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 (closed by __exit__)
        self._process = subprocess.Popen(
            [*way.emulator, compile_c(source, way.compiler, flags, ".exe")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            cwd=tempfile.gettempdir(),
            env={**os.environ, "ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1"},
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()
        self._stderr.close()

    def __call__(self, problem, threads=1):
        request = [struct.pack("<i", threads), attention_ffi().buffer(c_problem(problem, None))[:]]
        for array in (problem.queries, problem.keys, problem.values, problem.mask, problem.cell_rows, problem.sinks):
            data = b"" if array is None else _span(array)
            request += [struct.pack("<q", len(data)), data]
        self._process.stdin.write(b"".join(request))
        self._process.stdin.flush()
        if refusal := self._read(80).rstrip(b"\0"):
            raise Refused(refusal.decode())
        return np.frombuffer(self._read(4 * np.prod(problem.out_shape)), np.float32).reshape(problem.out_shape)

    def check(self, problem, threads=1):
        found, meant = self(problem, threads), expected(problem, self.target)
        np.testing.assert_allclose(found, meant, rtol=0, atol=TOLERANCE * np.nanmax(abs(meant)))

    def check_hidden_cell(self, problem, cell, threads=1):
        """Fills a cell with NaN. The rows that see it get NaN, and the others keep every bit."""
        streams, _, heads, _ = problem.out_shape
        rows = np.arange(problem.cells)[None] if problem.cell_rows is None else problem.cell_rows
        row = max(rows[0, cell], 0)
        mask = np.zeros((1, 1, 1, 1)) if problem.mask is None else problem.mask
        mask = np.tile(mask, (streams // mask.shape[0], heads // mask.shape[1], 1, 1))
        sees = ((mask != -np.inf) & (rows == row)[:, None, None]).any(axis=-1).swapaxes(1, 2)
        sees = np.broadcast_to(sees, problem.out_shape[:3])
        clean, keys, values = self(problem, threads), problem.keys.copy(), problem.values.copy()
        keys[:, :, row] = values[:, :, row] = 0xFF
        for spoilt in (replace(problem, values=values), replace(problem, keys=keys, values=values)):
            found = self(spoilt, threads)
            np.testing.assert_array_equal(found[~sees], clean[~sees])
            assert np.isnan(found[sees]).all()

    def printed(self):
        self._stderr.seek(0)
        return self._stderr.read().decode()

    def _read(self, size):
        reply = self._process.stdout.read(size)
        if len(reply) < size:
            raise AssertionError(f"attention ended with {self._process.wait()}\n{self.printed()}")
        return reply


def _span(array):
    """From its first byte to its last, with whatever lies between."""
    last = sum((size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True))
    return ctypes.string_at(array.ctypes.data, last + array.itemsize)


def causal(tokens, cells, used=None):
    """[token, cell], for the last tokens of `used` cells."""
    last = np.arange(tokens)[:, None] + (used or cells) - tokens
    return np.where(np.arange(cells) <= last, 0, -np.inf).astype(np.float16)


def make_problem(types, rng, tokens=1, cells=70, sharing=4, cache_heads=2, sizes=(64, 64), streams=(1, 1), **rest):
    """Laid out as llama.cpp does, with scores spread over a few units. `streams` is the queries' and the cache's."""
    types = parse_cache_types(str(types))
    keys, values = (
        np.ascontiguousarray(random_rows(name, streams[1] * cells * cache_heads, size, rng))
        for name, size in zip(types, sizes, strict=True)
    )
    scale = 2 / np.sqrt(sizes[0] * np.mean(dequantized(types.key, keys[:50]) ** 2))
    queries = rng.standard_normal((streams[0], tokens, cache_heads * sharing, sizes[0]), np.float32).swapaxes(1, 2)
    keys, values = (rows.reshape(streams[1], cells, cache_heads, -1).swapaxes(1, 2) for rows in (keys, values))
    if (mask := rest.get("mask")) is not None:
        rest["mask"] = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
    return Problem(types, queries, keys, values, float(np.float32(scale)), **rest)


def random_mask(rng, tokens, cells, max_bias):
    last = np.arange(tokens)[:, None] + rng.integers(-2, cells) - rng.choice([0, tokens])
    distance, sequences = last - np.arange(cells), rng.integers(2, 6)
    visible = [
        distance >= 0,
        (distance >= 0) & (distance < rng.integers(1, 200)),
        (distance >= 0) & (np.arange(tokens)[:, None] % sequences == np.arange(cells) % sequences),
        np.arange(tokens)[:, None] * sequences // tokens == np.arange(cells) * sequences // cells,
        rng.random((tokens, cells)) < rng.choice([0.02, 0.5]),
    ][rng.integers(5)]
    biases = -abs(distance) if max_bias else rng.standard_normal((tokens, cells)) * (rng.random() < 0.2)
    return np.where(visible, biases, -np.inf).astype(np.float16)


def restrided(array, rng):
    """The same values, with the leading axes in another order in memory and gaps of NaN between rows."""
    order, gap = [*rng.permutation(array.ndim - 1), array.ndim - 1], 4 * rng.integers(3)
    shape = [*np.take(array.shape, order[:-1]), array.shape[-1] + gap]
    room = np.full(np.prod(shape) * array.itemsize, 0xFF, np.uint8).view(array.dtype).reshape(shape)
    view = room[..., : array.shape[-1]].transpose(np.argsort(order))
    view[...] = array
    return view


def random_problem(types, rng, work=3_000_000):
    """Any shape and any mix of features, with about `work` multiply-adds at most."""
    types = parse_cache_types(str(types))
    while True:
        sizes = [rng.choice([32, 64, 96, 128, *[40, 72, 80, 100] * ("f" in name)]) for name in types]
        tokens, sharing, heads = (
            rng.choice([1, 1, 2, 3, 5, 17, 70]),
            rng.choice([1, 2, 3, 4, 7, 16]),
            rng.integers(1, 6),
        )
        cells, streams = rng.choice([1, 5, 64, 65, 200, 520, 1100]), [(1, 1), (1, 1), (2, 1), (4, 2)][rng.integers(4)]
        if tokens * sharing * heads * cells * sum(sizes) * streams[0] <= work:
            break
    problem = make_problem(types, rng, tokens, cells, sharing, heads, sizes, streams)
    changes = {"cap": rng.choice([0, 0, 1, 30]), "max_bias": rng.choice([0, 0, 0, 8])}
    if rng.random() < 0.3:
        changes["sinks"] = 3 * rng.standard_normal(heads * sharing, np.float32)
    if rng.random() < 0.2:
        cells = rng.integers(1, cells + 1)
        changes["cell_rows"] = rng.integers(-1, problem.cells, (streams[0], cells), np.int32)
    if rng.random() < 0.85:
        shape = rng.choice([1, streams[0]]), rng.choice([1, 1, 1, sharing, heads * sharing])
        masks = [random_mask(rng, tokens, cells, changes["max_bias"]) for _ in range(np.prod(shape))]
        changes["mask"] = restrided(np.reshape(masks, (*shape, tokens, cells)), rng)
    arrays = {name: restrided(getattr(problem, name), rng) for name in ("queries", "keys", "values")}
    return replace(problem, **changes, **arrays)
