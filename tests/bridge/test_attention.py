"""Generated attention inside ggml and llama.cpp: when it is used, and what it leaves to them."""

import re
import sys

import gguf
import numpy as np
import pytest

from layoutc import rewriter
from layoutc.runtime.bridge.launch import bridged_environment
from layoutc.runtime.hardware.cpu import runnable_float_targets
from tests.support import llama
from tests.support.bridge import assert_close, assert_says, driver, logits, mock, needs_vectors, run, said
from tests.support.folders import ROOT
from tests.support.gguf_files import Tensor, write_gguf

pytestmark = pytest.mark.llama

ALWAYS, VERBOSE = {"LAYOUTC_ATTENTION": "always"}, {"LAYOUTC_VERBOSE": 1}
Q8_0, Q5_0 = 8, 6


def scenario(*arguments, build="native", env=ALWAYS, **options):
    env = {"LD_PRELOAD": bridged_environment()["LD_PRELOAD"], "PYTHONPATH": ROOT, **env}
    env["LD_PRELOAD"] += f":{llama.library_dir(build) / 'libggml-cpu.so'}"
    env |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": 1}
    return run(sys.executable, "-m", "tests.bridge.attention_scenarios", *arguments, env=env, **options)


def attends(result):
    return bool(re.search("layoutc: using.*attention", result.stderr))


@pytest.mark.parametrize("types", ["f16/f16", "q8_0/bf16"])
def test_random_nodes_are_right_and_are_put_back(build, types):
    key, value = types.split("/")
    expected = f"layoutc: using {runnable_float_targets()[0]} attention for {key} keys and {value} values"
    assert said(scenario("random_nodes", types, build=build, env=ALWAYS | VERBOSE)) == [expected]


@pytest.mark.parametrize("mode", ["always", "off"])
def test_ggml_means_the_same_by_each_feature(build, mode):
    assert attends(scenario("every_feature", build=build, env={"LAYOUTC_ATTENTION": mode})) == (mode == "always")


def test_ggml_rounds_queries_alike(build):
    assert not attends(scenario("quantised_keys", build=build, env={"LAYOUTC_ATTENTION": "off"}))


def test_an_observer_sees_the_stock_node_with_our_result(build):
    assert attends(scenario("observed", build=build))


@pytest.mark.parametrize(
    ("arguments", "env", "words"),
    [
        (("usual", "a new parameter"), ALWAYS, "a parameter that is new"),
        (("usual", "a new input"), ALWAYS, "an input that is new"),
        (("usual", "small heads"), ALWAYS, "fewer than 32"),
        (("usual",), {"LAYOUTC_PLAIN": "off"}, "a plain model"),
        (("usual",), {"LAYOUTC_ATTENTION": "off"}, "is off"),
    ],
)
def test_the_rest_goes_to_ggml_and_only_the_verbose_mode_says_why(arguments, env, words):
    assert said(scenario(*arguments, env=env)) == []
    (line,) = said(scenario(*arguments, env=env | VERBOSE))
    assert words in line


@pytest.mark.parametrize(
    ("pretence", "words"),
    [("MOVED_FIELD", "other fields"), ("OTHER_ATTENTION", "form that is new")],
)
def test_an_unfit_ggml_keeps_its_attention(pretence, words):
    (line,) = said(scenario("usual", env=ALWAYS | VERBOSE | mock(pretence)))
    assert words in line


def test_beside_a_gpu_the_cpus_share_is_ours():
    assert attends(scenario("usual", env=ALWAYS | mock("GPU")))


def test_a_cache_type_that_we_lack_is_named():
    (line,) = said(scenario("another_type"))
    assert "q6_K cache" in line


def test_a_failed_build_leaves_attention_to_ggml(tmp_path):
    result = scenario("usual", env=ALWAYS | {"LAYOUTC_KERNELS": tmp_path, "CC": "false"})
    assert_says(result, "could not be built", "layoutc doctor")


def test_a_mistyped_mode_is_refused():
    assert_says(scenario("usual", env={"LAYOUTC_ATTENTION": "on"}, ok=False), "'on'", "auto, always or off")


