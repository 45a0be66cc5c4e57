"""Other projects' interleaves, against those projects' own code."""

import ctypes

import numpy as np
import pytest

from layoutc.compiler import reference
from layoutc.compiler.canonical import digest
from layoutc.compiler.language import parse
from layoutc.compiler.language.builtin import builtin_layout, builtin_layouts, source_layouts, source_type_id
from tests.support.folders import ROOT
from tests.support.llama import library_dir

DATA = ROOT / "tests/data"


def test_each_file_is_named_after_its_layout():
    assert all(layout.name == name for name, layout in builtin_layouts().items())


def test_type_ids():
    found = {each.type_id: (each.format.name, each.rows) for each in builtin_layouts().values() if each.type_id}
    retired = {31: ("Q4_0", 4), 32: ("Q4_0", 4), 33: ("Q4_0", 8)}
    assert found == retired | {212: ("Q4_K", 4), 213: ("Q5_K", 4), 214: ("Q6_K", 4)}


def test_known_layouts_compile_and_equal_the_built_in_ones():
    known = {layout.name: layout for layout in parse((DATA / "known.layout").read_text(), "known.layout")}
    assert len(known) == 18
    for layout in known.values():
        assert digest(layout.source or layout) == digest(source_layouts()[source_type_id(layout)])
    known["q4k_x4"] = known["q4k_x4_c8"]
    shared = known.keys() & builtin_layouts().keys()
    assert len(shared) == 8
    assert all(digest(known[name]) == digest(builtin_layout(name)) for name in shared)


@pytest.mark.parametrize("name", ["q4_k", "q5_k", "q6_k"])
def test_r4_bytes_equal_ik_llamas(name):
    layout, recorded = builtin_layout(f"{name}_r4"), np.load(DATA / "ik_r4.npz")
    packed = reference.pack(layout, recorded[name])
    assert packed.tobytes() == recorded[f"{name}_r4"].tobytes()
    np.testing.assert_array_equal(reference.unpack(layout, packed), recorded[name])


@pytest.mark.llama
@pytest.mark.parametrize(
    ("name", "kernel", "activations"),
    [
        ("q4_Kx8_c4", "q4_K_8x4", "q8_K"),
        ("q4_Kx8_c8", "q4_K_8x8", "q8_K"),
        ("q4_0x4_c4", "q4_0_4x4", "q8_0"),
        ("q4_0x4_c8", "q4_0_4x8", "q8_0"),
        ("q4_0_4_4", "q4_0_4x4", "q8_0"),
        ("q4_0_4_8", "q4_0_4x8", "q8_0"),
        ("q4_0_8_8", "q4_0_8x8", "q8_0"),
    ],
)
def test_llama_cpps_kernels_read_our_bytes(name, kernel, activations):
    layout, rng, rows, k = builtin_layout(name), np.random.default_rng(2), 16, 512
    blocks = reference.random_blocks(layout, rows, k, rng)
    x = rng.integers(-126, 127, (1, k)).astype(np.float32)
    x[:, ::32] = 127  # so that every quantiser takes x as it is
    ggml = ctypes.CDLL(str(library_dir() / "libggml-cpu.so"))
    ggml.ggml_cpu_init()
    packed, act, y = reference.pack(layout, blocks), np.zeros(k, np.float32), np.zeros((1, rows), np.float32)
    getattr(ggml, f"quantize_row_{activations}")(x.ctypes, act.ctypes, ctypes.c_int64(k))
    gemv = getattr(ggml, f"ggml_gemv_{kernel}_{activations}")
    gemv(k, y.ctypes, ctypes.c_size_t(rows), packed.ctypes, act.ctypes, 1, rows)
    expected = reference.matmul(layout, blocks, x)
    np.testing.assert_allclose(y, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
