"""Plain models: interleaved at load, multiplied where they lie, beside other back ends, and left to ggml."""

import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pytest

from layoutc.runtime.hardware.cpu import host_target
from tests.support import llama
from tests.support.bridge import (
    HERE,
    LAYOUTC_RUN,
    assert_close,
    assert_says,
    driver,
    logits,
    mock,
    mock_gpu,
    needs_vectors,
    run,
    said,
    token_errors,
    way_of,
    write_adapter,
)
from tests.support.programs import KL_MARGIN, Divergence, server

pytestmark = [pytest.mark.llama, needs_vectors]

LONG = {"DRIVER_PROMPT": 70}  # enough for a GPU to ask for the batch, and for each expert to get some tokens


def stock(folder, model, build="native", **env):
    return logits(folder, driver(build), model, env=env, bridged=False)


@pytest.mark.models
@pytest.mark.parametrize("variable", ["DRIVER_PATH", "DRIVER_FILE", "DRIVER_READ"])
@pytest.mark.parametrize("model", ["sample", "moe"])
def test_by_default_it_gives_the_logits_of_the_rewritten_file(request, tmp_path, model, variable):
    plain, rewritten = request.getfixturevalue(model)
    ours, result = logits(tmp_path, driver(), plain, env={variable: 1})
    assert way_of(result) == "interleaved" and "REPACK model buffer" not in result.stderr
    assert np.array_equal(ours, logits(tmp_path, driver(), rewritten)[0])


@pytest.mark.models
@pytest.mark.parametrize("env", [{"DRIVER_NO_REPACK": 1}, {"LAYOUTC_PLAIN": "mapped"}], ids=str)
@pytest.mark.parametrize("model", ["sample", "moe"])
def test_bytes_can_be_left_alone(request, tmp_path, build, model, env):
    plain = request.getfixturevalue(model).plain
    ours, result = logits(tmp_path, driver(build), plain, env=LONG | env)
    assert way_of(result) == "mapped" and "REPACK model buffer" not in result.stderr
    assert_close(ours, stock(tmp_path, plain, build, **LONG)[0])


def test_a_build_that_cannot_repack_gains_the_same(tmp_path, sample):
    ours, result = logits(tmp_path, driver(), sample.plain, env=mock("NO_REPACKING"))
    assert way_of(result) == "interleaved" and np.array_equal(ours, logits(tmp_path, driver(), sample.plain)[0])


def test_the_older_llama_cpp_gains_the_same(tmp_path, sample):
    ours, result = logits(tmp_path, driver("conda"), sample.plain)
    assert way_of(result) == "interleaved"
    assert_close(ours, stock(tmp_path, sample.plain, "conda")[0])


def test_locked_memory_changes_nothing(tmp_path, sample):
    ours, result = logits(tmp_path, driver(), sample.plain, env={"DRIVER_LOCK": 1})
    assert way_of(result) == "interleaved" and np.array_equal(ours, logits(tmp_path, driver(), sample.plain)[0])


@pytest.mark.models
@pytest.mark.parametrize("where", [{}, {"IN_CONTAINER": 1}], ids=str)
def test_a_tied_head_counts_towards_the_memory_that_copies_need(tmp_path, smollm2, where):
    """Without its head, this model needs 82,000 kB."""
    for room, way in ((95_000, "mapped"), (120_000, "interleaved")):
        env = mock("LITTLE_MEMORY") | where | {"FREE_KB": room}
        assert way_of(logits(tmp_path, driver(), smollm2.plain, env=env)[1]) == way


def test_a_model_that_would_not_fit_twice_stays_mapped(tmp_path, sample):
    ours, result = logits(tmp_path, driver(), sample.plain, env=LONG | mock("LITTLE_MEMORY") | {"FREE_KB": 100})
    assert way_of(result) == "mapped"
    assert_says(result, "the free memory would not hold")
    assert_close(ours, stock(tmp_path, sample.plain, **LONG)[0])


@pytest.mark.models
def test_off_leaves_it_to_llama_cpp(tmp_path, build, moe):
    ours, result = logits(tmp_path, driver(build), moe.plain, env={"LAYOUTC_PLAIN": "off"})
    assert np.array_equal(ours, stock(tmp_path, moe.plain, build)[0]) and "layoutc:" not in result.stderr


