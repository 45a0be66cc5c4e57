"""Rewritten projectors with random weights encode an image and a sound in libmtmd, which has a loader of its own."""

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType as Kind

from layoutc import rewriter
from layoutc.errors import LayoutcError
from layoutc.rewriter.model import open_model
from layoutc.runtime.toolchain import find_compiler
from tests.support import llama
from tests.support.bridge import HERE, assert_says, needs_vectors, run, token_errors, way_of
from tests.support.folders import ROOT
from tests.support.gguf_files import Tensor, write_gguf
from tests.support.harness import compile_c
from tests.support.smolvlm import write_smolvlm

pytestmark = pytest.mark.llama

WIDTH, HIDDEN, TEXT_WIDTH = 64, 160, 256
RELEASED = ROOT / "tests/data/89cef5c"
LOADER = """
#include "mtmd.h"
int main(int count, char **arguments) {
    llama_backend_init();
    struct mtmd_context_params params = mtmd_context_params_default();
    params.warmup = false;
    return !mtmd_init_from_file(arguments[1], NULL, params);
}
"""


def tower(prefix, positions):
    matrices = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_out"), (WIDTH, WIDTH))
    matrices |= {"ffn_up": (WIDTH, HIDDEN), "ffn_down": (HIDDEN, WIDTH)}
    vectors = ("attn_q.bias", "attn_v.bias", "ln1.weight", "ln1.bias", "ln2.weight", "ln2.bias")
    return {
        **{f"{prefix}.blk.0.{name}.weight": ("Q8_0", shape) for name, shape in matrices.items()},
        **{f"{prefix}.blk.0.{name}": ("F32", (WIDTH,)) for name in vectors},
        f"{prefix}.position_embd.weight": ("F32", (WIDTH, positions)),
    }


SEEING = {
    "image_size": 128,
    "patch_size": 16,
    "preproc_image_size": 128,
    "projector.scale_factor": 2,
    "image_mean": (Kind.FLOAT32, [0.5] * 3),
    "image_std": (Kind.FLOAT32, [0.5] * 3),
}
EYE = {"v.patch_embd.weight": ("F16", (16, 16, 3, WIDTH)), "mm.model.fc.weight": ("Q5_0", (4 * WIDTH, TEXT_WIDTH))}
EAR = {
    "a.conv1d.1.weight": ("F16", (3, 80, WIDTH)),
    "a.conv1d.2.weight": ("F16", (3, WIDTH, WIDTH)),
    **dict.fromkeys(("a.conv1d.1.bias", "a.conv1d.2.bias"), ("F32", (1, WIDTH))),
    "mm.a.fc.weight": ("Q5_0", (WIDTH, TEXT_WIDTH)),
    "mm.a.fc.bias": ("F32", (TEXT_WIDTH,)),
}
PROJECTORS = {
    "vision": ("idefics3", SEEING, tower("v", 64) | EYE),
    "audio": ("qwen2a", {"num_mel_bins": 80}, tower("a", 1500) | EAR),
}


def write_projector(path, sense, floats=None):
    kind, own_settings, shapes = PROJECTORS[sense]
    settings = {"embedding_length": WIDTH, "feed_forward_length": HIDDEN, "block_count": 1, **own_settings}
    settings |= {"projection_dim": TEXT_WIDTH, "attention.head_count": 2, "attention.layer_norm_epsilon": 1e-6}
    keys = {f"clip.{sense}.{name}": value for name, value in settings.items()}
    keys |= {"general.type": "mmproj", "clip.projector_type": kind, f"clip.has_{sense}_encoder": True}
    rng, tensors = np.random.default_rng(0), []
    for name, (type, shape) in shapes.items():
        type = floats if floats and type.startswith("Q") else type
        values = rng.normal(0, 1 if ".ln" in name else 0.1, shape[::-1]).astype(np.float32)
        tensors.append(Tensor(name, type, shape, gguf.quantize(values, gguf.GGMLQuantizationType[type]).tobytes()))
    return write_gguf(path, tensors, keys, architecture="clip")


