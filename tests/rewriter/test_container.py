"""Whatever llama.cpp opens comes back byte for byte, and whatever it refuses gets one clear line."""

import struct

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType as Kind

from layoutc import rewriter
from layoutc.errors import LayoutcError
from layoutc.rewriter import limits
from layoutc.rewriter.model import open_model
from layoutc.rewriter.values import Unread
from tests.support.gguf_files import Tensor, usual_tensors, weight, write_gguf
from tests.support.rewriting import patch, refused, rewrite, round_trip

ODD_BUT_SOUND = {
    "version 2": {"version": 2},
    **{f"alignment {n}": {"alignment": n} for n in (1, 8, 64, 4096, 1 << 21)},
    "no end padding": {"end_padding": False},
    "no end padding at alignment 4096": {"end_padding": False, "alignment": 4096},
    "half the end padding": {"end_padding": False, "trailing": b"\0\0"},
    "padding that is not zero": {"fill": b"\xa5", "alignment": 256},
    "trailing bytes": {"trailing": b"GGUF" + bytes(range(256)) * 9000},
    "empty arrays": {"keys": {"a": (Kind.INT32, []), "b": (Kind.STRING, []), "c": ""}},
    "text that is not UTF-8": {"keys": {b"k\xff": b"\xc3\x28", "t": (Kind.STRING, [b"\x80", b"", b"\0"])}},
    "every value type": {"keys": {f"k{kind}": (kind, [1, 0]) for kind in Kind if kind not in (8, 9)}},
    "a value of NaN": {"keys": {"nan": float("nan")}},
    "a file type that is text": {"keys": {"general.file_type": "Q4_K_M"}},
    "a negative file type": {"keys": {"general.file_type": (Kind.INT32, -1)}},
    "a long vocabulary": {"keys": {"t": (Kind.STRING, ["x" * (n % 23) for n in range(60000)] + ["y" * 600000])}},
    "no architecture": {"architecture": None},
    "a merged file": {"keys": {"split.no": (Kind.UINT16, 0), "split.count": (Kind.UINT16, 0)}},
    "odd tensors": {
        "tensors": [
            weight("attn_k", shape=(256, 0)),
            weight("attn_v", shape=(0, 16)),
            Tensor("scalar", "F32", ()),
            Tensor("n" * 63, "F16", (3, 1, 2, 5)),
            Tensor(b"\xff\xfe", "I8", (3,)),
            Tensor("q8_1", "Q8_1", (32, 8), data=bytes(36 * 8)),
            Tensor("q2_0", "I8", (64, 2), data=bytes(36), type_id=42),
            weight("attn_q", shape=(256, 16, 1, 1)),
            Tensor("last and empty", "F32", (0,)),
        ]
    },
}


@pytest.mark.parametrize("case", ODD_BUT_SOUND)
def test_odd_but_sound_files_come_back(tmp_path, case):
    result = round_trip(write_gguf(tmp_path / "m.gguf", **ODD_BUT_SOUND[case]))
    assert open_model(result).layouts


@pytest.mark.slow
@pytest.mark.parametrize("alignment", [8, 32])
def test_every_header_length_comes_back_and_puts_the_data_on_a_cache_line(tmp_path, alignment):
    for length in range(32):
        path = write_gguf(tmp_path / "m.gguf", keys={"k": "x" * length}, alignment=alignment, fill=b"\7")
        assert open_model(round_trip(path)).shards[0].header.data_start % 64 == 0


