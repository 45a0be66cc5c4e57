"""Generated attention against the float64 reference: every target, every cache type, any shape."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import Phase, given, settings

from layoutc.compiler.attention import reference
from layoutc.compiler.attention.cache_types import CacheTypes, cache_type_names, parse_cache_types
from layoutc.errors import LayoutcError
from layoutc.runtime.attending import prepared
from layoutc.runtime.hardware.cpu import runnable_float_targets
from tests.support.attention import (
    DOT_TARGETS,
    UNDOTTED_TARGETS,
    Attender,
    Refused,
    causal,
    make_problem,
    random_problem,
)
from tests.support.harness import SANITIZE
from tests.support.strategies import SEEDS

HOST = runnable_float_targets()[0]
TYPES = cache_type_names()
PAIRS = [f"{key}/{value}" for key, value in zip(TYPES, TYPES[4:] + TYPES[:4], strict=True)]  # each on either side
BLOCKED_KEYS = [pair for pair in PAIRS if "_" in parse_cache_types(pair).key]


def holds_for_random_problems(attender, examples, work=3_000_000):
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(SEEDS)
    def holds(seed):
        rng = np.random.default_rng(seed)
        problem, threads = random_problem(attender.types, rng, work), rng.choice([1, 2, 3, 8, 40])
        attender.check(problem, threads)
        attender.check_hidden_cell(problem, rng.integers(problem.cells), threads)

    with attender:
        holds()


def test_the_cache_types_and_their_spelling():
    assert set(TYPES) == {"f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"}
    assert parse_cache_types("Q8_0/f16") == CacheTypes("q8_0", "f16")
    for text in ("", "q4_k", "mxfp4", "f16/", "f16/f16/f16"):
        with pytest.raises(LayoutcError, match="choose from"):
            parse_cache_types(text)


@pytest.mark.parametrize("types", ["f16", "q8_0/q5_1"])
def test_on_this_cpu(types):
    holds_for_random_problems(Attender(types, HOST, "host"), 60)


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize(("target", "types"), [*product(UNDOTTED_TARGETS, PAIRS), *product(DOT_TARGETS, BLOCKED_KEYS)])
def test_every_type_on_every_target(target, types):
    compiler = ["clang", "gcc"][PAIRS.index(types) % 2]
    holds_for_random_problems(Attender(types, target, compiler), 15, work=1_000_000)


@pytest.mark.toolchains
@pytest.mark.parametrize("types", ["f16/q4_1", "q5_0/f32"])
def test_under_the_address_and_undefined_behaviour_sanitisers(types):
    holds_for_random_problems(Attender(types, HOST, sanitize=SANITIZE), 40)


@pytest.mark.toolchains
def test_under_the_thread_sanitiser():
    holds_for_random_problems(Attender("f16", HOST, sanitize=["-O1", "-fsanitize=thread"]), 40, work=1_000_000)


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize("target", DOT_TARGETS)
@pytest.mark.parametrize(("tokens", "sharing"), [(1, 1), (1, 2), (1, 4), (48, 4)])
def test_queries_that_are_hard_to_round(target, tokens, sharing):
    problem = make_problem("q8_0/f32", np.random.default_rng(0), tokens, 70, sharing, cache_heads=5)
    full, empty, outlier, tiny, broken = np.split(problem.queries[0], 5)
    problem.keys[0, 0, ::2, 2:34] = 0x80
    full[...], empty[..., :32], outlier[..., 3], tiny[...] = -0.01, 0, 5, 1e-38
    with Attender("q8_0/f32", target) as attender:
        attender.check(problem)
        for value, cap in product((np.nan, np.inf), (0, 30)):
            broken[..., 40] = value
            found = attender(replace(problem, cap=cap))[0, 0]
            assert (np.isnan(found).all(axis=1) == (np.arange(5 * sharing) >= 4 * sharing)).all()


MUTATIONS = {
    "sinks": ("sink = p->sinks ?", "sink = 0 ?"),
    "cap": ("p->mask.data, p->cap,", "p->mask.data, 0,"),
    "ALiBi": ("p->max_bias, head,", "0, head,"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("original", "mutated"), MUTATIONS.values(), ids=MUTATIONS)
def test_a_dropped_feature_would_be_noticed(original, mutated):
    mutant = Attender("f16", HOST, "host", sanitize=["-O1"], edit=lambda source: source.replace(original, mutated))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        holds_for_random_problems(mutant, 60)


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"sizes": (16, 64)}, "fewer than 32"), ({"cap": -1}, "cap"), ({"max_bias": 100}, "ALiBi")],
)
def test_what_it_cannot_do_is_refused(changes, words):
    with Attender("f16", HOST, "host") as attender, pytest.raises(Refused, match=words):
        attender(make_problem("f16", np.random.default_rng(0), **changes))


def test_from_python():
    problem = make_problem("f16", np.random.default_rng(0), tokens=9, mask=causal(9, 70))
    assert prepared(problem, HOST)() == pytest.approx(reference.attend(problem), abs=1e-4)
    with pytest.raises(LayoutcError, match="its cap is not positive"):
        prepared(replace(problem, cap=-1), HOST)