def test_a_mistyped_mode_is_refused(tmp_path, sample):
    result = run(driver(), sample.plain, tmp_path / "out", env={"LAYOUTC_PLAIN": "on"}, ok=False)
    assert_says(result, "'on'", "auto, mapped or off")


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ("no compiler", "runs as stock"),
        ("no compiler for the kernels", "could not be built"),
        ("no room for the kernels", "could not be built"),
        ("an unknown ggml", "cannot work with it"),
        ("no vector kernels", "LAYOUTC_TARGET=portable names no vector kernels"),
    ],
)
def test_whatever_goes_wrong_it_runs_as_stock_and_says_why(tmp_path, sample, trouble, words):
    prefix, env = {
        "no compiler": (LAYOUTC_RUN, {"CC": "false"}),
        "no compiler for the kernels": ((), {"CC": "false", "LAYOUTC_KERNELS": tmp_path / "kernels"}),
        "no room for the kernels": ((), {"LAYOUTC_KERNELS": sample.plain / "kernels"}),
        "an unknown ggml": ((), mock("LARGER_TENSOR")),
        "no vector kernels": ((), {"LAYOUTC_TARGET": "portable"}),
    }[trouble]
    ours, result = logits(tmp_path, *prefix, driver(), sample.plain, env=env, bridged=not prefix)
    assert_says(result, words)
    assert np.array_equal(ours, stock(tmp_path, sample.plain)[0])


@pytest.mark.parametrize("reading", ["DRIVER_PATH", "DRIVER_READ"])
def test_a_model_that_has_run_is_saved_with_its_own_bytes(tmp_path, sample, reading):
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    result = run(driver(), sample.plain, tmp_path / "out", env={reading: 1, "DRIVER_SAVE_AFTER": ours})
    env = {"DRIVER_NO_REPACK": 1, "DRIVER_SAVE_AFTER": theirs}
    run(driver(), sample.plain, tmp_path / "out", env=env, bridged=False)
    assert way_of(result) == "interleaved" and ours.read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize("reading", ["DRIVER_PATH", "DRIVER_READ"])
def test_an_observer_that_reads_the_weights_itself_finds_their_own_bytes(tmp_path, sample, reading):
    _, result = logits(tmp_path, driver(), sample.plain, env={reading: 1, "DRIVER_SUM": 1})
    _, without = stock(tmp_path, sample.plain, DRIVER_NO_REPACK=1, DRIVER_SUM=1)
    assert way_of(result) == "interleaved" and result.stdout == without.stdout and "ffn_up" in result.stdout


@pytest.mark.models
def test_lora(tmp_path, moe):
    adapted = {"DRIVER_LORA": write_adapter(tmp_path / "adapter.gguf", moe.rewritten)}
    ours, result = logits(tmp_path, driver(), moe.plain, env=adapted)
    assert way_of(result) == "interleaved"
    assert_close(ours, stock(tmp_path, moe.plain, **adapted)[0])


@pytest.mark.models
@pytest.mark.parametrize("mode", ["auto", "mapped"])
def test_it_diverges_no_more_than_llama_cpps_two_paths(tmp_path, gpt2, mode):
    divergence = Divergence(tmp_path, "native", gpt2.plain, 6)
    assert divergence(gpt2.plain, LAYOUTC_PLAIN=mode) <= KL_MARGIN * divergence(gpt2.plain, bridged=False)


@pytest.mark.models
@pytest.mark.parametrize("reading", ["DRIVER_PATH", "DRIVER_READ"])
def test_memory_holds_one_copy(tmp_path, smollm2, reading):
    def peak(way, **env):
        result = run(driver(), smollm2.plain, tmp_path / "out", env={"DRIVER_PEAK": 1, reading: 1} | env)
        assert way_of(result) == way
        return int(re.search(r"VmHWM:\s*(\d+)", result.stdout)[1]) * 1024

    assert peak("interleaved") - peak("mapped", LAYOUTC_PLAIN="mapped") < 0.1 * smollm2.plain.stat().st_size


