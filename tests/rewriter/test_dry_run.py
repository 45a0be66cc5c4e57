"""A dry run says what the real one would do, and changes nothing."""

import os
import shutil
from types import SimpleNamespace

import pytest

from layoutc.errors import LayoutcError
from tests.support.gguf_files import usual_tensors, write_gguf, write_shards
from tests.support.rewriting import contents, partial_path, rewrite, rewritten


@pytest.fixture
def foreseen(tmp_path):
    """Holds a dry run to the real one that follows it. Gives the refusal, or the paths written."""

    def run(model, *args, **options):
        before = contents(tmp_path)
        dry = rewrite(model, *args, dry_run=True, **options)
        assert contents(tmp_path) == before and dry.written == ()
        try:
            written = rewrite(model, *args, **options).written
        except LayoutcError as refusal:
            assert dry.would_write is None and str(refusal) in dry.warnings[-1]
            return str(refusal)
        assert (dry.would_write, dry.warnings) == (written, ())
        return written

    return run


def test_an_existing_output(tmp_path, foreseen):
    model = write_gguf(tmp_path / "m.gguf")
    (output,) = foreseen(model)
    assert foreseen(model) == ()
    assert "already exists" in foreseen(model, target="neon-i8mm")
    tensors = usual_tensors()
    tensors[1].data = bytes(tensors[1].size)
    assert "already exists" in foreseen(write_gguf(model, tensors))
    output.write_text("precious")
    assert "already exists" in foreseen(model)
    assert foreseen(model, force=True) == (output,)


def test_a_half_finished_set(tmp_path, foreseen):
    shards = write_shards(tmp_path)
    assert len(foreseen(shards, shard=2)) == 1 and len(foreseen(shards)) == 2


def test_free_space_counts_what_a_killed_run_left(tmp_path, foreseen, monkeypatch):
    model, leftover = write_gguf(tmp_path / "m.gguf"), partial_path(tmp_path / "out")
    disk = SimpleNamespace(total=1 << 30, free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    assert "not enough disk space" in foreseen(model) and "not enough disk space" in foreseen(model, replace=True)
    leftover.write_bytes(bytes(1 << 20))
    assert rewrite(model, tmp_path / "out", dry_run=True).would_write and leftover.exists()


def test_outputs_that_cannot_be(tmp_path, foreseen, monkeypatch):
    model = write_gguf(tmp_path / "m.gguf")
    os.link(model, tmp_path / "hard")
    assert "same file" in foreseen(model, tmp_path / "hard") and "hard links" in foreseen(model, replace=True)
    assert "does not exist" in foreseen(model, tmp_path / "missing/out")
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path)
    assert "read-only" in rewrite(model, dry_run=True).warnings[0]


def test_the_command_still_shows_the_plan(cli, tmp_path):
    output = rewritten(write_gguf(tmp_path / "m.gguf"))
    command = ("rewrite", "m.gguf", "--device", "rpi5", "--dry-run")
    assert cli(*command).stdout.startswith("Would write nothing: m.layoutc.gguf already exists")
    output.write_text("precious")
    result = cli(*command)
    assert result.stdout.startswith("Would not write") and "are interleaved" in result.stdout
    assert "already exists" in result.stderr
