"""Every architecture that llama.cpp can make a random model of, rewritten and plain, against stock.

A fixed sample runs with the other tests, and scripts/sweep.sh runs them all.
"""

import re
import shutil
from collections import defaultdict, namedtuple

import numpy as np
import pytest
from gguf import GGUFReader

from layoutc import rewriter
from layoutc.rewriter.model import open_model
from layoutc.rewriter.roles import Role, role_of
from tests.support import llama
from tests.support.bridge import (
    assert_says,
    driver,
    logits,
    mock_gpu,
    needs_vectors,
    run,
    said,
    token_errors,
    way_of,
    write_adapter,
)
from tests.support.rewriting import patch, stored_bytes

pytestmark = pytest.mark.llama

SAMPLE = ("granitemoe-moe", "phi3-dense", "dbrx-moe", "hy_v4-moe", "qwen4exp-moe", "gemma3-dense", "mamba2-dense")
THE_REST = [pytest.param(name, marks=pytest.mark.sweep) for name in llama.architectures() if name not in SAMPLE]

F16, Q4_0, Q8_0 = 1, 2, 8
NO_CONTEXT = 3  # the driver's exit status
USUAL = {"DRIVER_TRACE": 1, "DRIVER_PROMPT": 140, "OMP_WAIT_POLICY": "passive"}  # so long that threads share inputs
SETTINGS = {
    "flash attention": {"DRIVER_FLASH": 1},
    "no flash attention": {"DRIVER_FLASH": 0},
    "q8_0 cache": {"DRIVER_CACHE": Q8_0},
    "q4_0 cache": {"DRIVER_CACHE": Q4_0},
    # llama.cpp's own repacked kernels abort on the MLA models here.
    "three sequences": {"DRIVER_SEQUENCES": 3, "DRIVER_PROMPT": 50, "DRIVER_NO_REPACK": 1},
    "LoRA": {},
    "asserts": {},
}

Model = namedtuple("Model", "name floats plain rewritten adapter")


def with_unit_gains(source, path):
    """llama.cpp draws norms and scales around 0, which leaves most layers next to no say in the logits."""
    for tensor in GGUFReader(shutil.copyfile(source, path), "r+").tensors:
        if re.search(r"norm.*\.weight$|scale(\.weight)?$", tensor.name):
            # Gemma 4 scales its attention by this norm alone, and would be chaotic.
            tensor.data[...] += 0.25 if "attn_q_norm" in tensor.name else 1
    return path


@pytest.fixture(scope="module", params=[*SAMPLE, *THE_REST])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("architecture")
    floats = with_unit_gains(llama.build_dir("archs") / f"{request.param}.gguf", folder / "floats.gguf")
    plain = folder / "plain.gguf"
    usable = ("--tensor-type", "ple_norm=f32")  # llama-quantize would quantise these, and stock then aborts
    run(llama.program("llama-quantize"), *usable, floats, plain, "Q4_K_M", 1, bridged=False)
    rewritten = rewriter.rewrite(plain).paths[0]
    yield Model(request.param, floats, plain, rewritten, write_adapter(folder / "adapter.gguf", rewritten))
    for path in folder.iterdir():
        path.unlink()


def agree(ours, theirs, unquantised, env):
    """Random models differ widely in how far an error moves their logits. So the yardstick is how far quantising the
    weights and the cache moves them, which is about ten times what rounding the activations does."""
    errors = token_errors(ours, theirs) / np.median(token_errors(theirs, unquantised))
    steps = np.split(
        errors, np.array([env["DRIVER_PROMPT"], env["DRIVER_PROMPT"] + 4]) * env.get("DRIVER_SEQUENCES", 1)
    )
    return all(np.median(step) < 0.4 for step in steps) and (errors > 1).sum() < 3  # a token may change its expert


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_graph_and_the_logits_are_stock_llama_cpps(tmp_path, model, setting):
    program = driver("asserts" if setting == "asserts" else "native")
    env = USUAL | SETTINGS[setting] | ({"DRIVER_LORA": model.adapter} if setting == "LoRA" else {})
    theirs, stock = logits(tmp_path, program, model.plain, env=env, bridged=False, ok=None)
    if stock.returncode == NO_CONTEXT and "cache" in setting and model.name not in SAMPLE:
        pytest.skip("stock llama.cpp has no quantised cache for this model")
    assert stock.returncode == 0, stock.stderr[-2000:]

    ours, result = logits(tmp_path, program, model.rewritten, env=env)
    assert_says(result, "using")
    assert result.stdout.splitlines() == stock.stdout.splitlines()  # node for node, in every step

    unquantised, _ = logits(tmp_path, program, model.floats, env=env | {"DRIVER_CACHE": F16}, bridged=False)
    assert agree(ours, theirs, unquantised, env)


