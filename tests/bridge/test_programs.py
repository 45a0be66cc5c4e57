"""llama.cpp's own programs, in two versions, on rewritten models."""

import http.client
import json
import re
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from layoutc import rewriter
from layoutc.hardware.cpu import host_target
from layoutc.rewriter.sample import write_sample
from layoutc.runtime.bridge.launch import bridged_environment
from tests.support import llama
from tests.support.bridge import RELEASE_FILE, assert_close, assert_says, driver, logits, mock, run, said, write_adapter

TEXT = llama.SOURCE / "docs/build.md"  # any long English text that does not change
ONE_THREAD = ("-t", "1")


def complete(build, model, *options, prompt="The capital of France is", **more):
    program = llama.program("llama-completion", build)
    settings = ("-n", "8", "-c", "256", "--temp", "0", "-no-cnv", "--ignore-eos", *ONE_THREAD)
    env = mock("DRAIN_LOG") | {"OMP_WAIT_POLICY": "passive"}  # threads may outnumber cores
    return run(program, "-m", model, "-p", prompt, *settings, *options, env=env, **more)


def test_completion(build, smollm2):
    result = complete(build, smollm2.rewritten)
    assert "Paris" in result.stdout
    (line,) = said(result)
    assert line.startswith(f"layoutc: using {host_target()} kernels for ")


def test_bench(build, moe):
    options = ("-p", "64", "-n", "4", "-r", "1", "-o", "json", *ONE_THREAD)
    result = run(llama.program("llama-bench", build), "-m", moe.rewritten, *options)
    assert [(row["n_prompt"], row["n_gen"]) for row in json.loads(result.stdout)] == [(64, 0), (0, 4)]
    assert_says(result, "using")


class Divergence:
    """Mean KL divergence from the plain model, not repacked, in the same build."""

    def __init__(self, folder, build, plain, chunks):
        program = llama.program("llama-perplexity", build)
        self.base = folder / f"{build}.logits"
        self.command = (program, "-c", "128", "-b", "128", *ONE_THREAD, "--kl-divergence-base", self.base)
        run(*self.command, "-m", plain, "-f", TEXT, "--chunks", chunks, "--no-repack", bridged=False)

    def __call__(self, model, *options, bridged=True):
        result = run(*self.command, "-m", model, "--kl-divergence", *options, env=mock("DRAIN_LOG", bridged))
        assert bool(said(result)) == bridged
        mean = re.search(r"Mean +KLD: +(\S+).*", result.stdout + result.stderr)
        print(self.base.stem, model.name, *options, mean[0])
        return float(mean[1])


def bound(between_llama_cpps_paths):
    return 1.25 * between_llama_cpps_paths + 0.0001


def test_gpt2_diverges_no_more_than_llama_cpps_two_paths(tmp_path, build, gpt2):
    """conda-forge's build does not repack, so it borrows the native one's bound."""
    native = Divergence(tmp_path, "native", gpt2.plain, 12)
    ours = native if build == "native" else Divergence(tmp_path, build, gpt2.plain, 12)
    assert ours(gpt2.rewritten) <= bound(native(gpt2.plain, bridged=False))


def test_moe_diverges_no_more_than_llama_cpps_two_paths(tmp_path, build, moe):
    """The mean comes from rare flips of an expert, so it takes many tokens to settle.

    conda-forge's two paths are BLAS and, for small batches, its own kernels. Ours gets the same small batches, so that
    the same tokens flip and few are enough.
    """
    chunks, batches = {"native": (300, ()), "conda": (12, ("-ub", "16"))}[build]
    divergence = Divergence(tmp_path, build, moe.plain, chunks)
    assert divergence(moe.rewritten, *batches) <= bound(divergence(moe.plain, *batches, bridged=False))


