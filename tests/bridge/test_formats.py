"""Each format's accuracy in a real model, beside llama.cpp's own. `pytest -s` prints the table's rows."""

import ctypes

import gguf
import numpy as np
import pytest

from layoutc import rewriter
from layoutc.compiler import reference
from layoutc.compiler.language.builtin import source_layouts
from tests.support import llama
from tests.support.gguf_files import Tensor, write_gguf
from tests.support.programs import Divergence

pytestmark = [pytest.mark.sweep, pytest.mark.llama, pytest.mark.models]

MARGIN = 1.15  # ours may be this many times llama.cpp's divergence from the float model
SOURCES = {layout.format.name: layout for layout in source_layouts().values()}


def quantised(source, weights):
    """By ggml, with every column equally important."""
    quantize = ctypes.CDLL(llama.library_dir() / "libggml-base.so").ggml_quantize_chunk
    (rows, k), weights = weights.shape, weights.astype(np.float32)
    blocks = np.empty((rows, k // source.format.block_size * source.format.block_bytes), np.uint8)
    counts, importance = map(ctypes.c_int64, (0, rows, k)), np.ones(k, np.float32)
    quantize(source.type_id, weights.ctypes, blocks.ctypes, *counts, importance.ctypes)
    return blocks


def write_twins(folder, source):
    """SmolLM2-135M with its layers' matrices in the format, where their rows are whole blocks; and those in floats."""
    model, in_blocks, in_floats = gguf.GGUFReader(llama.model("smollm2-135m", "F16")), [], []
    for tensor in model.tensors:
        name, shape = tensor.name, tuple(tensor.shape.tolist())
        if "blk." in name and len(shape) == 2 and shape[0] % source.format.block_size == 0:
            blocks = quantised(source, tensor.data)
            in_blocks.append(Tensor(name, source.format.name, shape, blocks.tobytes()))
            in_floats.append(Tensor(name, "F32", shape, reference.dequantize(source, blocks).tobytes()))
        else:
            in_blocks.append(Tensor(name, tensor.tensor_type.name, shape, tensor.data.tobytes()))
            in_floats.append(in_blocks[-1])
    wanted = (field for name, field in model.fields.items() if name.startswith(("llama.", "tokenizer.")))
    keys = {field.name: (field.types[-1], field.contents()) for field in wanted}
    return write_gguf(folder / "blocks.gguf", in_blocks, keys), write_gguf(folder / "floats.gguf", in_floats, keys)


@pytest.mark.parametrize("format", SOURCES)
def test_it_diverges_from_the_float_model_no_more_than_llama_cpp(tmp_path, format):
    """Flash attention is off on both sides, so that the products alone differ."""
    blocks, floats = write_twins(tmp_path, SOURCES[format])
    rewritten = rewriter.rewrite(blocks, include=["blk"]).paths[0]
    divergence = Divergence(tmp_path, "native", floats, 16, "-fa", "off")
    stock, ours = divergence(blocks, "-fa", "off", bridged=False), divergence(rewritten, "-fa", "off")
    print(f"| {format} | {stock:.5f} | {ours:.5f} | {ours / stock:.2f} |")
    for path in tmp_path.iterdir():
        path.unlink()
    assert ours <= MARGIN * stock