@pytest.mark.models
@pytest.mark.parametrize("placed", [{"DRIVER_LAYERS": 0}, {"DRIVER_LAYERS": 1}, {"DRIVER_ON_CPU": "exps"}], ids=str)
def test_a_gpu_is_given_the_same_nodes_as_without_us(tmp_path, moe, placed):
    env = LONG | placed | {"DRIVER_BACKEND": mock_gpu(), "DRIVER_NO_REPACK": 1}
    for settings in (env, {name: value for name, value in env.items() if name != "DRIVER_NO_REPACK"}):
        theirs, without = stock(tmp_path, moe.plain, **settings)
        ours, result = logits(tmp_path, driver(), moe.plain, env=settings)
        assert result.stdout == without.stdout and "MockGPU MUL_MAT " in result.stdout
        assert ("MockGPU MUL_MAT_ID" in result.stdout or settings is not env) and "CUSTOM" not in result.stdout
        assert "interleaved" not in way_of(result)
        assert_close(ours, theirs)


@pytest.mark.models
@pytest.mark.parametrize("reading", ["DRIVER_PATH", "DRIVER_READ"])
def test_a_gpus_pinned_memory_keeps_plain_bytes(tmp_path, moe, reading):
    env = LONG | {"DRIVER_BACKEND": mock_gpu(), "MOCK_PINNED": 1, "DRIVER_LAYERS": 1, reading: 1}
    (theirs, without), (ours, result) = (
        stock(tmp_path, moe.plain, **env),
        logits(tmp_path, driver(), moe.plain, env=env),
    )
    assert reading == "DRIVER_PATH" or "MockGPU_Host model buffer" in result.stderr
    assert result.stdout == without.stdout and "MockGPU MUL_MAT_ID" in result.stdout and way_of(result) == "mapped"
    assert_close(ours, theirs)


@pytest.mark.models
def test_beside_a_gpu_we_run_the_cpus_share(tmp_path, moe):
    env = {"DRIVER_BACKEND": mock_gpu(), "DRIVER_NO_REPACK": 1, "DRIVER_LAYERS": 1}
    assert way_of(logits(tmp_path, driver(), moe.plain, env=env)[1]) == "mapped"


@pytest.mark.models
def test_back_ends_that_are_plug_ins(tmp_path, moe):
    theirs, _ = stock(tmp_path, moe.plain, "plugins")
    for model in moe:
        ours, result = logits(tmp_path, driver("plugins"), model)
        assert "loaded CPU backend from" in result.stderr and way_of(result) == "interleaved"
        assert_close(ours, theirs)


SERVE = """
import ctypes, sys
ggml, rpc = (ctypes.CDLL(f"{sys.argv[1]}/lib{name}.so") for name in ("ggml", "ggml-rpc"))
ggml.ggml_backend_load_all()
ggml.ggml_backend_dev_by_type.restype = ctypes.c_void_p
cpu, one = ctypes.c_void_p(ggml.ggml_backend_dev_by_type(0)), ctypes.c_size_t(1)
rpc.ggml_backend_rpc_start_server(sys.argv[2].encode(), None, one, one, ctypes.byref(cpu))
"""


@pytest.fixture
def rpc():
    """A server without the bridge, which would abort on a node of ours."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    endpoint = "{}:{}".format(*address)
    command = [sys.executable, "-c", SERVE, llama.library_dir("plugins"), endpoint]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(ConnectionError), socket.create_connection(address):
                break
            time.sleep(0.05)
        yield endpoint
        process.kill()


@pytest.mark.models
@pytest.mark.parametrize("placed", [{"DRIVER_LAYERS": 2}, {"DRIVER_ON_CPU": "exps"}], ids=str)
def test_beside_the_rpc_back_end(tmp_path, moe, rpc, placed):
    env = LONG | placed | {"DRIVER_RPC": rpc}
    theirs, without = stock(tmp_path, moe.plain, "plugins", **env)
    ours, result = logits(tmp_path, driver("plugins"), moe.plain, env=env)
    placings = [re.findall(r"RPC\S* model buffer size.*|splits = .*", each.stderr) for each in (result, without)]
    assert placings[0] == placings[1] and len(placings[0]) > 1 and way_of(result)
    assert_close(ours, theirs)
    assert way_of(logits(tmp_path, driver("plugins"), moe.plain, env=env | {"DRIVER_NO_REPACK": 1})[1]) == "mapped"
    refusal = run(driver("plugins"), moe.rewritten, tmp_path / "out", env=env, ok=False)
    assert_says(refusal, "is interleaved", "-dev none")


TWO_COPIES = """
import ctypes, sys
for library, out in zip(sys.argv[2::2], sys.argv[3::2]):
    words = (ctypes.c_char_p * 3)(b"driver", sys.argv[1].encode(), out.encode())
    assert ctypes.CDLL(library).main(3, words) == 0
