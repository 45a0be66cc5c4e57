"""Damage that would run, as garbage, if the bridge did not hold a header to its checksums."""

import ctypes
import shutil
import sys

import numpy as np
import pytest
from xxhash import xxh3_128_hexdigest

from layoutc.rewriter.model import open_model
from layoutc.runtime.bridge.core import core_files, include_flags
from tests.support import llama
from tests.support.bridge import RELEASE_FILE, assert_says, run, said
from tests.support.folders import ROOT
from tests.support.gguf_files import Tensor, weight, write_gguf, write_shards
from tests.support.harness import compile_c, compiler_named
from tests.support.rewriting import patch, rewrite, rewritten, rewritten_by_first_release

OPEN = """
import sys
from tests.bridge.ggml import *
ctypes.CDLL(sys.argv[1])
print(*(bool(call("gguf_init_from_file", path, FileParams(True, None))) for path in sys.argv[2:]))
"""


def opened(*paths, build="native"):
    """Whether ggml could open each, in turn."""
    result = run(sys.executable, "-c", OPEN, llama.library_dir(build) / "libggml-base.so", *paths, cwd=ROOT)
    return [word == "True" for word in result.stdout.split()], result


@pytest.mark.toolchains
def test_the_checksum_is_xxh3_at_every_length():
    source = core_files()["base/checksum.c"]
    flags = ["-shared", "-fPIC", "-O2", *include_flags()]
    matches = ctypes.CDLL(compile_c(source.read_text(), compiler_named("gcc"), flags, ".so")).lc_checksum_matches
    matches.argtypes, matches.restype = (ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t), ctypes.c_bool
    data = np.random.default_rng(0).bytes(1 << 20)
    for size in (*range(17, 3200), len(data) - 1):
        digits = xxh3_128_hexdigest(data[:size]).encode()
        assert matches(digits, data, size) and not matches(digits, data, size + 1), size


@pytest.mark.llama
@pytest.mark.parametrize("write", [rewritten, rewritten_by_first_release])
def test_a_type_id_that_turns_into_a_layout_of_equal_size_is_refused(tmp_path, build, write):
    """The original's padding and trailing bytes are odd, as the first release's checksum covers them too."""
    tensors = [weight("attn_q"), Tensor("output_norm.weight", "F32", (7,)), weight("attn_k", "IQ4_NL")]
    good = write(write_gguf(tmp_path / "plain.gguf", tensors, fill=b"?", trailing=b"more"))
    damaged = shutil.copyfile(good, tmp_path / "damaged.gguf")
    at = open_model(good).shards[0].header.end - 12
    patch(damaged, at, bytes([good.read_bytes()[at] ^ 1]))
    answers, result = opened(good, damaged, build=build)
    assert answers == [True, False]
    assert_says(result, "damaged.gguf", "does not match its checksum")


@pytest.mark.llama
def test_a_large_last_tensor_that_shrinks_is_not_taken_for_padding(tmp_path):
    tensors = [weight("attn_q"), Tensor("output.weight", "Q6_K", (4096, 8192))]
    model = rewritten_by_first_release(write_gguf(tmp_path / "plain.gguf", tensors, sparse=True))
    patch(model, open_model(model).shards[0].header.end - 12, (1_000_000).to_bytes(4, "little"))
    assert opened(model)[0] == [False]


@pytest.mark.llama
@pytest.mark.parametrize("write", [rewritten, rewritten_by_first_release])
@pytest.mark.parametrize("end_padding", [False, True])
def test_a_copy_that_was_padded_to_whole_blocks_opens(tmp_path, write, end_padding):
    model = write(write_gguf(tmp_path / "plain.gguf", end_padding=end_padding))
    model.write_bytes(model.read_bytes() + bytes(4096))
    assert opened(model)[0] == [True]


@pytest.mark.llama
def test_no_flipped_bit_changes_what_a_header_means(tmp_path):
    """A flip in the name of the last key only hides that checksum, and leaves nothing for it to catch."""
    good = rewritten(write_gguf(tmp_path / "plain.gguf", [weight("attn_q"), weight("attn_k", "IQ4_NL")]))
    header, data, paths = open_model(good).shards[0].header, good.read_bytes(), {}
    harmless = data.index(b"layoutc.checksum.keys")
    for at in range(header.end):
        if not harmless <= at < harmless + len("layoutc.checksum.keys"):
            paths[at] = tmp_path / f"{at}"
            paths[at].write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 : header.data_start])
    (tmp_path / "whole").write_bytes(data[: header.data_start])
    (whole, *answers), _ = opened(tmp_path / "whole", *paths.values())
    assert whole and [at for at, answer in zip(paths, answers, strict=True) if answer] == []


@pytest.mark.llama
def test_the_first_releases_own_file_is_checked(tmp_path):
    damaged = shutil.copyfile(RELEASE_FILE, tmp_path / "damaged.gguf")
    patch(damaged, RELEASE_FILE.read_bytes().index(b"layoutc sample"), b"L")
    assert opened(RELEASE_FILE, damaged)[0] == [True, False]


@pytest.mark.llama
def test_shards_of_two_models_are_refused(tmp_path):
    def shards(stem, role):
        plain = write_shards(tmp_path, [[], [weight(role)], [weight("ffn_up")]], stem=stem)
        return plain, rewrite(plain[0]).paths

    (plain, one), (_, other) = shards("one", "attn_q"), shards("other", "attn_k")
    answers, result = opened(*one, *other, plain[0], *one[1:])
    assert all(answers) and said(result) == []
    answers, result = opened(one[0], plain[1], other[2])
    assert answers == [True, True, False]
    assert_says(result, other[2].name, "another model")
