import pytest
from gguf import GGUFValueType as Kind

from layoutc.errors import LayoutcError
from layoutc.report import Scenario, forecast
from layoutc.report.headers import header_named
from layoutc.report.workload import workload_of
from tests.support import llama
from tests.support.gguf_files import Tensor, weight, write_gguf, write_shards

Q4_K, Q6_K = 144 / 256, 210 / 256
HEADS = {"block_count": 6, "embedding_length": 512, "attention.head_count": 8}


def report(tmp_path, tensors=None, settings=HEADS, architecture="llama", **scenario):
    keys = {f"{architecture}.{key}": value for key, value in settings.items()}
    path = write_gguf(tmp_path / "m.gguf", tensors or [weight("ffn_up")], keys, architecture=architecture, sparse=True)
    return forecast(path, bandwidth=10, scenario=Scenario(**scenario)).as_json()


def test_an_untied_table_is_looked_up_and_a_tied_one_is_read(tmp_path):
    table, head = Tensor("token_embd.weight", "Q4_K", (512, 1000)), Tensor("output.weight", "Q6_K", (512, 1000))
    assert report(tmp_path, [table, head])["types"] == {
        "Q6_K": {"bytes_per_token": 512_000 * Q6_K, "multiply_adds_per_token": 512_000}
    }
    assert report(tmp_path, [table])["weight_bytes_per_token"] == 512_000 * Q4_K


def test_a_head_in_another_shard_unties_the_table(tmp_path):
    first, *_ = write_shards(tmp_path, [[Tensor("token_embd.weight")], [Tensor("output.weight", "Q6_K")]])
    assert list(forecast(first, bandwidth=10).as_json()["types"]) == ["Q6_K"]


def test_experts_count_by_the_share_in_use_which_grows_with_the_batch(tmp_path):
    experts, settings = [weight("ffn_up_exps", shape=(256, 16, 8))], {"expert_used_count": 2}
    one, two = (report(tmp_path, experts, settings, batch=batch) for batch in (1, 2))
    size = 256 * 16 * 8 * Q4_K
    assert one["weight_bytes_per_token"] == size / 4
    assert two["ceiling_tps"] == pytest.approx(2 * 10e9 / (size * (1 - 0.75**2)))
    assert "all are counted" in " ".join(report(tmp_path, experts, {})["assumptions"])


def test_towers_and_prediction_layers_are_not_read(tmp_path):
    tensors = [weight("ffn_up"), Tensor("blk.1.ffn_up.weight"), Tensor("v.blk.0.attn_q.weight")]
    result = report(tmp_path, tensors, {"block_count": 2, "nextn_predict_layers": 1})
    assert result["weight_bytes_per_token"] == 256 * 16 * Q4_K


WINDOW = {"attention.sliding_window": 100}
LATENT = {"attention.kv_lora_rank": 512, "rope.dimension_count": 64, "attention.head_count_kv": 1}


@pytest.mark.parametrize(
    ("architecture", "settings", "elements"),
    [
        ("llama", {}, 6 * 1000 * 2 * 512),
        ("llama", {"attention.head_count_kv": 2}, 6 * 1000 * 2 * 128),
        ("llama", {"attention.key_length": 128, "attention.value_length": 32}, 6 * 1000 * 8 * 160),
        ("lfm2", {"attention.head_count_kv": (Kind.INT32, [0, 0, 2, 0, 4, 0])}, 1000 * 2 * 64 * 6),
        ("llama", WINDOW, 6 * 1000 * 1024),
        ("gemma2", WINDOW, (3 * 1000 + 3 * 100) * 1024),
        ("gemma3", WINDOW, (1000 + 5 * 100) * 1024),
        ("novel", WINDOW | {"attention.sliding_window_pattern": 3}, (2 * 1000 + 4 * 100) * 1024),
        ("novel", WINDOW | {"attention.sliding_window_pattern": (Kind.BOOL, [True] + [False] * 5)}, 5100 * 1024),
        ("deepseek2", LATENT, 6 * 1000 * 576),
    ],
)
def test_the_kv_cache(tmp_path, architecture, settings, elements):
    result = report(tmp_path, None, HEADS | settings, architecture, context=1000)
    assert result["kv_bytes_per_token"] == 2 * elements
    assert result["ceiling_tps"] == pytest.approx(10e9 / (result["weight_bytes_per_token"] + 2 * elements))


