"""The rewritten file, as docs/file-format.md promises it."""

import hashlib
import struct

import gguf
import numpy as np
import pytest
from xxhash import xxh3_128_hexdigest

from layoutc import rewriter
from layoutc.compiler import reference
from layoutc.compiler.canonical import canonical_text, digest
from layoutc.compiler.language.builtin import source_layouts
from layoutc.compiler.targets import TARGET_NAMES
from layoutc.errors import LayoutcError
from layoutc.report import forecast
from layoutc.rewriter import conversion, stamp
from layoutc.rewriter.files import Input
from layoutc.rewriter.model import open_model
from layoutc.rewriter.tensors import TYPES
from tests.support import llama
from tests.support.folders import ROOT
from tests.support.gguf_files import Tensor, usual_tensors, weight, write_gguf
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


@pytest.fixture
def original(tmp_path):
    return write_gguf(tmp_path / "m.gguf", keys={"general.name": "a model"})


def test_a_file_of_the_first_release_still_restores(tmp_path):
    """Never regenerate this file."""
    restored = rewriter.restore(ROOT / "tests/data/sample-0.1.0.layoutc.gguf", tmp_path).paths[0]
    pinned = "6941ef74d83867ae9ba366e5c017b73f4a2ec9cc0e4293925d9ce6edf564f940"
    assert hashlib.sha256(restored.read_bytes()).hexdigest() == pinned


def test_the_keys_are_as_documented(original, tmp_path):
    result = rewrite(original)
    model, data = open_model(result.paths), result.paths[0].read_bytes()
    header, oracle = model.shards[0].header, gguf.GGUFReader(original)
    with pytest.raises(ValueError, match="1000000"):
        gguf.GGUFReader(result.paths[0])

    # With the source types put back, as the bridge does it, gguf reads it.
    for record, tensor in zip(header.records, model.tensors, strict=True):
        data = data.replace(record.encode(record.type_id), record.encode(tensor.type.id))
    (tmp_path / "public.gguf").write_bytes(data)
    public = gguf.GGUFReader(tmp_path / "public.gguf")
    keys = {name[8:]: field.contents() for name, field in public.fields.items() if name.startswith("layoutc.")}
    outside = bytearray(original.read_bytes())
    for tensor in reversed(oracle.tensors):
        del outside[tensor.data_offset : tensor.data_offset + tensor.n_bytes]
    own = data[public.fields["layoutc.version"].offset : public.fields["layoutc.checksum.keys"].offset]
    written = result.paths[0].read_bytes()
    not_own = written[: public.fields["layoutc.version"].offset] + written[header.keys_end : header.end]
    expected = {
        "version": 3,
        "layout.types": [1000000, 1000001],
        "layout.source_types": [12, 14],
        "layout.digests": [digest(layout) for layout in result.plan.layouts],
        "layout.texts": [canonical_text(layout) for layout in result.plan.layouts],
        "reasons": [choice.reason or "" for choice in result.plan.choices],
        "checksum.algorithm": "xxh3-128",
        "checksum.tensors": [xxh3_128_hexdigest(tensor.data.tobytes()) for tensor in oracle.tensors],
        "checksum.rest": xxh3_128_hexdigest(outside),
        "checksum.header": xxh3_128_hexdigest(not_own),
        "padding": " " * len(keys["padding"]),
        "checksum.keys": xxh3_128_hexdigest(own),
    }
    assert list(keys.items()) == list(expected.items())
    assert not any("interleave" in text for text in keys["layout.texts"])
    assert [(t.name, list(t.shape)) for t in public.tensors] == [(t.name, list(t.shape)) for t in oracle.tensors]


@pytest.mark.parametrize("piece_bytes", [64, 5000, conversion.PIECE_BYTES])
def test_every_format_is_packed_as_the_reference_packs_it(tmp_path, monkeypatch, piece_bytes):
    monkeypatch.setattr(conversion, "PIECE_BYTES", piece_bytes)
    kinds = [TYPES[type_id] for type_id in source_layouts()]
    tensors = [Tensor(f"blk.{k.id}.ffn_up_exps.weight", k.name, (3 * k.block_size, 24, 3)) for k in kinds]
    path = write_gguf(tmp_path / "m.gguf", tensors)
    result = round_trip(path)
    stored, packed = stored_bytes(result), 0
    for tensor, source in zip(open_model(result).tensors, tensors, strict=True):
        matrices = np.frombuffer(source.bytes(), np.uint8).reshape(3, 24, -1)
        experts = [reference.pack(tensor.layout, each) if tensor.layout else each for each in matrices]
        assert stored[tensor.name] == np.stack(experts).tobytes()
        packed += bool(tensor.layout)
    assert packed > len(kinds) // 2


