"""llama.cpp's own programs, in two versions, on rewritten models."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gguf import GGUFReader

from layoutc import rewriter
from layoutc.rewriter.sample import write_sample
from layoutc.runtime.hardware.cpu import host_target
from tests.support import llama
from tests.support.bridge import RELEASE_FILE, assert_close, assert_says, driver, logits, mock, run, said, write_adapter
from tests.support.programs import KL_MARGIN, ONE_THREAD, TEXT, Divergence, server

pytestmark = pytest.mark.llama

STOCK_IF_PLAIN = {"LAYOUTC_PLAIN": "off"}


def complete(build, model, *options, prompt="The capital of France is", **more):
    program = llama.program("llama-completion", build)
    settings = ("-n", "8", "-c", "256", "--temp", "0", "-no-cnv", "--ignore-eos", *ONE_THREAD)
    env = mock("DRAIN_LOG") | {"OMP_WAIT_POLICY": "passive"}  # threads may outnumber cores
    return run(program, "-m", model, "-p", prompt, *settings, *options, env=env, **more)


@pytest.mark.models
def test_completion(build, smollm2):
    result = complete(build, smollm2.rewritten)
    assert "Paris" in result.stdout
    kernels, attention = said(result)
    assert kernels.startswith(f"layoutc: using {host_target()} kernels for ") and "attention for f16" in attention


@pytest.mark.models
def test_bench(build, moe):
    options = ("-p", "64", "-n", "4", "-r", "1", "-o", "json", *ONE_THREAD)
    result = run(llama.program("llama-bench", build), "-m", moe.rewritten, *options)
    assert [(row["n_prompt"], row["n_gen"]) for row in json.loads(result.stdout)] == [(64, 0), (0, 4)]
    assert_says(result, "using")


@pytest.mark.models
def test_gpt2_diverges_no_more_than_llama_cpps_two_paths(tmp_path, build, gpt2):
    """conda-forge's build does not repack, so it borrows the native one's bound. There the head stays plain:
    BLAS does not quantise its input, as llama.cpp's own kernels and ours do, and that input has outliers."""
    native = Divergence(tmp_path, "native", gpt2.plain, 12)
    ours, rewritten = native, gpt2.rewritten
    if build != "native":
        ours = Divergence(tmp_path, build, gpt2.plain, 12)
        rewritten = rewriter.rewrite(gpt2.plain, tmp_path / "body.gguf", exclude=["token_embd"]).paths[0]
    assert ours(rewritten) <= KL_MARGIN * native(gpt2.plain, bridged=False)


@pytest.mark.models
@pytest.mark.parametrize("fast", [0, 1])
@pytest.mark.parametrize("model", ["smollm2", "moe", "gpt2"])
def test_threads_with_a_small_stack(tmp_path, request, model, fast):
    """Between them, the models have panels, experts and last rows. An empty cache makes the threads calibrate."""
    plain, rewritten = request.getfixturevalue(model)
    env = {"DRIVER_PROMPT": 150, "LAYOUTC_FAST": fast, "LAYOUTC_VERBOSE": 1, "LAYOUTC_CACHE": tmp_path}
    roomy, _ = logits(tmp_path, driver(), rewritten, env=env)
    # A build for AMX takes 67 KiB of each stack for its thread-local tiles, and stock cannot start with less.
    stock = run(driver(), plain, tmp_path / "out", env={"OMP_STACKSIZE": "32k"}, bridged=False, ok=None)
    size = "100k" if "OMP: Error" in stock.stderr else "32k"
    assert np.array_equal(logits(tmp_path, driver(), rewritten, env=env | {"OMP_STACKSIZE": size})[0], roomy)


def numbers(start, end):
    return " ".join(f"{number}," for number in range(start, end))


def count_on(request, start):
    prompt = numbers(start, start + 6)
    return request("/completion", {"prompt": prompt, "n_predict": 8, "temperature": 0, "cache_prompt": False})