def test_a_bool_that_is_neither_0_nor_1_is_kept(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", keys={"flag": True})
    patch(path, path.read_bytes().index(b"flag") + 8, b"\x07")
    assert open_model(round_trip(path)).metadata["flag"] is True


def test_a_vocabulary_file_has_no_tensors_and_no_padding(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", [], {"odd": "length!"}, version=2)
    with refused(tmp_path, "nothing to interleave", "no tensors"):
        rewrite(path)


def test_the_header_reads_as_gguf_reads_it(tmp_path):
    keys = {"u": (Kind.UINT64, 1 << 40), "f": (Kind.FLOAT64, [0.1, 2]), "s": (Kind.STRING, ["é", "b"]), "t": True}
    path = write_gguf(tmp_path / "m.gguf", keys=keys | {"big": (Kind.INT32, [0] * 2000)}, alignment=64)
    model, oracle = open_model(path), gguf.GGUFReader(path)
    for key in keys:
        assert np.array_equal(model.metadata[key], oracle.fields[key].contents())
    assert len(model.metadata["big"]) == 2000
    assert model.shards[0].header.data_start == oracle.data_offset
    assert [(t.name, t.type.name, t.shape, t.size) for t in model.tensors] == [
        (t.name, t.tensor_type.name, tuple(t.shape), t.n_bytes) for t in oracle.tensors
    ]


UNSOUND = [
    ("version 1", {"version": 1}),
    ("version 4", {"version": 4}),
    ("big-endian", {"order": ">", "tensors": [weight("attn_q", "Q8_0")]}),
    ("no name", {"keys": {"": 1}}),
    ("key k occurs twice", {"keys": [("k", 1), ("k", 2)]}),
    ("nested array", {"keys": {"k": (Kind.ARRAY, [(Kind.INT8, [1])])}}),
    ("unknown type 13", {"keys": {"k": (13, 0)}}),
    ("not a power of two", {"alignment": 24}),
    ("not a power of two", {"keys": {"general.alignment": 0}}),
    ("32-bit unsigned", {"keys": {"general.alignment": (Kind.INT32, 32)}}),
    ("limit of 63", {"tensors": [Tensor("n" * 64)]}),
    ("limit of 4", {"tensors": [Tensor("t", shape=(256, 1, 1, 1, 1))]}),
    ("tensor t occurs twice", {"tensors": [Tensor("t"), Tensor("t")]}),
    ("whole blocks", {"tensors": [Tensor("t", shape=(128, 16))]}),
    ("impossible shape", {"tensors": [Tensor("t", shape=(256, 1 << 40, 1 << 40), data=b"")]}),
    ("impossible shape", {"tensors": [Tensor("t", shape=(0, 1 << 63), data=b"")]}),
    ("overlaps", {"tensors": [Tensor("a"), Tensor("b", offset=0)]}),
    ("gap", {"tensors": [Tensor("a"), Tensor("b", offset=4096)], "trailing": bytes(4096)}),
    *((f"tensor t has the unknown type {n}", {"tensors": [Tensor("t", type_id=n)]}) for n in (36, 42, 9999, 1000000)),
    ("tensor t has type 212, ik_llama.cpp's Q4_K_R4", {"tensors": [Tensor("t", type_id=212)]}),
    ("type 31, Q4_0_4_4", {"tensors": [Tensor("t", "Q4_0", type_id=31)]}),
    ("whole groups of 8", {"tensors": [Tensor("t", "Q4_0", (32, 12), type_id=33)]}),
    ("LoRA adapter", {"keys": {"general.type": "adapter"}}),
    ("LoRA adapter", {"tensors": [Tensor("blk.0.attn_q.weight.lora_a", "Q8_0")]}),
    ("imatrix", {"keys": {"general.type": "imatrix"}, "architecture": None}),
    ("control vector", {"architecture": "controlvector"}),
    ("layoutc.version is missing", {"keys": {"layoutc.mine": 1}}),
    ("8,193 metadata keys", {"keys": {f"k{n}": 1 for n in range(8192)}}),
    ("8,197 metadata keys", {"keys": {f"k{n}": 1 for n in range(8184)}}),  # our keys would take it past the limit
    ("bytes in a key's name", {"keys": {"k" * 1025: 1}}),
    ("bytes of alignment", {"keys": {"general.alignment": 1 << 31}}),
]


@pytest.mark.parametrize(("words", "options"), UNSOUND, ids=[words for words, _ in UNSOUND])
def test_unsound_files_are_refused(tmp_path, words, options):
    path = write_gguf(tmp_path / "m.gguf", **options)
    with refused(tmp_path, "m.gguf", words):
        rewrite(path)


@pytest.mark.parametrize(
    ("words", "data"),
    [
        ("empty", b""),
        ("cut off", b"GG"),
        ("Git LFS pointer", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"),
        ("web page", b"\xef\xbb\xbf\n<!DOCTYPE html><html>"),
        ("JSON", b'{"error": "Invalid username or password."}'),
        ("zeros", bytes(5000)),
        ("safetensors", struct.pack("<Q", 123) + b'{"__metadata__":{}}'),
        ("safetensors", struct.pack("<Q", ord("<")) + b'{"__metadata__":{}}'),
        ("PyTorch", b"PK\x03\x04...."),
        ("before GGUF", b"tjgg\3\0\0\0"),
        ("imatrix", struct.pack("<ii", 224, 19) + b"blk.0.attn_q.weight"),
        ("does not start with GGUF", b"Entry not found"),
    ],
)
@pytest.mark.parametrize("call", [rewrite, rewriter.restore, rewriter.verify, rewriter.inspect])
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, call, words, data):
    (tmp_path / "m.gguf").write_bytes(data)
    with refused(tmp_path, "m.gguf", words):
        call(tmp_path / "m.gguf")


def test_a_download_cut_anywhere_is_refused(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", keys={"t": (Kind.STRING, ["a", "bc"])}, end_padding=False)
    whole = path.read_bytes()
    for size in [*range(1, open_model(path).shards[0].header.data_start + 2), len(whole) // 2, len(whole) - 1]:
        path.write_bytes(whole[:size])
        with refused(tmp_path, "cut off"):
            rewrite(path)


def key_of(kind, *lengths):
    return struct.pack("<QQQ1sI", 0, 1, 1, b"k", Kind.ARRAY) + struct.pack(f"<I{len(lengths)}Q", kind, *lengths)


@pytest.mark.parametrize(
    ("limit", "header"),
    [
        (limits.TENSORS, struct.pack("<QQ", 1 << 62, 0)),
        (limits.KEYS, struct.pack("<QQ", 0, 2**64 - 1)),
        (limits.STRINGS, key_of(Kind.STRING, 1 << 28)),
        (limits.HEADER_BYTES, key_of(Kind.STRING, 1, 1 << 31)),
        (limits.HEADER_BYTES, key_of(Kind.UINT64, 1 << 28)),
    ],
)
def test_huge_counts_are_refused_before_they_are_read(tmp_path, limit, header):
    with open(tmp_path / "m.gguf", "wb") as file:
        file.write(b"GGUF\3\0\0\0" + header)
        file.truncate(1 << 32)
    with pytest.raises(LayoutcError, match=f"{limit.what} is past the limit"):
        open_model(tmp_path / "m.gguf")


def test_many_small_arrays_do_not_fill_the_memory(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", keys={f"k{n}": (Kind.UINT8, [0] * 4000) for n in range(100)})
    metadata = open_model(round_trip(path)).metadata
    assert isinstance(metadata["k0"], tuple) and isinstance(metadata["k99"], Unread)
    assert metadata["general.architecture"] == "llama"


def test_a_fork_that_reused_a_recent_type_id_is_not_misread(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", [Tensor("t", type_id=43), *usual_tensors()])
    with refused(tmp_path, "tensor t has the unknown type 43"):
        rewrite(path)
