"""Assertions that the rewriter's tests share."""

import os
from contextlib import contextmanager

import pytest
from gguf import GGUFValueType
from xxhash import xxh3_128_hexdigest

from layoutc import rewriter
from layoutc.errors import LayoutcError
from layoutc.rewriter.model import open_model
from layoutc.rewriter.partials import partial_paths
from layoutc.rewriter.shard import open_shard
from layoutc.rewriter.values import encode_key

TARGET = "neon-dotprod"  # fixed, so that every host plans alike
NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")


def rewrite(model, output=None, **options):
    return rewriter.rewrite(model, output, **{"target": TARGET} | options)


def rewritten(model, output=None, **options):
    return rewrite(model, output, **options).paths[0]


def rewritten_by_first_release(model, output=None, **options):
    result = rewrite(model, output, **options)
    for path in result.written:
        _age(path)
    return result.written[0]


def _age(path):
    """Edits a file into what the first release wrote: version 1, with no header checksum and no fingerprints."""
    header, data = open_shard(path).header, path.read_bytes()
    own = {name: data[key.start : key.end] for name, key in header.keys.items() if name.startswith("layoutc.")}
    dropped = [own.pop(name) for name in list(own) if name == "layoutc.checksum.header" or ".fingerprint." in name]
    spaces = (len(header.value("layoutc.padding")) + sum(map(len, dropped))) % max(header.alignment, 64)
    own["layoutc.version"] = own["layoutc.version"][:-4] + (1).to_bytes(4, "little")
    own["layoutc.padding"] = encode_key("layoutc.padding", GGUFValueType.STRING, " " * spaces)
    last = own.pop("layoutc.checksum.keys")
    keys = b"".join(own.values())
    before = data[:16] + (len(header.keys) - len(dropped)).to_bytes(8, "little")
    before += data[24 : header.keys["layoutc.version"].start]
    path.write_bytes(before + keys + last[:-32] + xxh3_128_hexdigest(keys).encode() + data[header.keys_end :])


def round_trip(path, **options):
    """Rewrites, verifies and restores one file. Gives the rewritten one."""
    result = rewritten(path, path.with_name("there.gguf"), **{"force": True} | options)
    rewriter.verify(result, against=path)
    back = rewriter.restore(result, path.with_name("back.gguf"), force=True).paths[0]
    assert back.read_bytes() == path.read_bytes() != result.read_bytes()
    return result


def partial_path(path):
    return partial_paths(path)[0]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextmanager
def refused(folder, *words):
    """One line that holds the words, and no file in the folder is made or changed."""
    before = contents(folder)
    with pytest.raises(LayoutcError) as caught:
        yield
    message = str(caught.value).replace(str(folder), "")
    assert all(word in message for word in words) and message.isprintable(), message
    assert contents(folder) == before


@contextmanager
def unprivileged(groups=()):
    """Root ignores modes, so it acts as another user meanwhile. Use relative paths, and import everything before."""
    if os.geteuid() != 0:
        yield
        return
    before = os.getegid(), os.getgroups()
    os.setgroups(groups)
    os.setegid(NOBODY)
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(before[0])
        os.setgroups(before[1])


def stored_bytes(path):
    """Each tensor's bytes, as they lie in the file."""
    shard = open_model(path).shards[0]
    data = shard.path.read_bytes()[shard.header.data_start :]
    return {r.name: data[r.offset :][: t.size] for r, t in zip(shard.header.records, shard.tensors, strict=True)}


def patch(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def layout_file(folder, format="Q4_K", rows=8, chunk=8):
    path = folder / f"{format}-{rows}-{chunk}.layout"
    path.write_text(f"layout mine_{format.lower()}_x{rows} = interleave {format} rows {rows} chunk {chunk};")
    return path
