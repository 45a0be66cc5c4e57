"""The ways in which other attention kernels went wrong, as their users reported them."""

from dataclasses import replace

import numpy as np
import pytest

from layoutc.runtime.hardware.cpu import runnable_float_targets
from tests.support.attention import UNDOTTED_TARGETS, Attender, causal, make_problem

HOST = runnable_float_targets()[0]
FOREIGN = [pytest.mark.qemu, pytest.mark.toolchains]
TOKENS = (1, 3, 64)  # a kernel each
rng = np.random.default_rng(0)


@pytest.fixture(scope="module", params=[HOST, *(pytest.param(t, marks=FOREIGN) for t in UNDOTTED_TARGETS if t != HOST)])
def attender(request):
    with Attender("f16", request.param, "host" if request.param == HOST else "clang") as each:
        yield each


def uniform(tokens, cells, value=1, **rest):
    """All the scores are equal, and so are all the values."""
    problem = make_problem("f16", rng, tokens, cells, sharing=1, cache_heads=1, **rest)
    values = np.full((1, 1, cells, 64), value, np.float16).view(np.uint8)
    return replace(problem, queries=np.zeros_like(problem.queries), values=values)


@pytest.mark.parametrize("size", [40, 72, 80, 96, 100, 112, 192, 256])
def test_odd_head_sizes(attender, size):
    for tokens in (1, 17):
        attender.check(make_problem("f16", rng, tokens, sizes=(size, size), mask=causal(tokens, 70)))


def test_blocks_of_a_quantised_cache_stay_within_their_head():
    with Attender("q8_0/q5_1", HOST, "host") as attender:
        for tokens in TOKENS:
            attender.check(make_problem("q8_0/q5_1", rng, tokens, cache_heads=3, sizes=(96, 160)))


@pytest.mark.parametrize("tokens", TOKENS)
def test_a_cap_gives_no_weight_to_the_padding_of_a_tile(attender, tokens):
    assert attender(uniform(tokens, 65, cap=1)) == pytest.approx(1)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("tokens", [2, 16])
def test_sequences_whose_cells_do_not_overlap(attender, tokens, order):
    cells = np.arange(300)
    first, second = (cells < 100) & (cells % 7 > 0), cells >= 230
    mask = np.where(np.repeat([first, second][::order], tokens // 2, axis=0), 0, -np.inf).astype(np.float16)
    problem = make_problem("f16", rng, tokens, 300, mask=mask)
    attender.check(problem, threads=2)
    for token in (0, tokens - 1):
        one = np.s_[:, :, token : token + 1]
        alone = attender(replace(problem, queries=problem.queries[one], mask=problem.mask[one]))
        assert attender(problem)[:, token] == pytest.approx(alone[:, 0], abs=1e-4)


@pytest.mark.parametrize("lengths", [(5, 1), (1, 1, 60), (4, 5, 3, 4)])
def test_an_overflow_stays_in_its_own_sequence(attender, lengths):
    sequence = np.repeat(range(len(lengths)), lengths)
    mask = np.where(sequence[:, None] == np.arange(600) % len(lengths), 0, -np.inf).astype(np.float16)
    problem = make_problem("f16", rng, sum(lengths), 600, mask=mask)
    problem.values.view(np.float16)[:, :, 1, 0] = np.inf
    assert (np.isfinite(attender(problem, threads=2)[0]).all(axis=(1, 2)) == (sequence != 1)).all()


@pytest.mark.parametrize("sharing", [1, 3])
@pytest.mark.parametrize("tokens", [2, 3, 4, 9, 76])
def test_an_overflow_reaches_no_earlier_token_of_its_batch(attender, tokens, sharing):
    problem = make_problem("f16", rng, tokens, 600, sharing, mask=causal(tokens, 600))
    clean = attender(problem, threads=3)
    problem.values.view(np.float16)[:, 1, -1, 5] = np.inf
    found = attender(problem, threads=3)
    assert np.array_equal(found[0, :-1], clean[0, :-1])
    assert np.argwhere(~np.isfinite(found[0, -1])).tolist() == [[sharing + head, 5] for head in range(sharing)]


@pytest.mark.parametrize(("sinks", "rest"), [(None, 1), (np.zeros(1, np.float32), 256 / 257)])
def test_rows_that_see_nothing_are_zero(attender, sinks, rest):
    mask = np.repeat(np.float16([-np.inf, 0]), [14 * 256, 50 * 256]).reshape(64, 256)
    out = attender(uniform(64, 256, mask=mask, sinks=sinks), threads=3)[0]
    assert (out[:14] == 0).all() and out[14:] == pytest.approx(rest)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_a_sink_counts_once_however_the_cells_are_divided(attender, threads):
    assert attender(uniform(1, 2048, sinks=np.log(np.float32([2048]))), threads) == pytest.approx(0.5)


@pytest.mark.parametrize("tokens", [1, 64])
@pytest.mark.parametrize(("value", "cells"), [(100, 1024), (1, 8192)])
def test_sums_that_outgrow_f16(attender, tokens, value, cells):
    assert attender(uniform(tokens, cells, value)) == pytest.approx(value)


def test_hidden_cells_may_hold_anything(attender):
    for tokens in TOKENS:
        problem = make_problem("f16", rng, tokens, 256, mask=causal(tokens, 256, used=70))
        problem.keys[:, :, 70:] = problem.values[:, :, 70:] = 0xFF  # NaN
        assert np.isfinite(attender(problem, threads=2)).all()


@pytest.mark.parametrize("sharing", [1, 3, 6, 7, 16])
def test_any_number_of_heads_may_share_a_bf16_cache(sharing):
    with Attender("bf16", HOST, "host") as attender:
        for tokens in TOKENS:
            attender.check(make_problem("bf16", rng, tokens, 200, sharing, mask=causal(tokens, 200)), threads=3)


@pytest.mark.parametrize(("tokens", "heads"), [(1, 16), (1, 128), (5, 16)])
def test_mla_whose_values_are_the_start_of_its_keys(attender, tokens, heads):
    problem = make_problem("f16", rng, tokens, 530, heads, cache_heads=1, sizes=(576, 512), mask=causal(tokens, 530))
    attender.check(replace(problem, values=problem.keys[..., : 2 * 512]), threads=4)
