"""Kinds of architecture, with the figures that llama.cpp's source implies. test_allocation.py asks libllama itself."""

import pytest
from gguf import GGUFValueType as Kind

from layoutc.report import Scenario, forecast
from tests.support.gguf_files import Tensor, write_gguf

CONTEXT = 16384
MATRIX = 256 * 16 * 144 // 256  # the bytes of a usual test tensor
CELL = 2 * 2 * 64 * 2  # keys and values, two heads of 64, in f16
BASE = {"embedding_length": 256, "attention.head_count": 4, "attention.head_count_kv": 2}
WINDOW = "attention.sliding_window"
SSM = {"ssm.conv_kernel": 4, "ssm.inner_size": 512, "ssm.state_size": 16, "ssm.group_count": 2}
SSM_STATE = 4 * (3 * (512 + 2 * 2 * 16) + 512 * 16)
LATENT = {"attention.kv_lora_rank": 256, "attention.key_length": 320, "attention.key_length_mla": 96}
INDEXER = {"attention.indexer.key_length": 64, "attention.indexer.top_k": 128}


def by_layer(*values):
    return Kind.UINT32, list(values)


def blocks(numbers, part="ffn_up", prefix="blk"):
    return [Tensor(f"{prefix}.{number}.{part}.weight") for number in numbers]


def stacks(*counts, part="ffn_up_exps"):
    return [Tensor(f"blk.{number}.{part}.weight", shape=(256, 16, count)) for number, count in enumerate(counts)]


@pytest.fixture
def figures(tmp_path):
    def of(architecture, layers, settings, tensors=None):
        keys = {f"{architecture}.{key}": value for key, value in (BASE | settings | {"block_count": layers}).items()}
        path = write_gguf(tmp_path / "m.gguf", tensors or blocks([0]), keys, architecture=architecture, sparse=True)
        return forecast(path, "rpi5", scenario=Scenario(context=CONTEXT)).as_json()

    return of


HRM = {"hrm.layers_per_stack": 1, "hrm.h_cycles": 2, "hrm.l_cycles": 2}
LOOP = {"loop.start": 1, "loop.end": 3, "loop.count": 3}


@pytest.mark.parametrize(
    ("architecture", "layers", "settings", "tensors", "matrices", "caches"),
    [
        ("qwen3moe", 3, {"expert_used_count": by_layer(1, 2, 5)}, stacks(8, 8, 8), 8, 3),
        ("qwen3moe", 3, {"expert_used_count": 3}, stacks(8, 4, 2), 3 + 3 + 2, 3),
        (
            "novel",
            1,
            {"expert_used_count": 4, "attention.value_expert_used_count": 1},
            stacks(8, part="attn_v_exps"),
            1,
            1,
        ),
        ("nanbeige", 2, {"num_loops": 3}, blocks(range(2)), 6, 6),
        ("novel", 4, LOOP, blocks(range(4)), 8, 8),
        ("metis16", 6, {"metis.pass_count": 3}, blocks(range(2)), 6, 6),
        ("hrm_text", 6, HRM, blocks([0]), 4, 6),
        ("hrm_text", 6, HRM, blocks([1]), 2, 6),
        ("t5", 2, {}, [*blocks(range(3), prefix="enc.blk"), *blocks(range(2), prefix="dec.blk")], 2, 2),
        ("glm4moe", 5, {"nextn_predict_layers": 1}, blocks(range(5)), 4, 4),
        ("glm4moe", 5, {"nextn_predict_layers": 1}, [*blocks([4]), *blocks([4], "nextn.embed_tokens")], 1, 1),
        ("qwen35", 6, SSM | {"nextn_predict_layers": 1}, blocks([5]), 1, 1),
        ("bert", 2, {}, [Tensor("token_embd.weight"), *blocks(range(2))], 2, 0),
        ("llada", 2, {}, [Tensor("token_embd.weight"), *blocks(range(2))], 3, 0),
        ("lfm3", 2, {"attention.causal": False}, blocks(range(2)), 2, 0),
    ],
)
def test_what_a_token_passes_through(figures, architecture, layers, settings, tensors, matrices, caches):
    result = figures(architecture, layers, settings, tensors)
    assert result["weight_bytes_per_token"] == matrices * MATRIX
    assert result["kv_cache_bytes"] == result["kv_bytes_per_token"] == caches * CONTEXT * CELL
    assert ("only the figures for prefill" in " ".join(result["assumptions"])) == (not caches)