@pytest.mark.models
@pytest.mark.parametrize("cache", ["--kv-unified", "--no-kv-unified"])
def test_server_answers_parallel_requests(tmp_path, build, smollm2, cache):
    starts = range(10, 90, 10)
    with server(tmp_path, build, "-m", smollm2.rewritten, "-np", "4", cache) as request, ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda start: count_on(request, start), starts))
    assert [answer["content"] for answer in answers] == [f" {start + 6}, {start + 7}," for start in starts]
    assert len({answer["id_slot"] for answer in answers}) > 1


@pytest.mark.models
def test_the_cache_can_be_shifted_saved_and_restored(tmp_path, smollm2):
    options = ("-np", "1", "-c", "256", "--context-shift", "--slot-save-path", tmp_path, "-ctk", "q8_0")
    with server(tmp_path, "native", "-m", smollm2.rewritten, *options) as request:

        def count_past(end, tokens):
            return request("/completion", {"prompt": numbers(10, end), "n_predict": tokens, "temperature": 0})

        assert count_past(70, 40)["content"] == " " + numbers(70, 80)  # four tokens each: it outgrows the context
        count_past(30, 1)
        request("/slots/0?action=save", {"filename": "slot"})
        count_on(request, 50)
        request("/slots/0?action=restore", {"filename": "slot"})
        answer = count_past(31, 8)
    assert answer["content"] == " 31, 32," and answer["timings"]["prompt_n"] <= 5


@pytest.mark.models
@pytest.mark.parametrize("order", [1, -1], ids=["rewritten draft", "rewritten target"])
def test_speculation_mixes_plain_and_rewritten(tmp_path, build, smollm2, order):
    target, draft = smollm2[::order]
    with server(tmp_path, build, "-m", target, "-md", draft, "--spec-type", "draft-simple", "-np", "1") as request:
        answer = count_on(request, 10)
    assert answer["content"] == " 16, 17," and answer["timings"]["draft_n_accepted"] > 0


def test_embeddings(tmp_path, build, sample):
    vectors = []
    for model in sample:
        with server(tmp_path, build, "-m", model, "--embeddings", "--pooling", "mean", env=STOCK_IF_PLAIN) as request:
            vectors.append(request("/v1/embeddings", {"input": "a row of the tile"})["data"][0]["embedding"])
    assert np.dot(*vectors) > 0.999


def test_load_modes_and_thread_counts_change_nothing(build, sample):
    modes = {
        "native": [("--load-mode", mode) for mode in ("none", "mmap+mlock", "dio")],
        "conda": [("--no-mmap",), ("--mlock",), ("--direct-io",)],
    }[build]
    settings = [(), *modes, ("-t", "3"), ("-t", "8"), ("--override-tensor", "ffn=CPU"), ("-ub", "4")]
    texts = [complete(build, sample.rewritten, *options, prompt="in").stdout for options in settings]
    assert len(set(texts)) == 1 and len(texts[0].strip()) > len("in")


@pytest.mark.parametrize("variable", ["DRIVER_PATH", "DRIVER_FILE"])
@pytest.mark.parametrize("model", ["sample", "moe"])
def test_logits(request, tmp_path, build, model, variable):
    plain, rewritten = request.getfixturevalue(model)
    theirs, _ = logits(tmp_path, driver(build), plain, bridged=False)
    ours, result = logits(tmp_path, driver(build), rewritten, env={variable: 1})
    assert_close(ours, theirs)
    assert "REPACK model buffer" not in result.stderr  # one copy of the weights


@pytest.mark.models
def test_lora(tmp_path, build, moe):
    adapted = {"DRIVER_LORA": write_adapter(tmp_path / "adapter.gguf", moe.rewritten)} | STOCK_IF_PLAIN
    ours, theirs = (logits(tmp_path, driver(build), model, env=adapted)[0] for model in moe[::-1])
    assert_close(ours, theirs)
    with pytest.raises(AssertionError):
        assert_close(ours, logits(tmp_path, driver(build), moe.plain)[0])


