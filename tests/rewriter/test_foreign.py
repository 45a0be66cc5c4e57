"""ik_llama.cpp's R4 types, and those that llama.cpp retired."""

import gguf
import numpy as np
import pytest

from layoutc import rewriter
from layoutc.rewriter.model import open_model
from tests.support.folders import ROOT
from tests.support.gguf_files import Tensor, weight, write_gguf, write_shards
from tests.support.rewriting import rewrite, round_trip, stored_bytes

IK = np.load(ROOT / "tests/data/ik_r4.npz")  # rows, and what ik_llama.cpp 8337e4c repacked them into
R4 = [("Q4_K", 212), ("Q5_K", 213), ("Q6_K", 214)]


def r4_weight(kind, packed=False, **more):
    return weight("attn_q", kind, (512, 8), data=IK[kind.lower() + "_r4" * packed].tobytes(), **more)


@pytest.mark.parametrize(("kind", "type_id"), R4)
def test_ik_llama_gets_its_own_bytes_and_ids(tmp_path, kind, type_id):
    path = round_trip(write_gguf(tmp_path / "m.gguf", [r4_weight(kind)]), for_ik_llama=True)
    assert stored_bytes(path)["blk.0.attn_q.weight"] == r4_weight(kind, packed=True).data
    assert open_model(path).shards[0].header.records[0].type_id == type_id


@pytest.mark.parametrize(("before", "after"), [(14, 214), (15, 214), (16, 216), (17, 216), (18, 218), (12, 12)])
def test_the_file_type_is_set_and_restored(tmp_path, before, after):
    path = round_trip(write_gguf(tmp_path / "m.gguf", keys={"general.file_type": before}), for_ik_llama=True)
    assert open_model(path).metadata["general.file_type"] == after
    assert open_model(rewrite(path).paths).metadata["general.file_type"] == before


def test_what_ik_llama_cannot_take_stays_plain_even_if_included(tmp_path):
    tables = [Tensor("token_embd.weight"), Tensor("per_layer_token_embd.weight")]
    others = [weight("attn_q", "Q4_0"), weight("attn_k", shape=(256, 12)), weight("attn_v", shape=(256, 8))]
    others.append(weight("attn_kv_b"))
    plan = rewrite(write_gguf(tmp_path / "m.gguf", tables + others), for_ik_llama=True, include=["."]).plan
    assert [choice.tensor.name for choice in plan.choices if choice.layout] == ["blk.0.attn_v.weight"]


def test_r4_types_come_with_a_warning_about_cuda(tmp_path):
    path = write_gguf(tmp_path / "m.gguf")
    (warning,) = rewrite(path, for_ik_llama=True).warnings
    assert "CUDA" in warning and rewrite(path, tmp_path / "ours").warnings == ()


@pytest.mark.parametrize(("kind", "type_id"), R4)
def test_r4_files_are_rescued(tmp_path, kind, type_id):
    theirs, standard = {"Q4_K": (214, 15), "Q5_K": (216, 17), "Q6_K": (218, 18)}[kind]
    path = write_gguf(tmp_path / "m.gguf", [r4_weight(kind, True, type_id=type_id)], {"general.file_type": theirs})
    expected = write_gguf(tmp_path / "expected.gguf", [r4_weight(kind)], {"general.file_type": standard})
    result = rewriter.restore(path)
    assert result.rescued and result.paths[0].read_bytes() == expected.read_bytes()
    assert rewriter.verify(path, against=expected).tensors == 1


def retired_bytes(blocks, rows, run):
    """A tile is its rows' scales, then runs of quant bytes from each row in turn, each nibble's top bit flipped."""
    tiles = blocks.reshape(-1, rows, blocks.shape[1] // 18, 18).swapaxes(1, 2).reshape(-1, rows, 18)
    quants = tiles[:, :, 2:].reshape(len(tiles), rows, -1, run).swapaxes(1, 2) ^ 0x88
    return np.hstack([tiles[:, :, :2].reshape(len(tiles), -1), quants.reshape(len(tiles), -1)]).tobytes()


@pytest.mark.parametrize(("type_id", "rows", "run"), [(31, 4, 4), (32, 4, 8), (33, 8, 8)])
def test_retired_types_are_rescued_in_place_across_shards(tmp_path, type_id, rows, run):
    weights = np.random.default_rng(0).normal(size=(16, 96)).astype(np.float32)
    blocks = gguf.quants.quantize(weights, gguf.GGMLQuantizationType.Q4_0)
    tensor = weight("attn_q", "Q4_0", (96, 16), data=retired_bytes(blocks, rows, run), type_id=type_id)
    first, second = write_shards(tmp_path, [[], [tensor]], {"general.file_type": type_id + 2})
    for shard in (2, 1):
        rewriter.restore(first, replace=True, shard=shard)
    assert gguf.GGUFReader(first).fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_0
    (rescued,) = gguf.GGUFReader(second).tensors
    assert rescued.tensor_type.name == "Q4_0" and np.array_equal(rescued.data, blocks)
