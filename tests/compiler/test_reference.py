"""The numpy reference, against slower and plainer ways to say the same."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layoutc.compiler import reference
from layoutc.compiler.language.builtin import builtin_layout, source_layout
from layoutc.errors import LayoutcError
from tests.support.strategies import last_layout, layout_texts, shorthand_texts, wild_texts


def pack_bit_by_bit(layout, blocks):
    bits = np.unpackbits(blocks, bitorder="little").reshape(
        len(blocks) // layout.rows, layout.rows, -1, 8 * layout.format.block_bytes
    )
    tiles = np.zeros((bits.shape[0], bits.shape[2], 8 * layout.tile_bytes), np.uint8)
    for name, address in layout.address.items():
        for row in range(layout.rows):
            values = bits[:, row][..., layout.source.address[name][0]] ^ layout.source.inverted[name][0]
            tiles[..., address[row]] = values ^ layout.inverted[name][row]
    return np.packbits(tiles, bitorder="little").reshape(blocks.shape)


@settings(max_examples=100)
@given(st.one_of(layout_texts(), wild_texts(), shorthand_texts()))
def test_pack_moves_each_bit_to_its_address_and_unpack_undoes_it(text):
    layout = last_layout(text)
    blocks = np.random.default_rng(0).integers(0, 256, (2 * layout.rows, 3 * layout.format.block_bytes), np.uint8)
    packed = reference.pack(layout, blocks)
    np.testing.assert_array_equal(packed, pack_bit_by_bit(layout, blocks))
    np.testing.assert_array_equal(reference.unpack(layout, packed), blocks)


def test_pack_takes_many_batches_at_any_alignment_and_stride():
    layout = builtin_layout("q4k_x4")
    memory = np.random.default_rng(0).integers(0, 256, 1 + 2000 * 432, np.uint8)
    blocks = memory[1:].reshape(2000, 432)
    for view in blocks, blocks[::-2, :288]:
        out = np.empty(view.shape, np.uint8)
        assert reference.pack(layout, view, out) is out
        np.testing.assert_array_equal(out, pack_bit_by_bit(layout, view))


@pytest.mark.parametrize("shape", [(0, 144), (4, 0)])
def test_empty_tensors_stay_empty(shape):
    assert reference.pack(builtin_layout("q4k_x4"), np.zeros(shape, np.uint8)).shape == shape


@pytest.mark.parametrize(("shape", "dtype"), [((3, 144), "u1"), ((4, 100), "u1"), ((576,), "u1"), ((4, 144), "f4")])
def test_partial_tiles_are_refused(shape, dtype):
    with pytest.raises(LayoutcError, match="a multiple of 4 rows, a multiple of 144 bytes"):
        reference.pack(builtin_layout("q4k_x4"), np.zeros(shape, dtype))


def test_an_output_that_would_be_copied_is_refused():
    blocks = np.zeros((4, 144), np.uint8)
    with pytest.raises(LayoutcError, match="contiguous"):
        reference.pack(builtin_layout("q4k_x4"), blocks, np.asfortranarray(blocks))


def test_every_element_type_is_read():
    layout = last_layout("""
        format F[8] { f32 a; e8m0 e; i12 s; u2 g [k2]; i8 q [k]; table T = 5 6 7 -8; value = a*q + e*s*(T[g] - 1); }
        layout f of F { all: a e^255 s [k2] g [k] q; }""")
    scales = [*np.float32(0.5).tobytes(), 129 ^ 255, 0xFD, 0b11_01_1111]  # 0.5, 4, -3, then entries 1 and 3
    blocks = np.array([[*scales, 0, 1, 2, 255, 0, 1, 2, 128]], np.uint8)
    assert reference.dequantize(layout, blocks).tolist() == [[-60, -59.5, -59, -60.5, 108, 108.5, 109, 44]]


def test_quantize_rounds_ties_to_even():
    quants, scales = reference.quantize(np.float32([[-254, 1, 3, 5, -1, -3, 2.9, 254]]), 8)
    assert (quants.tolist(), scales.tolist()) == ([[-127, 0, 2, 2, 0, -2, 1, 127]], [[2]])


def test_quantize_keeps_odd_blocks_to_themselves():
    quants, scales = reference.quantize(np.float32([[0, 0, 1e-38, -1e-40, np.nan, 1, np.inf, 1, 127, 1]]), 2)
    assert quants.tolist() == [[0, 0, 0, 0, 0, 0, 0, 0, 127, 1]]
    np.testing.assert_array_equal(scales, [[0, 0, np.nan, np.inf, 1]])


def test_matmul_is_exact_on_whole_numbers():
    layout, rng = source_layout("Q6_K"), np.random.default_rng(0)
    blocks = reference.random_blocks(layout, 4, 512, rng, exact=True)
    x = rng.integers(-2, 3, (3, 512))
    x[:, ::256] = 127
    doubled = (2 * reference.dequantize(layout, blocks)).astype(np.int64)
    np.testing.assert_array_equal(2 * reference.matmul(layout, blocks, x.astype(np.float32)), x @ doubled.T)


@settings(max_examples=30)
@given(wild_texts())
def test_random_blocks_are_finite_and_exact_ones_are_dyadic(text):
    layout, rng = last_layout(text), np.random.default_rng(0)
    assert np.isfinite(reference.dequantize(layout, reference.random_blocks(layout, 8, 256, rng))).all()
    weights = reference.dequantize(layout, reference.random_blocks(layout, 8, 256, rng, exact=True))
    assert weights.any()
    assert not (weights % 0.25).any()
