"""`run --fast-head` on real models. test_graphs.py has the hand-built graphs."""

import numpy as np
import pytest

from benchmarks.head import price
from tests.support import llama
from tests.support.bridge import LAYOUTC_RUN, assert_says, driver, logits, mock, needs_vectors, run, said

pytestmark = [pytest.mark.llama, pytest.mark.models, needs_vectors]
ON = {"LAYOUTC_FAST_HEAD": 1}
PROMPT = 27


def test_its_price_on_real_text(smollm2):
    found = price(smollm2.plain, 256)
    assert (found.best_are_exact, found.same_top_token) == (1, 1)
    assert 0 < found.kl_divergence < 0.005 and 0.53 < found.bytes_read < 0.6


def test_a_head_that_leaves_too_many_rows_is_mostly_read_whole(gpt2):
    found = price(gpt2.plain, 128)
    assert found.best_are_exact >= 0.999 and found.kl_divergence < 0.005 and found.bytes_read < 1.05


@pytest.mark.parametrize(
    ("form", "env"),
    [
        ("plain", {}),
        ("plain", {"DRIVER_READ": 1}),
        ("plain", {"DRIVER_NO_REPACK": 1}),
        ("rewritten", {"DRIVER_READ": 1}),
    ],
)
def test_a_prompt_stays_exact_and_any_form_gives_the_same_steps(tmp_path, smollm2, form, env):
    wanted = logits(tmp_path, driver(), getattr(smollm2, form), env=env)[0]
    found, result = logits(tmp_path, driver(), getattr(smollm2, form), env=ON | env)
    assert_says(result, "--fast-head: ", "token_embd.weight")
    assert np.array_equal(found[:PROMPT], wanted[:PROMPT]) and (found != wanted)[PROMPT:].any(axis=1).all()
    assert np.array_equal(np.sort(found)[:, -40:], np.sort(wanted)[:, -40:])
    if form == "rewritten":
        assert np.array_equal(found, logits(tmp_path, driver(), smollm2.plain, env=ON)[0])


def test_greedy_text_is_the_same(smollm2, build):
    work = llama.program("llama-completion", build), "-m", smollm2.rewritten, "-p", "Once upon", "-n", 48, "--temp", 0
    env = mock("DRAIN_LOG", bridged=False)
    exact = run(*LAYOUTC_RUN, *work, "-no-cnv", bridged=False, env=env)
    fast = run(*LAYOUTC_RUN[:-1], "--fast-head", "--", *work, "-no-cnv", bridged=False, env=env)
    assert_says(fast, "--fast-head: ")
    assert fast.stdout == exact.stdout and not any("fast-head" in line for line in said(exact))


def test_the_store_serves_runs_with_and_without_it(tmp_path, smollm2):
    def stored(*options):
        command = *LAYOUTC_RUN[:-1], "--auto", *options, "--", driver(), smollm2.plain
        return logits(tmp_path, *command, bridged=False, env={"LAYOUTC_STORE": tmp_path / "store"})[0]

    first = stored("--fast-head")
    assert np.array_equal(stored(), logits(tmp_path, driver(), smollm2.plain)[0])
    assert np.array_equal(stored("--fast-head"), first)


def test_a_small_vocabulary_is_left_exact(tmp_path, moe):
    found, result = logits(tmp_path, driver(), moe.plain, env=ON)
    assert_says(result, "leaves the head exact", "8192 rows")
    assert np.array_equal(found, logits(tmp_path, driver(), moe.plain)[0])


def test_a_model_that_is_left_to_ggml_says_so(tmp_path, moe):
    assert_says(logits(tmp_path, driver(), moe.plain, env=ON | {"LAYOUTC_PLAIN": "off"})[1], "leaves the head exact")


@pytest.mark.slow
def test_compare_measures_its_speed_and_its_price(cli, smollm2):
    brief = "--prompt", 8, "--generate", 2, "--context", 0, "--rounds", 1, "--chunks", 1, "--kv-type", "q8_0"
    shown = cli("compare", smollm2.plain, "--llama-cpp", llama.program("llama-bench"), *brief).stdout
    assert "| layoutc --fast-head |" in shown
    divergence = " ".join(shown.split()).partition("from layoutc's exact head is ")[2].split()[0]
    assert 0.0002 < float(divergence) < 0.01