def test_the_output_is_the_same_with_no_compiler_and_under_another_name(original, tmp_path, cli):
    expected = rewritten(original, target="avx2").read_bytes()
    original = original.rename(tmp_path / "other")
    without = {"CC": "false", "LAYOUTC_CACHE": tmp_path / "cache"}
    cli("rewrite", original, "--target", "avx2", "--device", "rpi5", "-o", "out", env=without)
    assert (tmp_path / "out").read_bytes() == expected
    cli("restore", "out", "-o", "back", env=without)
    assert (tmp_path / "back").read_bytes() == original.read_bytes()
    assert not list((tmp_path / "cache").rglob("*.so"))


def test_a_rewritten_file_moves_straight_to_new_layouts(original, tmp_path):
    current = rewritten(original, target="avx2")
    steps = [{"target": name} for name in TARGET_NAMES]
    steps += [{"layouts": [layout_file(tmp_path, rows=2)]}, {"for_ik_llama": True}, {"exclude": ["attn"]}]
    for number, options in enumerate(steps):
        current = rewritten(current, tmp_path / f"{number}.gguf", **options)
        assert current.read_bytes() == rewritten(original, tmp_path / "direct", force=True, **options).read_bytes()


def test_the_same_layouts_again_are_nothing_to_do(original, tmp_path):
    first = rewritten(original)
    again = rewrite(first)
    assert (again.unchanged, again.paths, again.written) == (True, (first,), ())
    assert sorted(tmp_path.iterdir()) == [original, first]
    assert rewritten(first, tmp_path / "named").read_bytes() == first.read_bytes()
    assert rewritten(first, target="neon-i8mm").name == "m.neon-i8mm.layoutc.gguf"


def test_damage_to_any_byte_is_noticed(tmp_path):
    tensors = [weight("attn_q", "Q8_0", (32, 4)), Tensor("norm", "F32", (3,))]
    path = rewritten(write_gguf(tmp_path / "m.gguf", tensors, {"general.file_type": 2}, trailing=b"end"))
    sound = path.read_bytes()
    for offset, byte in enumerate(sound):
        patch(path, offset, bytes([byte ^ 1 << offset % 8]))
        with pytest.raises(LayoutcError):
            rewriter.verify(path)
        patch(path, offset, bytes([byte]))
    assert rewriter.verify(path).tensors == 2


@pytest.mark.parametrize("write", [rewritten, rewritten_by_first_release])
def test_a_flipped_type_id_is_noticed_from_the_header(tmp_path, write):
    """These two types take the same number of bytes, so nothing else gives it away."""
    path = write(write_gguf(tmp_path / "m.gguf", [weight("attn_q"), weight("attn_k", "IQ4_NL")]))
    header = open_model(path).shards[0].header
    assert [record.type_id for record in header.records] == [1000000, 1000001]
    patch(path, header.end - 12, struct.pack("<I", 1000000))
    with refused(tmp_path, "damaged", "the header"):
        rewriter.inspect(path)


def test_a_large_last_tensor_that_shrinks_is_not_taken_for_padding(tmp_path):
    tensors = [weight("attn_q"), Tensor("output.weight", "Q6_K", (4096, 8192))]
    path = rewritten_by_first_release(write_gguf(tmp_path / "m.gguf", tensors, sparse=True))
    header = open_model(path).shards[0].header
    assert [record.type_id for record in header.records] == [1000000, 1000001]
    patch(path, header.end - 12, struct.pack("<I", 1000000))
    for call in (rewriter.inspect, lambda model: forecast(model, "rpi5")):
        with refused(tmp_path, "damaged", "the header"):
            call(path)


@pytest.mark.parametrize("write", [rewritten, rewritten_by_first_release])
@pytest.mark.parametrize("end_padding", [False, True])
@pytest.mark.parametrize("gained", [1, 4096])
def test_a_copy_that_gained_bytes_opens_but_is_not_taken_for_exact(tmp_path, write, end_padding, gained):
    path = write(write_gguf(tmp_path / "m.gguf", end_padding=end_padding))
    expected = rewriter.inspect(path)
    patch(path, path.stat().st_size, bytes(gained))
    assert rewriter.inspect(path) == expected
    for call in (
        lambda: rewriter.verify(path),
        lambda: rewriter.restore(path, tmp_path / "back"),
        lambda: rewriter.restore(path, replace=True),
        lambda: rewrite(path, target="neon-i8mm"),
    ):
        with refused(tmp_path, "damaged", "the header or padding"):
            call()


@pytest.mark.parametrize("name", ["sample-0.1.0.layoutc.gguf", "0.1.0/ik_llama.gguf"])
@pytest.mark.parametrize("gained", [4096, 5 << 20])
def test_a_padded_copy_of_the_first_releases_own_file_is_still_checked(tmp_path, name, gained):
    sound, path = ROOT / "tests/data" / name, tmp_path / "copy.gguf"
    path.write_bytes(sound.read_bytes() + bytes(gained))
    assert rewriter.inspect(path) == rewriter.inspect(sound)
    patch(path, sound.read_bytes().index(b".weight"), b"_")
    with refused(tmp_path, "damaged", "the header"):
        rewriter.inspect(path)