"""


@pytest.mark.toolchains
def test_a_second_copy_of_ggml_runs_as_stock(tmp_path, sample):
    """Each is opened privately, as two Python packages would open theirs."""
    first = driver("native", shared=True)
    built, second = llama.build_dir("native"), tmp_path / "second.so"
    objects = (each for part in ("src", "ggml/src") for each in (built / part / "CMakeFiles").rglob("*.o"))
    includes = (f"-I{each}" for each in llama.include_dirs())
    source = ("-x", "c", HERE / "driver.c", "-x", "none")
    run(llama.compiler(), "-shared", "-fPIC", "-fopenmp", *includes, *source, *objects, "-o", second, bridged=False)
    outs = tmp_path / "first.f32", tmp_path / "second.f32"
    result = run(sys.executable, "-c", TWO_COPIES, sample.plain, first, outs[0], second, outs[1])
    assert way_of(result) == "interleaved"
    assert_says(result, "another copy of ggml")
    assert np.array_equal(np.fromfile(outs[0], np.float32), logits(tmp_path, driver(), sample.plain)[0].ravel())
    assert np.array_equal(np.fromfile(outs[1], np.float32), stock(tmp_path, sample.plain)[0].ravel())


@pytest.mark.models
def test_the_router_speeds_the_models_of_a_folder_and_of_a_preset(tmp_path, smollm2):
    (tmp_path / "models/small").mkdir(parents=True)
    (tmp_path / "models/small/small.gguf").symlink_to(smollm2.plain)
    (tmp_path / "presets.ini").write_text(f"[chosen]\nmodel = {smollm2.plain}\nno-repack = true\n")
    options = ("--models-dir", tmp_path / "models", "--models-preset", tmp_path / "presets.ini")
    with server(tmp_path, "native", *options, env={"LLAMA_CACHE": tmp_path / "cache"}) as request:
        for model in ("small", "chosen"):
            question = {"model": model, "prompt": "Rome is in Italy. The capital of France is", "temperature": 0}
            assert "Paris" in request("/completion", question | {"n_predict": 4})["content"]
    log = (tmp_path / "server.log").read_text(errors="replace")
    assert len(set(re.findall(rf"using {host_target()} kernels for .*", log))) >= 2


def test_a_library_built_ahead_of_time_serves_the_plain_model_named(tmp_path, cli, sample):
    cli("bridge", shutil.copy(sample.plain, tmp_path), "--target", host_target(), "-o", "lib.so")
    for mode, way in (("auto", "interleaved"), ("mapped", "mapped")):
        env = LONG | {"LAYOUTC_PLAIN": mode}
        alone = env | {"LD_PRELOAD": tmp_path / "lib.so", "PATH": ""}
        ours, result = logits(tmp_path, driver(), sample.plain, env=alone, bridged=False)
        assert way_of(result) == way and all("using" in line for line in said(result))
        assert_close(ours, stock(tmp_path, sample.plain, **LONG)[0])


@pytest.mark.models
@needs_vectors
@pytest.mark.parametrize("type", ["BF16", "F16"])
def test_a_model_of_floats_gains_too(tmp_path, type):
    model = llama.model("smollm2-135m", type)
    ours, result = logits(tmp_path, driver(), model, env=LONG)
    assert_says(result, f"kernels for {type.lower()}")
    assert way_of(result) == "mapped" and token_errors(ours, stock(tmp_path, model, **LONG)[0]).max() < 0.05


@pytest.mark.models
@needs_vectors
def test_floats_are_interleaved_at_load_for_fast(tmp_path):
    model = llama.model("smollm2-135m", "BF16")
    ours, result = logits(tmp_path, driver(), model, env=LONG | {"LAYOUTC_FAST": 1})
    assert way_of(result) == ("mapped" if host_target() in ("avx2", "neon") else "interleaved")
    assert np.median(token_errors(ours, stock(tmp_path, model, **LONG)[0])) < 0.15