def test_the_first_releases_file_runs(tmp_path, build):
    write_sample(tmp_path / "plain.gguf", layers=1)
    theirs, _ = logits(tmp_path, driver(build), tmp_path / "plain.gguf", bridged=False)
    assert_close(logits(tmp_path, driver(build), RELEASE_FILE)[0], theirs)


@pytest.mark.models
def test_shard_sets_run_whole_or_half_rewritten(tmp_path, build, moe):
    run(llama.program("llama-gguf-split", build), "--split-max-tensors", "8", moe.plain, tmp_path / "plain")
    plain = sorted(tmp_path.glob("plain-*.gguf"))
    shards = rewriter.rewrite(plain[0], tmp_path / "set.gguf").paths
    whole, result = logits(tmp_path, driver(build), shards[0])
    assert len(shards) == 3 and len(said(result)) == 2
    assert (whole == logits(tmp_path, driver(build), moe.rewritten)[0]).all()
    for number in (0, 2):
        shutil.copyfile(plain[number], shards[number])
        half, result = logits(tmp_path, driver(build), shards[0])
        assert_close(half, whole)
        assert_says(result, "using")


def test_stock_llama_cpp_refuses_the_file(tmp_path, build, sample):
    assert "invalid ggml type" in run(driver(build), sample.rewritten, tmp_path / "out", bridged=False, ok=False).stderr


@pytest.mark.models
@pytest.mark.parametrize("tool", ["split", "merge", "quantize", "export-lora", "save"])
def test_tools_that_would_write_garbage_stop(tmp_path, build, moe, tool):
    model, out = moe.rewritten, tmp_path / "out.gguf"
    split, quantize, export = (
        llama.program(f"llama-{name}", build) for name in ("gguf-split", "quantize", "export-lora")
    )
    if tool == "merge":
        run(split, "--split-max-tensors", "8", moe.plain, tmp_path / "plain")
        model = rewriter.rewrite(min(tmp_path.glob("plain-*")), tmp_path / "set.gguf").paths[0]
    command = {
        "split": (split, "--split-max-tensors", "8", model, out),
        "merge": (split, "--merge", model, out),
        "quantize": (quantize, model, out, "COPY"),
        "export-lora": (
            export,
            "-m",
            model,
            "--lora",
            write_adapter(tmp_path / "adapter.gguf", moe.rewritten),
            "-o",
            out,
        ),
        "save": (driver(build), model, out),
    }[tool]
    assert_says(run(*command, env={"DRIVER_SAVE": 1}, ok=False), ".weight' is interleaved", "layoutc restore")
    assert not any(path.stat().st_size for path in tmp_path.glob("out*"))


@pytest.mark.models
def test_imatrix_collects_the_same_statistics(tmp_path, build, moe):
    def collect(model, bridged):
        out = tmp_path / f"{model.stem}.imatrix.gguf"
        options = ("-f", TEXT, "-c", "128", "--chunks", "4", "-o", out, *ONE_THREAD)
        run(llama.program("llama-imatrix", build), "-m", model, *options, bridged=bridged)
        return {tensor.name: tensor.data for tensor in GGUFReader(out).tensors if not tensor.name.endswith(".stats")}

    theirs = collect(moe.plain, False)
    for ours in (collect(model, True) for model in moe):
        assert ours.keys() == theirs.keys() >= {"blk.0.attn_q.weight.in_sum2", "blk.1.ffn_down_exps.weight.counts"}
        for name, expected in theirs.items():
            assert np.linalg.norm(ours[name] - expected) < 0.05 * np.linalg.norm(expected), name


@pytest.mark.models
def test_check_tensors_stays_on_and_verify_stands_in(build, gpt2):
    assert_says(complete(build, gpt2.rewritten, "--check-tensors", ok=False), "--check-tensors", "layoutc verify")
    rewriter.verify(gpt2.rewritten)
