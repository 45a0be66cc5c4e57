"""Which weights in floats `rewrite` interleaves."""

import numpy as np
import pytest

from layoutc.compiler import reference
from layoutc.errors import LayoutcError
from layoutc.rewriter.model import open_model
from tests.support.gguf_files import Tensor, weight, write_gguf
from tests.support.rewriting import rewrite, rewritten, round_trip, stored_bytes

SHAPE = (96, 70)


def layouts_in(path):
    return [tensor.layout and tensor.layout.name for tensor in open_model(path).tensors]


@pytest.mark.parametrize(("type", "layout"), [("BF16", "bf16_r8c2"), ("F16", "f16_r8c1")])
def test_a_model_in_floats_is_interleaved_and_comes_back(tmp_path, type, layout):
    odd = [weight("attn_k", type, (48, 64)), weight("attn_v", type, (96, 32)), weight("ffn_up", "F32", SHAPE)]
    tensors = [weight("attn_q", type, SHAPE), *odd]
    path = round_trip(write_gguf(tmp_path / "m.gguf", tensors), target="avx2")
    assert layouts_in(path) == [layout, None, None, None]
    rows = np.frombuffer(tensors[0].bytes(), np.uint8).reshape(70, -1)
    packed = reference.pack(open_model(path).tensors[0].layout, rows[:64])
    assert stored_bytes(path)[tensors[0].name] == packed.tobytes() + rows[64:].tobytes()


def test_floats_of_an_unknown_use_stay_plain_whatever_is_included(tmp_path):
    tensors = [
        weight("attn_q"),
        weight("time_mix_first", "F32", (64, 64)),
        Tensor("position_embd.weight", "F16", SHAPE),
    ]
    assert layouts_in(rewritten(write_gguf(tmp_path / "m.gguf", tensors), include=["."]))[1:] == [None, None]


def test_what_a_quantiser_left_in_floats_stays_plain_unless_it_is_asked_for(tmp_path):
    plain = write_gguf(tmp_path / "m.gguf", [weight("attn_q"), weight("attn_k", "BF16", SHAPE)])
    (tmp_path / "mine.layout").write_text("layout mine = interleave BF16 rows 4 chunk 1;")
    ways = {None: {}, "bf16_r8c2": {"include": ["attn"]}, "mine": {"layouts": [tmp_path / "mine.layout"]}}
    for layout, options in ways.items():
        assert layouts_in(rewritten(plain, tmp_path / f"{layout}.gguf", target="avx2", **options))[1] == layout


@pytest.mark.parametrize(
    ("tensor", "architecture", "target"),
    [
        (weight("attn_q", "F16", SHAPE), "llama", "neon-i8mm"),
        (Tensor("v.blk.0.attn_q.weight", "F16", SHAPE), "clip", "avx2"),
    ],
    ids=["F16 on Arm", "a projector"],
)
def test_the_others_are_to_be_run_as_they_are(tmp_path, tensor, architecture, target):
    with pytest.raises(LayoutcError, match="`layoutc run` speeds most floats where they lie"):
        rewrite(write_gguf(tmp_path / "m.gguf", [tensor], architecture=architecture), target=target)
