"""Every file is written as format version 3. Version 2 added last rows, more formats and projectors, and 3 floats."""

import shutil
import struct
from dataclasses import replace

import numpy as np
import pytest

from layoutc import rewriter
from layoutc.compiler import reference
from layoutc.rewriter import conversion
from layoutc.rewriter.model import open_model
from tests.release.promises import DATA
from tests.support.gguf_files import Tensor, weight, write_gguf, write_shards
from tests.support.rewriting import (
    layout_file,
    patch,
    refused,
    rewrite,
    rewritten,
    rewritten_by_first_release,
    round_trip,
    stored_bytes,
)

HEAD = Tensor("output.weight", "Q6_K", (256, 50))
TOWER = [Tensor("v.blk.0.attn_q.weight", "Q8_0"), Tensor("v.position_embd.weight", "Q8_0")]
LATER_FORMATS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "NVFP4")
FILES = {
    "usual": {},
    "per head": {"tensors": [weight("attn_k_b", "Q8_0", (128, 32, 2))]},
    **{name: {"tensors": [weight("attn_q", name)]} for name in ("TQ2_0", "Q1_0", *LATER_FORMATS)},
    "last rows": {"tensors": [HEAD]},
    "projector": {"tensors": TOWER, "architecture": "clip"},
}


def version_of(path):
    return open_model(path).metadata["layoutc.version"]


@pytest.mark.parametrize("name", FILES)
def test_every_file_gets_the_latest_version(tmp_path, name):
    assert version_of(round_trip(write_gguf(tmp_path / "m.gguf", **FILES[name]))) == 3


@pytest.mark.parametrize("dry_run", [False, True])
def test_an_output_in_version_1_counts_as_finished_unless_it_is_forced(tmp_path, dry_run):
    plain, old = shutil.copy(DATA / "plain.gguf", tmp_path), shutil.copy(DATA / "ik_llama.gguf", tmp_path)
    again = rewrite(plain, old, for_ik_llama=True, dry_run=dry_run)
    assert (again.would_write if dry_run else again.written) == () and version_of(old) == 1
    assert version_of(rewritten(plain, old, for_ik_llama=True, force=True)) == 3


def test_a_damaged_output_does_not_count_as_finished(tmp_path):
    """The damage is in the middle of a tensor, which samples do not reach."""
    plain = write_gguf(tmp_path / "m.gguf", [weight("attn_q", "Q8_0", (256, 256))])
    path = rewritten(plain)
    middle = path.stat().st_size - 256 * 136
    patch(path, middle, bytes([path.read_bytes()[middle] ^ 1]))
    with refused(tmp_path, "already exists", "--force"):
        rewrite(plain)


@pytest.mark.parametrize("piece_bytes", [64, 5000, conversion.PIECE_BYTES])
@pytest.mark.parametrize("tensor", [HEAD, weight("ffn_up_exps", "IQ3_S", (512, 13, 3))], ids=["head", "experts"])
def test_last_rows_of_each_matrix_stay_in_source_order(tmp_path, monkeypatch, tensor, piece_bytes):
    monkeypatch.setattr(conversion, "PIECE_BYTES", piece_bytes)
    path = round_trip(write_gguf(tmp_path / "m.gguf", [tensor]))
    (stored,) = open_model(path).tensors
    tiled = stored.rows - stored.rows % stored.layout.rows
    assert 0 < tiled < stored.rows
    matrices = np.frombuffer(tensor.bytes(), np.uint8).reshape(-1, stored.rows, stored.row_bytes)
    wanted = (reference.pack(stored.layout, each[:tiled]).tobytes() + each[tiled:].tobytes() for each in matrices)
    assert stored_bytes(path)[tensor.name] == b"".join(wanted)


@pytest.mark.parametrize("rows", [(4, 16), (16, 4), (2, 16), (16, 2)])
def test_other_layouts_leave_other_last_rows(tmp_path, monkeypatch, rows):
    monkeypatch.setattr(conversion, "PIECE_BYTES", 64)
    plain = write_gguf(tmp_path / "m.gguf", [weight("ffn_up_exps", shape=(256, 46, 2))])
    first, second = ([layout_file(tmp_path, rows=count)] for count in rows)
    twice = rewritten(rewritten(plain, tmp_path / "first.gguf", layouts=first), tmp_path / "2.gguf", layouts=second)
    assert twice.read_bytes() == rewritten(plain, tmp_path / "once.gguf", layouts=second).read_bytes()


def test_version_1_has_no_last_rows(tmp_path):
    path = rewritten_by_first_release(write_gguf(tmp_path / "m.gguf", [HEAD]))
    with refused(tmp_path, "50 rows are not whole groups"):
        rewriter.verify(path)


def test_damage_to_a_last_row_is_noticed(tmp_path):
    path = rewritten(write_gguf(tmp_path / "m.gguf", [HEAD], end_padding=False))
    patch(path, path.stat().st_size - 4, struct.pack("<I", 1))
    with refused(tmp_path, "output.weight"):
        rewriter.verify(path)


def test_fingerprints_see_through_last_rows(tmp_path):
    experts = weight("ffn_up_exps", "Q8_0", (32, 13, 30))
    plain = write_shards(tmp_path, [[weight("attn_q")], [HEAD, experts]])
    paths = rewrite(plain[0]).paths
    again = rewrite(paths[0], tmp_path / "again.gguf", target="avx512-vnni").paths
    assert [shard.stamp.fingerprints for shard in open_model(again[0]).shards] == [
        shard.stamp.fingerprints for shard in open_model(paths[0]).shards
    ]
    assert rewriter.verify(again[0], against=plain[0]).tensors == 3


def test_a_projector_has_its_towers_interleaved_and_no_forecast(cli, tmp_path):
    write_gguf(tmp_path / "mmproj.gguf", TOWER, architecture="clip")
    said = cli("rewrite", "mmproj.gguf", "-o", "out.gguf", "--device", "rpi5").stdout
    assert said.count("llama-server -m MODEL --mmproj out.gguf") == 2 and "bridge MODEL out.gguf" in said
    assert [bool(choice.layout) for choice in rewriter.inspect(tmp_path / "out.gguf")] == [True, False]
    assert "projector" in cli("report", "mmproj.gguf", "--device", "rpi5", status=1).stderr


def test_the_type_of_a_fork_for_ternary_models_is_refused_by_number(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", [replace(weight("attn_q", "TQ2_0"), type_id=36)])
    with refused(tmp_path, "36"):
        rewrite(path)
