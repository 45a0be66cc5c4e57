"""Fuzzes the GGUF reader with atheris. Any input is either refused with a LayoutcError, or converts and comes back.

    pip install atheris
    python -m fuzz.container CORPUS_FOLDER -max_total_time=60

An empty corpus is seeded first. Keep each finding as a test in tests/rewriter.
"""

# mypy: allow-untyped-calls
import sys
import tempfile
from pathlib import Path

import atheris  # type: ignore[import-untyped, import-not-found, unused-ignore]

with atheris.instrument_imports(include=["layoutc.rewriter"]):
    from layoutc import rewriter
    from layoutc.errors import LayoutcError
    from layoutc.rewriter import stamp
    from layoutc.rewriter.model import open_model

from gguf import GGUFValueType as Kind
from xxhash import xxh3_128_hexdigest

from tests.support.gguf_files import Tensor, weight, write_gguf

TARGET = "portable"
LARGEST_ALIGNMENT = 1 << 16  # a larger one only makes the output long


def seed(corpus: Path) -> None:
    keys = {"general.file_type": 15, "s": (Kind.STRING, ["a", "bc"]), "n": (Kind.INT16, [1, 2]), "split.count": 0}
    tensors = [weight("attn_q", "Q4_0", (32, 4)), Tensor("norm", "F32", (3,))]
    plain = write_gguf(corpus / "plain", tensors, keys, alignment=8)
    write_gguf(corpus / "retired", [weight("attn_q", "Q4_0", (32, 4), type_id=31)], version=2)
    rewriter.rewrite(plain, corpus / "rewritten", target=TARGET)


def with_sound_key_checksum(data: bytes) -> bytes:
    """A stranger can compute it too, and mutations would otherwise never get past it."""
    start, end = data.find(b"layoutc.version") - 8, data.find(b"layoutc.checksum.keys") - 8
    if not 0 < start < end:
        return data
    at = end + 8 + len("layoutc.checksum.keys") + 4 + 8
    return data[:at] + xxh3_128_hexdigest(data[start:end]).encode() + data[at + len(stamp.BLANK_CHECKSUM) :]


def check(folder: Path, data: bytes) -> None:
    given, there, back = (folder / name for name in ("given", "there", "back"))
    given.write_bytes(with_sound_key_checksum(data))
    try:
        shard = open_model(given).shards[0]
        rewriter.inspect(given)
        if shard.header.alignment > LARGEST_ALIGNMENT:
            return
        if not shard.is_plain:
            rewriter.restore(given, back, force=True)
            return
    except LayoutcError as error:
        assert str(error).isprintable()
        return
    rewriter.rewrite(given, there, target=TARGET, force=True)
    rewriter.restore(there, back, force=True)
    assert back.read_bytes() == given.read_bytes()


def main() -> None:
    corpus = Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    if not any(corpus.iterdir()):
        seed(corpus)
    with tempfile.TemporaryDirectory() as folder:
        atheris.Setup(sys.argv, lambda data: check(Path(folder), data))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