def test_opening_a_file_of_the_first_release_reads_neither_weights_nor_gained_bytes(tmp_path, monkeypatch):
    tensors = [Tensor("output.weight", "Q6_K", (4096, 8192)), Tensor("norm", "F32", (3,))]
    path = rewritten_by_first_release(write_gguf(tmp_path / "m.gguf", tensors, sparse=True))
    patch(path, path.stat().st_size, bytes(3 << 20))
    ranges, chunks = [], Input.chunks
    monkeypatch.setattr(Input, "chunks", lambda file, *span: ranges.append(range(*span)) or chunks(file, *span))
    header = open_model(path).shards[0].header
    assert 0 < sum(map(len, ranges)) <= header.data_start + header.alignment


@pytest.mark.parametrize("for_ik_llama", [False, True])
@pytest.mark.parametrize("trailing", [3, 5 << 20])
def test_an_output_of_the_first_release_counts_as_finished(tmp_path, for_ik_llama, trailing):
    path = write_gguf(tmp_path / "m.gguf", keys={"general.file_type": 15}, fill=b"x", trailing=b"y" * trailing)
    old = rewritten_by_first_release(path, for_ik_llama=for_ik_llama)
    assert "layoutc.checksum.header" not in open_model(old).metadata
    assert rewrite(path, for_ik_llama=for_ik_llama).written == ()


@pytest.mark.parametrize(("where", "words"), [(b"a model", "the header"), (None, "tensor output.weight")])
def test_a_damaged_file_is_neither_restored_nor_rewritten(original, tmp_path, where, words):
    path = rewritten(original)
    patch(path, path.read_bytes().index(where or stored_bytes(path)["output.weight"]), b"??")
    for call in (
        lambda: rewriter.verify(path),
        lambda: rewriter.restore(path, tmp_path / "back"),
        lambda: rewriter.restore(path, replace=True),
        lambda: rewrite(path, target="neon-i8mm"),
    ):
        with refused(tmp_path, "m.layoutc.gguf", "damaged", words):
            call()


@pytest.mark.parametrize(
    ("words", "forge"),
    [
        ("does not match its digest", lambda own, text: ("0" * len(own), text)),
        ("does not match its digest", lambda own, text: (own, text.replace("dmin*mn", "d*mn"))),
        ("not a layout of Q4_K", lambda own, text: (own, text.replace("type 12", "type 13"))),
        ("is not valid", lambda own, text: (own, "layout x = interleave Q4_K rows 4 chunk 4;")),
        ("is not valid", lambda own, text: (own, "\x1b[2J\udcff")),
        ("is not valid", lambda own, text: (own, "")),
    ],
)
def test_an_embedded_layout_is_held_to_its_digest(tmp_path, monkeypatch, words, forge):
    """The checksum of the keys is right here, as it would be in a file that a stranger made."""
    with monkeypatch.context() as patched:
        patched.setattr(stamp, "describe", lambda layout: forge(digest(layout), canonical_text(layout)))
        path = rewritten(write_gguf(tmp_path / "m.gguf", [weight("attn_q")]))
    with refused(tmp_path, words):
        rewriter.inspect(path)


def test_a_later_format_version_asks_for_an_upgrade(original, tmp_path):
    path = rewritten(original)
    patch(path, open_model(path).shards[0].header.keys["layoutc.version"].end - 4, struct.pack("<I", 4))
    with refused(tmp_path, "version 4", "Upgrade"):
        rewriter.restore(path)


def test_verify_against_the_wrong_original(original, tmp_path):
    path, tensors = rewritten(original), usual_tensors()
    with refused(tmp_path, "holds no checksums"):
        rewriter.verify(original)
    with refused(tmp_path, "nothing to restore"):
        rewriter.restore(original)
    tuned = [*tensors[:-1], Tensor("output_norm.weight", "F32", (7,), bytes(28))]
    for words, other in (("header", tensors), ("output_norm.weight", tuned), ("token_embd.weight", tensors[1:])):
        write_gguf(original, other)
        with refused(tmp_path, "differs from", words):
            rewriter.verify(path, against=original)


@pytest.mark.llama
@pytest.mark.models
@pytest.mark.parametrize("name", ["smollm2-135m", "tiny-moe"])
def test_real_models(tmp_path, name):
    (tmp_path / "m.gguf").symlink_to(llama.model(name))
    quantized = [t for t in open_model(round_trip(tmp_path / "m.gguf")).tensors if t.type.is_quantized]
    assert [t.name for t in quantized if not t.layout] == ["token_embd.weight"] * (name == "tiny-moe")


@pytest.mark.llama
def test_the_real_version_2_vocabulary():
    assert open_model(llama.SOURCE / "models/ggml-vocab-aquila.gguf").shards[0].header.version == 2