HEADS = [Tensor("output.weight"), *blocks([2], "nextn.shared_head_head")]
ADAPTERS = [Tensor("blk.0.ffn_up.lora_a", shape=(256, 16, 5)), *blocks([0])]


@pytest.mark.parametrize(
    ("architecture", "layers", "settings", "tensors", "matrices", "allocated", "read"),
    [
        ("mimo2", 5, {"nextn_predict_layers": 3}, [*HEADS, *blocks([2, 3, 4])], 2, 3, 1),
        ("gemma4-assistant", 2, {"nextn_predict_layers": 2}, blocks(range(2)), 2, 0, 2),
        ("t5", 4, {"decoder_block_count": 1}, blocks([0], prefix="dec.blk"), 1, 4, 1),
        ("graniteswitch", 1, {}, ADAPTERS, 2, 1.5, 1.5),
        ("lfm2", 1, {"attention.causal": False}, blocks([0]), 1, 1, 1),
        ("lfm2", 1, {"attention.causal": False, "decision.block_count": 1}, blocks([0]), 1, 0, 0),
        ("qwen3", 1, {"pooling_type": 3}, [Tensor("output.weight"), *blocks([0])], 1, 1, 1),
        ("dflash", 1, {}, [Tensor("markov_w1.weight"), *blocks([0], "ffn_gate_tid2eid"), *blocks([0])], 1, 1, 1),
    ],
)
def test_what_is_there_but_not_read(figures, architecture, layers, settings, tensors, matrices, allocated, read):
    result = figures(architecture, layers, settings, tensors)
    assert result["weight_bytes_per_token"] == matrices * MATRIX
    assert (result["kv_cache_bytes"], result["kv_bytes_per_token"]) == (
        allocated * CONTEXT * CELL,
        read * CONTEXT * CELL,
    )


def test_a_prediction_layer_that_is_not_loaded_takes_no_memory(figures):
    huge = Tensor("blk.1.ffn_up.weight", "Q8_0", (1 << 15, 1 << 18))
    assert figures("glm4moe", 2, {"nextn_predict_layers": 1}, [*blocks([0]), huge])["fits"]


NO_KV_HEADS = {"attention.head_count_kv": by_layer(0, 0, 1)}
NEMOTRON = {"attention.head_count_kv": by_layer(0, 0, 2), "feed_forward_length": by_layer(0, 512, 0)}
COMPRESSED = {"attention.head_count_kv": 1, "attention.key_length": 256, WINDOW: 128}