def with_mtmd(source):
    libraries = llama.library_dir()
    includes = [f"-I{each}" for each in (*llama.include_dirs(), llama.SOURCE / "tools/mtmd")]
    flags = [*includes, f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lmtmd", "-lllama", "-lm"]
    return compile_c(source, find_compiler(), flags, ".mtmd")


def embeddings(folder, model, projector, width=TEXT_WIDTH, **options):
    encoder, out = with_mtmd((HERE / "encoder.c").read_text()), folder / "embeddings.f32"
    result = run(encoder, model, projector, out, **options)
    return None if result.returncode else np.fromfile(out, np.float32).reshape(-1, width), result


@pytest.mark.parametrize("sense", PROJECTORS)
@pytest.mark.parametrize("text_model", ["plain", "rewritten"])
def test_it_encodes_as_the_original_does(tmp_path, sample, sense, text_model):
    plain = write_projector(tmp_path / "mmproj.gguf", sense)
    rewritten = rewriter.rewrite(plain, tmp_path / "rewritten.gguf").paths[0]
    assert all(tensor.layout for tensor in open_model(rewritten).tensors if tensor.type.block_size > 1)
    theirs, _ = embeddings(tmp_path, sample.plain, plain, bridged=False)
    ours, result = embeddings(tmp_path, getattr(sample, text_model), rewritten)
    assert_says(result, "using")
    assert len(ours) >= 16 and token_errors(ours, theirs).max() < 0.02


@needs_vectors
@pytest.mark.parametrize("sense", PROJECTORS)
def test_a_plain_one_is_multiplied_where_it_lies(tmp_path, sample, sense):
    plain = write_projector(tmp_path / "mmproj.gguf", sense)
    theirs, _ = embeddings(tmp_path, sample.plain, plain, bridged=False)
    ours, result = embeddings(tmp_path, sample.plain, plain)
    assert way_of(result) == "mapped" and token_errors(ours, theirs).max() < 0.02


@needs_vectors
@pytest.mark.parametrize("sense", PROJECTORS)
def test_so_is_one_in_floats(tmp_path, sample, sense):
    plain = write_projector(tmp_path / "mmproj.gguf", sense, "F16")
    theirs, _ = embeddings(tmp_path, sample.plain, plain, bridged=False)
    ours, result = embeddings(tmp_path, sample.plain, plain)
    assert_says(result, "kernels for f16")
    assert token_errors(ours, theirs).max() < 0.005


@needs_vectors
@pytest.mark.sweep
@pytest.mark.models
def test_a_real_one_sees_what_stock_sees(tmp_path):
    files = llama.model("smollm2-135m"), write_smolvlm(tmp_path / "mmproj.gguf")
    theirs, _ = embeddings(tmp_path, *files, width=576, bridged=False)
    for fast, bound in ((0, 0.01), (1, 0.15)):
        ours, result = embeddings(tmp_path, *files, width=576, env={"LAYOUTC_FAST": fast})
        assert_says(result, "kernels for f16")
        print(f"LAYOUTC_FAST={fast}:", error := np.median(token_errors(ours, theirs)))
        assert len(ours) >= 64 and error < bound


def test_stock_llama_cpp_refuses_it(tmp_path, sample):
    rewritten = rewriter.rewrite(write_projector(tmp_path / "mmproj.gguf", "vision")).paths[0]
    _, result = embeddings(tmp_path, sample.plain, rewritten, bridged=False, ok=False)
    assert "invalid ggml type" in result.stderr


def test_the_second_releases_file_encodes_as_its_original_does(tmp_path, sample):
    released = RELEASED / "mmproj-vision.layoutc.gguf"
    theirs, _ = embeddings(tmp_path, sample.plain, rewriter.restore(released, tmp_path).paths[0], bridged=False)
    ours, result = embeddings(tmp_path, sample.plain, released)
    assert_says(result, "using")
    assert len(ours) >= 16 and token_errors(ours, theirs).max() < 0.02


def test_layers_that_are_read_by_offset_are_never_taken_for_plain(tmp_path):
    """That release let --include interleave the layers from which libmtmd builds a second model."""
    released, loader = RELEASED / "mmproj-generator.layoutc.gguf", with_mtmd(LOADER)
    assert_says(run(loader, released, ok=False), "attn_q.weight' is interleaved", "layoutc restore")
    plain = rewriter.restore(released, tmp_path).paths[0]
    run(loader, plain, bridged=False)
    with pytest.raises(LayoutcError, match="by its place in the file"):
        rewriter.rewrite(plain, include=[r"nar\.blk"])