@needs_vectors
@pytest.mark.parametrize("case", ["interleaved", "read into memory", "mapped", "beside a GPU"])
def test_so_are_those_of_the_plain_file(tmp_path, model, case):
    env = USUAL | {"DRIVER_NO_REPACK": 1} if case in ("mapped", "beside a GPU") else USUAL
    if case == "beside a GPU":  # which takes the prompt, and leaves the other steps to the CPU
        env = env | {"DRIVER_BACKEND": mock_gpu(), "DRIVER_LAYERS": 0, "DRIVER_SEQUENCES": 2, "DRIVER_PROMPT": 40}
    env = env | {"DRIVER_READ": 1} if case == "read into memory" else env
    theirs, stock = logits(tmp_path, driver(), model.plain, env=env, bridged=False)
    ours, result = logits(tmp_path, driver(), model.plain, env=env)
    assert ("mapped" if "DRIVER_NO_REPACK" in env else "interleaved") in way_of(result)
    assert result.stdout.splitlines() == stock.stdout.splitlines()
    assert agree(ours, theirs, logits(tmp_path, driver(), model.floats, env=env, bridged=False)[0], env)


@needs_vectors
def test_so_are_those_of_a_rewritten_model_in_floats(tmp_path, model):
    plain = tmp_path / "bf16.gguf"
    run(llama.program("llama-quantize"), "--tensor-type", "ple_norm=f32", model.floats, plain, "BF16", 1, bridged=False)
    theirs, stock = logits(tmp_path, driver(), plain, env=USUAL | {"GGML_NO_BACKTRACE": 1}, bridged=False, ok=None)
    if stock.returncode and "unsupported types" in stock.stderr:
        pytest.skip("stock llama.cpp cannot run this model in BF16")
    ours, result = logits(tmp_path, driver(), rewriter.rewrite(plain).paths[0], env=USUAL)
    assert_says(result, "kernels for bf16_r")
    assert result.stdout.splitlines() == stock.stdout.splitlines()
    exact, _ = logits(tmp_path, driver(), model.floats, env=USUAL, bridged=False)
    assert np.median(token_errors(ours, exact)) < 1.5 * np.median(token_errors(theirs, exact))


def test_our_attention_gives_the_logits_of_llama_cpps_without_flash_attention(tmp_path, model):
    theirs, _ = logits(tmp_path, driver(), model.floats, env=USUAL | {"DRIVER_FLASH": 0}, bridged=False)
    env = USUAL | {"DRIVER_FLASH": 1, "LAYOUTC_ATTENTION": "always", "LAYOUTC_VERBOSE": 1, "LAYOUTC_PLAIN": "off"}
    ours, result = logits(tmp_path, driver(), model.floats, env=env)
    assert np.linalg.norm(ours - theirs) < 0.002 * np.linalg.norm(theirs)
    assert [line.split()[1] for line in said(result)] == ["using"] * ("FLASH_ATTN_EXT" in result.stdout)


@pytest.mark.sweep
def test_nearly_all_architectures_get_our_attention(tmp_path):
    env = {"DRIVER_FLASH": 1, "LAYOUTC_ATTENTION": "always"}
    paths = {name: llama.build_dir("archs") / f"{name}.gguf" for name in llama.architectures()}
    without = [
        name for name, path in paths.items() if "using" not in str(said(logits(tmp_path, driver(), path, env=env)[1]))
    ]
    print(f"{len(paths) - len(without)} of {len(paths)} do; not", *without)
    assert len(without) <= 0.15 * len(paths)


@pytest.mark.parametrize("model", SAMPLE[:1], indirect=True)
def test_any_one_wrong_tensor_would_be_noticed(tmp_path, model):
    theirs, unquantised = (
        logits(tmp_path, driver(), path, env=USUAL, bridged=False)[0] for path in (model.plain, model.floats)
    )
    (shard,), stored = open_model(model.rewritten).shards, stored_bytes(model.rewritten)
    for record, tensor in zip(shard.header.records, shard.tensors, strict=True):
        if tensor.layout:
            wrong, tile = (
                shutil.copyfile(model.rewritten, tmp_path / "wrong.gguf"),
                tensor.row_bytes * tensor.layout.rows,
            )
            patch(wrong, shard.header.data_start + record.offset, stored[tensor.name][tile:])
            ours, _ = logits(tmp_path, driver(), wrong, env=USUAL)
            assert not agree(ours, theirs, unquantised, USUAL), tensor.name


def test_the_roles_are_how_stock_reads_each_weight(tmp_path, model):
    _, stock = logits(tmp_path, driver(), model.plain, env=USUAL, bridged=False)
    reads = defaultdict(set)
    for op, *sources in map(str.split, stock.stdout.splitlines()):
        for position, name in (source.split(":") for source in sources):
            reads[name].add(op if position == "0" else "another way")
    matrices = [tensor.name for tensor in open_model(model.plain).tensors if tensor.rows > 1 and tensor.name in reads]
    multiplied = [name for name in matrices if reads[name] <= {"MUL_MAT", "MUL_MAT_ID"}]
    assert multiplied and not [name for name in multiplied if role_of(name) is Role.UNKNOWN]
    served = [name for name in matrices if role_of(name) in (Role.MATMUL, Role.EXPERTS, Role.LOOKUP)]
    assert not [name for name in served if reads[name] - {"MUL_MAT", "MUL_MAT_ID", "GET_ROWS"}]