def test_a_forced_target_holds_for_attention_too():
    assert_says(scenario("every_feature", env=ALWAYS | {"LAYOUTC_TARGET": "portable"}), "using portable attention")


@pytest.mark.parametrize(
    ("file", "mode", "used"),
    [("rewritten", "", True), ("rewritten", "off", False), ("plain", "auto", False), ("plain", "always", True)],
)
def test_which_models_get_it(tmp_path, build, sample, file, mode, used):
    env = {"LAYOUTC_ATTENTION": mode, "LAYOUTC_PLAIN": "off"}
    ours, result = logits(tmp_path, driver(build), getattr(sample, file), env=env)
    stock, _ = logits(tmp_path, driver(build), sample.plain, bridged=False)
    assert attends(result) == used
    assert_close(ours, stock)
    assert np.array_equal(ours, stock) == (file == "plain" and not used)


@needs_vectors
def test_a_plain_model_that_we_run_gets_it(tmp_path, build, sample):
    assert attends(logits(tmp_path, driver(build), sample.plain)[1])


def write_overflowing_model(path):
    """Its weights are finite, but token 0 alone has a first channel, which makes a value too large for f16."""
    rng, size = np.random.default_rng(0), 256
    table = rng.normal(0, 0.3, (size, size)).astype(np.float32)
    table[:, 0], table[0] = 0, np.eye(size)[0]
    tensors = [Tensor("token_embd.weight", "F32", table.shape, table.tobytes())]
    roles = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    for name in ("output", *(f"blk.{layer}.{role}" for layer in (0, 1) for role in roles)):
        weights = rng.normal(0, 1 / 16, (size, size)).astype(np.float32)
        weights[3, 0] = 1e4 if name == "blk.0.attn_v" else 0
        tensors.append(Tensor(f"{name}.weight", "Q8_0", weights.shape, gguf.quantize(weights, Q8_0).tobytes()))
    for name in ("output_norm", *(f"blk.{layer}.{part}_norm" for layer in (0, 1) for part in ("attn", "ffn"))):
        tensors.append(Tensor(f"{name}.weight", "F32", (size,), np.ones(size, np.float32).tobytes()))
    sizes = dict.fromkeys(("context_length", "embedding_length", "feed_forward_length", "vocab_size"), size)
    shape = sizes | {"block_count": 2, "attention.head_count": 4, "attention.layer_norm_rms_epsilon": 1e-5}
    keys = {f"llama.{key}": value for key, value in shape.items()} | {"tokenizer.ggml.model": "no_vocab"}
    return write_gguf(path, tensors, keys)


def test_a_rejected_draft_that_overflows_spoils_no_other_token(tmp_path):
    plain, env = write_overflowing_model(tmp_path / "plain.gguf"), {"DRIVER_PROMPT": 20, "DRIVER_REJECT": 0}
    ours, result = logits(tmp_path, driver(), rewriter.rewrite(plain).paths[0], env=env)
    stock, _ = logits(tmp_path, driver(), plain, env=env, bridged=False)
    assert attends(result)
    for found in (ours, stock):
        assert np.flatnonzero(~np.isfinite(found).all(axis=1)).tolist() == [23]
    assert_close(np.delete(ours, 23, axis=0), np.delete(stock, 23, axis=0))


def test_a_library_holds_the_common_caches_and_those_asked_for(tmp_path, cli, sample, monkeypatch):
    monkeypatch.setattr("layoutc.runtime.hardware.defaults.default_layouts", lambda target: [])
    cli("bridge", "--target", "portable", "--cache-type", "Q5_0", "-o", "lib.so")
    for cache, words in {
        1: "for f16 keys",
        Q8_0: "for q8_0 keys",
        Q5_0: "for q5_0 keys",
        7: "--cache-type q5_1/q5_1",
    }.items():
        env = ALWAYS | {"LD_PRELOAD": tmp_path / "lib.so", "PATH": "", "DRIVER_CACHE": cache}
        assert_says(logits(tmp_path, driver(), sample.plain, bridged=False, env=env)[1], words)