def test_the_kv_cache_follows_its_type_and_the_batch(tmp_path):
    assert report(tmp_path, kv_type="q8_0", batch=3, context=256)["kv_cache_bytes"] == 3 * 6 * 256 * 32 * 34
    assert report(tmp_path, kv_type="f32/q4_0", context=1)["kv_cache_bytes"] == 6 * 256 * (512 * 4 + 16 * 18)


def test_a_quantised_cache_that_llama_cpp_refuses_is_refused(tmp_path):
    with pytest.raises(LayoutcError, match="heads of 80 are no multiple of 32"):
        report(tmp_path, None, HEADS | {"embedding_length": 640}, "phi2", kv_type="q8_0")
    with pytest.raises(LayoutcError, match="its keys serve as its values"):
        report(tmp_path, None, HEADS | LATENT, "deepseek2", kv_type="q8_0/q4_0")


def test_mla_without_absorbed_weights_caches_whole_heads(tmp_path):
    settings = HEADS | LATENT | {"block_count": 1, "attention.head_count_kv": 8}
    result = report(tmp_path, [weight("attn_kv_b")], settings, "deepseek2", context=10)
    assert result["kv_bytes_per_token"] == 10 * 1024 * 2
    assert "no attn_k_b" in result["assumptions"][0]


def test_what_is_not_understood_is_stated(tmp_path):
    assert report(tmp_path)["assumptions"] == []
    notes = " ".join(report(tmp_path, None, HEADS | WINDOW, "novel")["assumptions"])
    assert "'novel' is not known" in notes and "which layers use its 100-token window" in notes
    assert "not known" in forecast(tmp_path / "m.gguf", "rpi5").text().splitlines()[1]


@pytest.mark.parametrize("value", ["many", -1.5, (Kind.INT64, -4), (Kind.UINT32, []), (Kind.STRING, ["a"]), 0])
@pytest.mark.parametrize("key", HEADS)
def test_senseless_metadata_gives_no_cache_and_says_so(tmp_path, key, value):
    result = report(tmp_path, None, HEADS | {key: value})
    assert result["kv_cache_bytes"] == 0 and "no KV cache" in result["assumptions"][0]


@pytest.mark.parametrize(
    ("name", "billions"),
    {
        "smollm2-135m": 0.1345,
        "smollm2-1.7b": 1.711,
        "gemma-3-1b": 1.0,
        "llama-3.2-1b": 1.236,
        "llama-3.2-3b": 3.21,
        "llama-3.1-8b": 8.03,
        "llama-3.3-70b": 70.6,
        "qwen3-8b": 8.19,
        "qwen3-30b-a3b": 30.5,
        "deepseek-v3": 671,
    }.items(),
)
def test_presets_have_their_published_sizes(name, billions):
    assert workload_of(header_named(name)).parameters == pytest.approx(billions * 1e9, rel=0.002)


def test_deepseek_is_as_published():
    workload = workload_of(header_named("DeepSeek-V3"))
    assert workload.multiply_adds == pytest.approx(37e9, rel=0.015)
    assert workload.size == pytest.approx(377 * 2**30, rel=0.005)


@pytest.mark.llama
@pytest.mark.models
def test_a_preset_matches_what_llama_quantize_wrote():
    real, preset = (header_named(name) for name in (llama.model("smollm2-135m"), "smollm2-135m"))
    assert set(real.tensors) == set(preset.tensors)
    assert workload_of(real).memory == workload_of(preset).memory