@pytest.mark.parametrize(
    ("architecture", "layers", "settings", "size"),
    [
        ("mamba2", 3, SSM, 3 * SSM_STATE),
        ("rwkv7", 2, {"wkv.head_size": 64}, 2 * 4 * 256 * (2 + 64)),
        ("rwkv6qwen2", 2, {"wkv.head_size": 64, "token_shift_count": 1}, 2 * 4 * 256 * (1 + 64)),
        ("falcon-h1", 2, SSM, 2 * (SSM_STATE + CONTEXT * CELL)),
        ("qwen35", 8, SSM, 6 * SSM_STATE + 2 * CONTEXT * CELL),
        ("novel", 6, SSM | {"full_attention_interval": 3}, 4 * SSM_STATE + 2 * CONTEXT * CELL),
        ("minimax-01", 8, {}, 7 * 4 * 4 * 64 * 64 + CONTEXT * CELL),
        ("nemotron_h", 3, SSM | NEMOTRON, SSM_STATE + CONTEXT * CELL),
        ("kimi-linear", 3, LATENT | NO_KV_HEADS | {"kda.head_dim": 32}, 2 * 4 * 4 * 32 * (9 + 32) + CONTEXT * 640),
        ("deepseek32", 2, LATENT | INDEXER, 2 * CONTEXT * 2 * (320 + 64)),
        ("glm-dsa", 8, LATENT | INDEXER | {"context_length": 1 << 20}, CONTEXT * 2 * (8 * 320 + 4 * 64)),
        (
            "deepseek4",
            2,
            COMPRESSED | INDEXER | {"attention.compress_ratios": by_layer(4, 128)},
            2 * (2 * 768 * 256 + CONTEXT // 4 * 320 + 256 * 256) + 4 * 2 * (8 * 2 * 320 + 128 * 256),
        ),
        ("gemma3n", 25, {WINDOW: 256, "attention.shared_kv_layers": 5.0}, (4 * CONTEXT + 16 * 768) * CELL),
        ("gemma4", 4, {"attention.shared_kv_layers": 1}, 3 * CONTEXT * CELL),
    ],
)
def test_what_a_conversation_takes(figures, architecture, layers, settings, size):
    assert figures(architecture, layers, settings)["kv_cache_bytes"] == size


@pytest.mark.parametrize(
    ("architecture", "layers", "settings", "full", "window", "cells"),
    [
        ("gemma3", 7, {WINDOW: 100}, 1, 100, 768),
        ("gemma2", 4, {}, 2, 4096, 4608),
        ("llama4", 4, {}, 1, 8192, 8704),
        ("llama4", 4, {WINDOW: 0}, 4, 0, 0),
        ("laguna", 5, {WINDOW: 512}, 2, 512, 1024),
        ("smallthinker", 4, {WINDOW: 512}, 1, 4096, 4608),
        ("exaone4", 30, {WINDOW: 512}, 30, 0, 0),
        ("exaone4", 64, {}, 16, 4096, 4608),
        ("phi3", 4, {WINDOW: 512}, 4, 0, 0),
        ("dflash", 2, {WINDOW: 128}, 0, 128, 768),
        ("moshi", 2, {WINDOW: 512}, 0, 512, CONTEXT),
    ],
)
def test_windows(figures, architecture, layers, settings, full, window, cells):
    result = figures(architecture, layers, settings)
    assert result["kv_bytes_per_token"] == (full * CONTEXT + (layers - full) * window) * CELL
    assert result["kv_cache_bytes"] == (full * CONTEXT + (layers - full) * cells) * CELL


@pytest.mark.parametrize(("architecture", "fits"), [("gemma4", True), ("gemma3n", False)])
def test_a_large_table_may_stay_on_disk(figures, architecture, fits):
    table = Tensor("per_layer_token_embd.weight", "Q8_0", (1 << 15, 1 << 18))
    assert figures(architecture, 1, {}, [table, *blocks([0])])["fits"] is fits


@pytest.mark.parametrize(
    "key", ["num_loops", "hrm.layers_per_stack", "metis.pass_count", "attention.key_length", WINDOW]
)
def test_absurd_counts_cost_no_time(figures, key):
    assert figures("novel", (Kind.UINT64, 1 << 60), {key: (Kind.UINT64, 1 << 60)})["decode"]["layoutc"]["tps"] > 0


@pytest.mark.parametrize(
    ("parts", "gains"),
    [
        (("ssm_beta.weight",), True),
        (("ssm_a", "ssm_d"), True),
        (("ssm_a", "ssm_d", "ssm_x.weight", "ssm_conv1d.bias"), True),
        (("time_mix_first.weight",), False),
    ],
)
def test_a_recurrent_block_costs_layoutc_less_if_it_has_the_operator(figures, parts, gains):
    def seconds(state_size):
        tensors = [*blocks([0]), *(Tensor(f"blk.0.{part}", "F32", (16,)) for part in parts)]
        prefill = figures("mamba2", 1, SSM | {"ssm.state_size": state_size}, tensors)["prefill"]
        return [1 / prefill[case]["tps"] for case in ("plain", "layoutc")]

    theirs, ours = (large - small for large, small in zip(seconds(1024), seconds(16), strict=True))
    assert 0 < ours < 0.5 * theirs if gains else ours == pytest.approx(theirs, rel=0.05)
