"""Files that are damaged, hostile or not ours. fuzz/bridge_header.sh looks for more."""

import struct
import sys

import pytest

from layoutc import rewriter
from layoutc.compiler.canonical import canonical_text
from layoutc.compiler.canonical import digest as digest_of
from layoutc.rewriter.model import open_model
from layoutc.runtime.bridge.core import core_files
from tests.support import llama
from tests.support.bridge import RELEASE_FILE, assert_says, driver, run, said
from tests.support.folders import ROOT
from tests.support.gguf_files import Kind, Tensor, write_gguf
from tests.support.harness import SANITIZE, compile_c, compiler_named

GOOD = RELEASE_FILE.read_bytes()


def load(tmp_path, content, build="native", **options):
    (tmp_path / "model.gguf").write_bytes(content)
    return run(driver(build), tmp_path / "model.gguf", tmp_path / "out", ok=False, **options)


def changed(key, skip, new):
    """The good file, with other bytes `skip` after the end of the last place that holds `key`."""
    at = GOOD.rindex(key) + len(key) + skip
    return GOOD[:at] + new + GOOD[at + len(new) :]


NOT_OURS = {
    "empty": b"",
    "web page": b"<!DOCTYPE html><html></html>",
    "magic alone": b"GGUF",
    "cut before our keys": GOOD[:500],
    "endless keys": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**63),
    "endless string": b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**64 - 1),
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
}


@pytest.mark.llama
@pytest.mark.parametrize("content", NOT_OURS.values(), ids=NOT_OURS)
def test_what_is_not_ours_gets_stock_llama_cpps_answer(tmp_path, build, content):
    ours, stock = (load(tmp_path, content, build, bridged=bridged) for bridged in (True, False))
    assert (ours.returncode, ours.stderr) == (stock.returncode, stock.stderr)


FIRST_ITEM = 16  # past an array's two types and its length
RECORD_TYPE = 20  # past a matrix's rank and shape
DAMAGED = {
    "cut in our keys": (GOOD[: GOOD.index(b"layoutc.layout.texts") + 99], "damaged header"),
    "later version": (changed(b"layoutc.version", 4, b"\4"), "later layoutc"),
    "too many layouts": (changed(b"layoutc.layout.types", 8, b"\x41"), "damaged header"),
    "path for a digest": (changed(b"layoutc.layout.digests", FIRST_ITEM + 8, b"../"), "damaged header"),
    "unlisted type id": (changed(b"blk.0.attn_q.weight", RECORD_TYPE, b"\xff"), "damaged header"),
    "digest of another layout": (changed(b"layoutc.layout.digests", FIRST_ITEM + 8, b"0000"), "its checksum"),
}


@pytest.mark.llama
@pytest.mark.parametrize(("content", "words"), DAMAGED.values(), ids=DAMAGED)
def test_damage_is_named(tmp_path, content, words):
    assert_says(load(tmp_path, content), words)


@pytest.mark.llama
def test_cut_off_data_is_llama_cpps_to_report(tmp_path):
    assert "not within the file bounds" in load(tmp_path, GOOD[:-1000]).stderr


def forged(tmp_path, tensor, source_type=12, digest=None, text="no layout"):
    """A file that claims one of the good file's layouts, that of Q4_K, unless it is given another digest."""
    (layout,) = (each for each in open_model(RELEASE_FILE).layouts if each.format.name == "Q4_K")
    keys = {
        "layoutc.version": 1,
        "layoutc.layout.types": (Kind.UINT32, [70000]),
        "layoutc.layout.source_types": (Kind.UINT32, [source_type]),
        "layoutc.layout.digests": (Kind.STRING, [digest or digest_of(layout)]),
        "layoutc.layout.texts": (Kind.STRING, [text if digest else canonical_text(layout)]),
    }
    return write_gguf(tmp_path / "forged.gguf", [tensor], keys).read_bytes()


@pytest.mark.llama
@pytest.mark.parametrize(("type", "type_id", "rows"), [("Q4_K", 12, 3), ("Q4_0", 2, 16)])
def test_a_tensor_must_suit_its_kernel(tmp_path, type, type_id, rows):
    content = forged(tmp_path, Tensor("output.weight", type, (256, rows), type_id=70000), type_id)
    assert_says(load(tmp_path, content), "'output.weight'", "does not suit")


@pytest.mark.llama
def test_a_layouts_text_must_have_its_digest(tmp_path):
    text = canonical_text(open_model(RELEASE_FILE).layouts[0])
    content = forged(tmp_path, Tensor("output.weight", type_id=70000), digest="ab", text=text)
    assert_says(load(tmp_path, content), "does not match its digest")


@pytest.mark.llama
def test_text_from_a_file_stays_text(tmp_path):
    tensor = Tensor(b"\x1b[2J\xc2\x9b%n\xc3\xa9", type_id=70000)
    result = load(tmp_path, forged(tmp_path, tensor, digest="ab", text="$(touch x)\x1b[2J"), cwd=tmp_path)
    assert_says(result, r"'\x1b[2J\xc2\x9b%né'", "could be built", "layoutc restore")
    assert "\x1b" not in result.stderr and "Traceback" not in result.stderr and not (tmp_path / "x").exists()


@pytest.mark.llama
def test_a_file_for_ik_llama_is_passed_on(tmp_path, sample):
    content = rewriter.rewrite(sample.plain, tmp_path / "ik.gguf", for_ik_llama=True).paths[0].read_bytes()
    result = load(tmp_path, content)
    assert said(result) == [] and "invalid ggml type" in result.stderr


@pytest.mark.llama
def test_a_header_alone_needs_no_kernels(tmp_path, build):
    script = (
        "from tests.bridge.ggml import *; import sys\n"
        "ctypes.CDLL(sys.argv[1])\n"
        "file = call('gguf_init_from_file', sys.argv[2], FileParams(True, None))\n"
        "assert file"
    )
    library = llama.library_dir(build) / "libggml-base.so"
    env = {"LAYOUTC_KERNELS": tmp_path / "kernels", "PYTHONPATH": ROOT}
    assert run(sys.executable, "-c", script, library, RELEASE_FILE, env=env).stderr == ""


SWEEP = """
int main(int argc, char **argv) {
    static uint8_t data[20000];
    size_t size = fread(data, 1, sizeof data, fopen(argv[1], "rb"));
    for (size_t at = atoi(argv[2]); at < size; at++) {
        LLVMFuzzerTestOneInput(data, at);
        for (int flip = 1; flip < 256; flip *= 128) {
            data[at] ^= flip;
            LLVMFuzzerTestOneInput(data, size);
            data[at] ^= flip;
        }
    }
}
"""


@pytest.mark.toolchains
def test_no_cut_or_flipped_bit_breaks_the_parser():
    """The fuzzer's own checks, under ASan, on every byte from our keys to the end of the header."""
    parser = core_files()["model/header.c"]
    texts = (parser.with_suffix(".h"), parser, ROOT / "fuzz/bridge_header.c")
    source = "#define _GNU_SOURCE\n" + "".join(path.read_text() for path in texts) + SWEEP
    program = compile_c(source, compiler_named("gcc"), [*SANITIZE, f"-I{parser.parent.parent}"], ".sweep")
    assert open_model(RELEASE_FILE).shards[0].header.data_start <= 20000
    start = GOOD.index(b"layoutc.version") - 8
    assert run(program, RELEASE_FILE, start, bridged=False, env={"ASAN_OPTIONS": "detect_leaks=0"}).stderr == ""
