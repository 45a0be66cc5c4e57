"""The parallel runtime apart from ggml: the scheduler as a pure function, and the barrier."""

from itertools import product

import numpy as np
import pytest

from benchmarks.balance import AMPLE, DENSE, EXPERTS, HEADS, THREADS, TOKENS, Matrices, attention_load, product_load
from layoutc.runtime.bridge import core
from layoutc.runtime.toolchain import find_compiler
from tests.support.bridge import HERE, run


@pytest.mark.parametrize("numa", [False, True])
@pytest.mark.parametrize("shape", [*DENSE, *EXPERTS], ids=str)
def test_all_the_work_is_given_out_evenly(shape, numa):
    """Up to 64 threads, at least. With more, an uneven division of whole slices is sometimes the quicker one."""
    for tokens, threads in product(TOKENS, THREADS):
        load, whole, _ = product_load(shape, tokens, threads, numa)
        assert load.costs.sum() == whole
        if load.tiles >= AMPLE:
            assert load.ratio <= (1.155 if threads <= 64 else 1.205), (tokens, threads)
        elif tokens == 1:
            assert load.ratio <= 1.001 * np.ceil(load.tiles) / load.tiles, threads


def test_tokens_are_divided_where_rows_run_out():
    assert product_load(Matrices(64, 2048), 512, 192, False).load.costs.all()
    assert product_load(EXPERTS[0], 1, 192, True).load.costs.all()


def test_a_fast_core_takes_over_from_a_slow_one():
    speeds = np.array([3.0, 3, 1, 1])
    for tokens in (1, 256):
        costs = product_load(Matrices(8192, 2048), tokens, 4, False, speeds).load.costs
        assert (costs / speeds).max() < 1.1 * costs.sum() / speeds.sum()


@pytest.mark.parametrize("shape", [DENSE[2], EXPERTS[0]], ids=str)
@pytest.mark.parametrize("threads", [4, 48, 192])
def test_under_numa_a_thread_keeps_to_its_own_rows(shape, threads):
    own = np.stack([np.arange(threads), np.arange(threads) + 1], axis=1) * shape.rows / threads
    for tokens in TOKENS:
        reach = product_load(shape, tokens, threads, True).reach
        assert (reach[:, 0] >= own[:, 0] - 16).all() and (reach[:, 1] <= own[:, 1] + 16).all()


@pytest.mark.slow
@pytest.mark.parametrize("shape", HEADS, ids=str)
def test_attention_is_divided_evenly(shape):
    for depth, tokens, threads in product((4096, 16384), TOKENS, THREADS):
        load = attention_load(shape, depth, tokens, threads)
        assert load.tiles < AMPLE or load.ratio <= 1.155, (depth, tokens, threads)


def test_no_thread_leaves_the_barrier_early(tmp_path):
    sources = HERE / "barrier.c", core.FOLDER / "parallel/barrier.c"
    find_compiler().run(["-O1", "-pthread", *core.include_flags(), *sources, "-o", tmp_path / "program"])
    for threads in (1, 2, 8, 9, 65, 192):
        assert run(tmp_path / "program", threads, bridged=False).stdout == "0 early\n"
