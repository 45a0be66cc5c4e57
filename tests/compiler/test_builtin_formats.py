"""Each built-in format against the gguf package and ggml, and the bytes that the shorthand has promised for it."""

import ctypes
import hashlib

import gguf
import numpy as np
import pytest

from layoutc.compiler import reference
from layoutc.compiler.canonical import digest
from layoutc.compiler.language import interleave
from layoutc.compiler.language.builtin import source_layout, source_layouts, source_type_id
from layoutc.rewriter.tensors import TYPES
from scripts import fill_codebooks
from tests.support.llama import library_dir

# Released shorthands keep their bytes, and rewritten files record digests: never change an entry.
SHORTHAND_DIGESTS = {
    "Q4_K": "2fb0eeff936848bb",
    "Q6_K": "635e7c345f03be90",
    "Q8_0": "9b068156184c5a0d",
    "Q4_0": "65d681847b36c6eb",
    "Q2_K": "d20cef2d462bd070",
    "Q3_K": "f4dc0cc4b93affbb",
    "Q5_K": "16dfacd973d8d3d4",
    "Q4_1": "e3d3d9e0a0f7dfc3",
    "Q5_0": "965227b375310be6",
    "Q5_1": "3b5e82790270a37b",
    "IQ4_NL": "4b2273ba03b70d8b",
    "IQ4_XS": "7565e23da81b2f9a",
    "MXFP4": "3a338d68dde9ecdc",
    "IQ1_S": "836b9dc48da96f04",
    "IQ1_M": "27d73f5d3c57e5fa",
    "IQ2_XXS": "40d1f4070b5a802b",
    "IQ2_XS": "22536ece190bbce5",
    "IQ2_S": "c256cc5d2a9cab73",
    "IQ3_XXS": "2b80e155dc3d0674",
    "IQ3_S": "9005f49ede4cd04f",
    "TQ1_0": "1c84a256638c80a9",
    "TQ2_0": "36645fbe1c86f747",
    "Q1_0": "70fb0424fc77e6f1",
    "Q2_0": "b8e39aad73b99f65",
    "NVFP4": "d15255331fe8dbae",
}
each_format = pytest.mark.parametrize("name", SHORTHAND_DIGESTS)
ONLY_IN_GGML = ("Q1_0", "Q2_0")


def shorthand_digest(name):
    shapes = [(rows, chunk) for rows in (2, 4, 8, 16) for chunk in (1, 4, 8, 32)]
    digests = (digest(interleave(source_layout(name), rows, chunk, "pinned")) for rows, chunk in shapes)
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]


def test_every_file_is_named_after_its_format_and_tested_here():
    assert {source.format.name for source in source_layouts().values()} == set(SHORTHAND_DIGESTS)
    assert all(source_layout(name).format.name == name for name in SHORTHAND_DIGESTS)


@each_format
def test_type_id_and_size_are_ggufs(name):
    source = source_layout(name)
    type = TYPES[source.type_id]
    assert (type.name, type.id) == (name, source_type_id(source))
    assert (source.format.block_size, source.format.block_bytes) == (type.block_size, type.block_bytes)


@pytest.mark.llama
@each_format
def test_blocks_dequantize_as_in_ggml(name):
    source, ggml = source_layout(name), ctypes.CDLL(str(library_dir() / "libggml-base.so"))
    blocks = reference.random_blocks(source, 64, 1024, np.random.default_rng(1))
    expected = np.zeros((64, 1024), np.float32)
    dequantize = getattr(ggml, f"dequantize_row_{name.lower().replace('_k', '_K')}")
    dequantize(blocks.ctypes, expected.ctypes, ctypes.c_int64(expected.size))
    assert ggml.ggml_type_size(source.type_id) == source.format.block_bytes
    np.testing.assert_allclose(reference.dequantize(source, blocks), expected, rtol=0, atol=1e-6 * expected.max())


def test_the_codebooks_are_what_their_script_writes():
    assert all(
        fill_codebooks.filled(path) == path.read_text("utf-8") for path in fill_codebooks.FORMATS.glob("*.layout")
    )


@pytest.mark.parametrize("name", [name for name in SHORTHAND_DIGESTS if name not in ONLY_IN_GGML])
def test_any_bytes_dequantize_as_in_gguf(name):
    source = source_layout(name)
    blocks = np.random.default_rng(1).integers(0, 256, (256, 4 * source.format.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[name])
    np.testing.assert_array_equal(reference.dequantize(source, blocks), expected)


@each_format
def test_the_shorthand_keeps_its_bytes(name):
    assert shorthand_digest(name) == SHORTHAND_DIGESTS[name]
