"""e8m0 scales span all of float32's range, so the order of a kernel's multiplications shows at both ends."""

import gguf
import numpy as np
import pytest

from layoutc.compiler import reference
from layoutc.compiler.language import parse
from layoutc.compiler.targets import TARGET_NAMES
from layoutc.runtime.check import within_rounding
from tests.support.harness import Machine
from tests.support.kernel_checks import MANY, Case, layout_named, whole_activations, with_patterns

pytestmark = [pytest.mark.qemu, pytest.mark.toolchains]

CODES = np.arange(256)
TOKEN_COUNTS = (1, 2, 3, 4, 8, MANY)
SMALL = np.float32(2.0**-14)  # activations that keep the greatest scale's results finite


def with_every_code(layout, names=("e",)):
    """One block a row, whose scales have the row's number as their code."""
    blocks = reference.random_blocks(layout, len(CODES), layout.format.block_size, np.random.default_rng(0), True)
    return with_patterns(layout, blocks, dict.fromkeys(names, CODES.reshape(-1, 1, 1)))


@pytest.mark.parametrize("target", TARGET_NAMES)
def test_every_mxfp4_scale_gives_what_ggml_and_the_reference_give(target):
    layout = layout_named("MXFP4", target)
    blocks, whole = with_every_code(layout), whole_activations(layout, MANY, 32, np.random.default_rng(0))
    # ggml multiplies the two scales, and then the integer sum. Its weights are those integers at code 128.
    integers = gguf.quants.dequantize(with_patterns(layout, blocks, {"e": 128}), gguf.GGMLQuantizationType.MXFP4)
    scales = gguf.quants.MXFP4.e8m0_to_fp32_half(CODES.astype(np.uint8))
    with Machine(layout, target) as machine, np.errstate(over="ignore"):
        packed = machine.pack(blocks)
        for size in (SMALL, np.float32(1)):
            wanted = (scales * size) * (whole @ integers.T)
            assert np.isfinite(wanted).all() == (size == SMALL)
            np.testing.assert_array_equal(reference.matmul(layout, blocks, whole * size), wanted)
            for tokens in TOKEN_COUNTS:
                np.testing.assert_array_equal(machine.matmul(packed, whole[:tokens] * size), wanted[:tokens])
        looked_up = [machine.dequantize_row(packed, row) for row in range(len(blocks))]
        np.testing.assert_array_equal(looked_up, gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType.MXFP4))


@pytest.mark.parametrize("target", ["portable", "avx2", "neon-i8mm"])
@pytest.mark.parametrize(
    ("members", "items"),
    [
        ("e8m0 e; u4 q [k]; value = e*(q - 8);", "e [k] q"),
        ("e8m0 e [k4]; u4 s [k4:3]; f16 d; i2 q [k]; value = e*(s*q - d) + d*q;", "[k4] e [k4:3] s d [k] q"),
    ],
)
def test_every_scale_in_other_formulas(members, items, target):
    text = f"format F[32] {{ {members} }} layout f of F {{ all: {items}; }} layout g = interleave F rows 8 chunk 8;"
    layout = parse(text, "powers.layout")[-1]
    blocks, x = with_every_code(layout), whole_activations(layout, MANY, 32, np.random.default_rng(0)) * SMALL
    with np.errstate(invalid="ignore"):
        case = Case(layout, len(blocks), 32, MANY, blocks=blocks, x=x)
    sizes = np.abs(case.y).max(axis=0)
    assert np.isfinite(sizes).all()
    with Machine(layout, target, "gcc", flags=["-O1"]) as machine:
        for tokens in TOKEN_COUNTS:
            assert within_rounding(machine.matmul(case.packed, x[:tokens]), case.y[:tokens], sizes)
        looked_up = np.array([machine.dequantize_row(case.packed, row) for row in (0, 1, 254, 255)])
        np.testing.assert_allclose(looked_up, reference.dequantize(layout, blocks)[[0, 1, 254, 255]], rtol=1e-6)