@contextmanager
def server(folder, build, *options):
    """Gives a function that posts to it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def request(path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
        try:
            connection.request("POST" if body else "GET", path, body and json.dumps(body))
            return json.load(connection.getresponse())
        finally:
            connection.close()

    command = [llama.program("llama-server", build), "--host", "127.0.0.1", "--port", port, "--offline", "--no-webui"]
    command += ["-c", "1024", *ONE_THREAD, *options]
    log = folder / "server.log"
    with log.open("w") as out:
        process = subprocess.Popen(list(map(str, command)), env=bridged_environment(), stdout=out, stderr=out)
    try:
        for _ in range(6000):
            assert process.poll() is None, log.read_text(errors="replace")
            with suppress(ConnectionError):
                if request("/health").get("status") == "ok":
                    break
            time.sleep(0.1)
        yield request
    finally:
        process.kill()
        process.wait()


def count_on(request, start):
    prompt = "".join(f"{number}, " for number in range(start, start + 6)).rstrip()
    return request("/completion", {"prompt": prompt, "n_predict": 8, "temperature": 0, "cache_prompt": False})


def test_server_answers_parallel_requests(tmp_path, build, smollm2):
    starts = range(10, 90, 10)
    with server(tmp_path, build, "-m", smollm2.rewritten, "-np", "4") as request, ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda start: count_on(request, start), starts))
    assert [answer["content"] for answer in answers] == [f" {start + 6}, {start + 7}," for start in starts]
    assert len({answer["id_slot"] for answer in answers}) > 1


@pytest.mark.parametrize("order", [1, -1], ids=["rewritten draft", "rewritten target"])
def test_speculation_mixes_plain_and_rewritten(tmp_path, build, smollm2, order):
    target, draft = smollm2[::order]
    with server(tmp_path, build, "-m", target, "-md", draft, "--spec-type", "draft-simple", "-np", "1") as request:
        answer = count_on(request, 10)
    assert answer["content"] == " 16, 17," and answer["timings"]["draft_n_accepted"] > 0


def test_embeddings(tmp_path, build, sample):
    vectors = []
    for model in sample:
        with server(tmp_path, build, "-m", model, "--embeddings", "--pooling", "mean") as request:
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


def test_lora(tmp_path, build, moe):
    adapted = {"DRIVER_LORA": write_adapter(tmp_path / "adapter.gguf")}
    ours, theirs = (logits(tmp_path, driver(build), model, env=adapted)[0] for model in moe[::-1])
    assert_close(ours, theirs)
    with pytest.raises(AssertionError):
        assert_close(ours, logits(tmp_path, driver(build), moe.plain)[0])


def test_the_first_releases_file_runs(tmp_path, build):
    write_sample(tmp_path / "plain.gguf", layers=1)
    ours, theirs = (logits(tmp_path, driver(build), model)[0] for model in (RELEASE_FILE, tmp_path / "plain.gguf"))
    assert_close(ours, theirs)


def test_shard_sets_run_whole_or_half_rewritten(tmp_path, build, moe):
    run(llama.program("llama-gguf-split", build), "--split-max-tensors", "8", moe.plain, tmp_path / "plain")
    plain = sorted(tmp_path.glob("plain-*.gguf"))
    shards = rewriter.rewrite(plain[0], tmp_path / "set.gguf").paths
    whole, result = logits(tmp_path, driver(build), shards[0])
    assert len(shards) == 3 and len(said(result)) == 1
    assert (whole == logits(tmp_path, driver(build), moe.rewritten)[0]).all()
    for number in (0, 2):
        shutil.copyfile(plain[number], shards[number])
        half, result = logits(tmp_path, driver(build), shards[0])
        assert_close(half, whole)
        assert_says(result, "using")


def test_plain_models_are_untouched(tmp_path, build, moe):
    with_bridge, result = logits(tmp_path, driver(build), moe.plain)
    assert (with_bridge == logits(tmp_path, driver(build), moe.plain, bridged=False)[0]).all()
    assert "layoutc" not in result.stderr


def test_stock_llama_cpp_refuses_the_file(tmp_path, build, sample):
    assert "invalid ggml type" in run(driver(build), sample.rewritten, tmp_path / "out", bridged=False, ok=False).stderr


@pytest.mark.parametrize("tool", ["split", "merge", "quantize", "export-lora", "save", "imatrix"])
def test_tools_that_would_write_garbage_stop(tmp_path, build, moe, tool):
    model, out = moe.rewritten, tmp_path / "out.gguf"
    split, quantize, export, imatrix = (
        llama.program(f"llama-{name}", build) for name in ("gguf-split", "quantize", "export-lora", "imatrix")
    )
    if tool == "merge":
        run(split, "--split-max-tensors", "8", moe.plain, tmp_path / "plain")
        model = rewriter.rewrite(min(tmp_path.glob("plain-*")), tmp_path / "set.gguf").paths[0]
    command = {
        "split": (split, "--split-max-tensors", "8", model, out),
        "merge": (split, "--merge", model, out),
        "quantize": (quantize, model, out, "COPY"),
        "export-lora": (export, "-m", model, "--lora", write_adapter(tmp_path / "adapter.gguf"), "-o", out),
        "save": (driver(build), model, out),
        "imatrix": (imatrix, "-m", model, "-f", TEXT, "-c", "64", "--chunks", "1", "-o", out, *ONE_THREAD),
    }[tool]
    assert_says(run(*command, env={"DRIVER_SAVE": 1}, ok=False), ".weight' is interleaved", "layoutc restore")
    assert not any(path.stat().st_size for path in tmp_path.glob("out*"))


def test_check_tensors_stays_on_and_verify_stands_in(build, gpt2):
    assert "invalid data" in complete(build, gpt2.rewritten, "--check-tensors", ok=False).stderr
    rewriter.verify(gpt2.rewritten)
