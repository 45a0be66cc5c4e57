"""Owners, ACLs and extended attributes under --replace, and leftovers that are not ours to write."""

import errno
import fcntl
import os
import stat
import struct
from pathlib import Path

import pytest

from layoutc import rewriter
from layoutc.errors import LayoutcError
from tests.support.gguf_files import write_gguf, write_shards
from tests.support.rewriting import NOBODY, needs_root, partial_path, refused, rewrite, rewritten, unprivileged

OUTPUT = Path("m.layoutc.gguf")
GROUP = 4242
# Linux's encoding: a version, then a tag, rights and an id for the owner, user 1234, the group, the mask and others.
ENTRIES = [(1, 4, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
ACL = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in ENTRIES)


@pytest.fixture
def model(tmp_path, monkeypatch):
    """In a folder that anyone may write."""
    tmp_path.chmod(0o777)
    monkeypatch.chdir(tmp_path)
    path = write_gguf(Path("m.gguf"))
    path.chmod(0o644)
    rewritten(path).unlink()  # imports and builds everything
    return path


def set_attribute(path, name, value):
    try:
        os.setxattr(path, name, value)
    except OSError as error:
        if error.errno == errno.ENOTSUP:
            pytest.skip(f"this file system has no {name}")
        raise


def attributes(path):
    info = path.stat()
    extended = {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return info.st_uid, info.st_gid, stat.S_IMODE(info.st_mode), extended


def test_replace_keeps_the_acl_and_extended_attributes_of_a_read_only_file(model):
    set_attribute(model, "user.origin", b"\0\xff")
    set_attribute(model, "system.posix_acl_access", ACL)
    if os.geteuid() == 0:
        os.chown(model, NOBODY, GROUP)
    before = attributes(model)
    for call in (rewrite, rewriter.restore):
        with unprivileged([GROUP]):
            assert call(model, replace=True).written
        assert attributes(model) == before


def test_replace_does_not_add_the_folders_default_acl(model, tmp_path):
    set_attribute(tmp_path, "system.posix_acl_default", ACL)
    before = attributes(model)
    assert attributes(rewritten(model, replace=True)) == before


def test_replace_refuses_to_drop_an_attribute(model, tmp_path, monkeypatch):
    def deny(*args):
        raise PermissionError(errno.EPERM, "not permitted")

    set_attribute(model, "user.origin", b"here")
    monkeypatch.setattr(os, "setxattr", deny)
    assert "user.origin" in rewrite(model, replace=True, dry_run=True).warnings[-1]
    with refused(tmp_path, "cannot keep", "user.origin"):
        rewrite(model, replace=True)


@needs_root
@pytest.mark.parametrize(
    ("owner", "words"), [(1234, ["its owner and group"]), (NOBODY, [f"its group, {GROUP}", f"chgrp {NOBODY} "])]
)
def test_replace_keeps_the_owner_and_group_or_refuses_before_any_shard(model, tmp_path, owner, words):
    shards = write_shards(Path())
    for shard in shards:
        os.chown(shard, NOBODY, NOBODY)
    os.chown(shards[2], owner, GROUP)
    with refused(tmp_path, "cannot keep", *words, "-o"), unprivileged():
        dry = rewrite(shards, replace=True, dry_run=True)
        assert dry.would_write is None and words[0] in dry.warnings[-1]
        rewrite(shards, replace=True)
    assert attributes(rewrite(shards, replace=True).paths[2])[:2] == (owner, GROUP)


@pytest.mark.parametrize("mode", [0o444, 0o600, 0])
def test_a_leftover_that_cannot_be_written_is_cleared(model, mode):
    partial_path(OUTPUT).touch(mode)
    with unprivileged():
        rewrite(model)
    assert sorted(Path().iterdir()) == [model, OUTPUT]


def test_a_read_only_partial_file_in_use_is_respected(model, tmp_path):
    partial_path(OUTPUT).touch(0o444)
    with partial_path(OUTPUT).open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with refused(tmp_path, "another layoutc is writing"), unprivileged():
            rewrite(model)


@needs_root
def test_another_users_leftover_in_a_sticky_folder_is_passed_by(model, tmp_path):
    tmp_path.chmod(0o1777)
    partial_path(OUTPUT).touch(0o600)
    with unprivileged():
        rewrite(model)
    assert sorted(Path().iterdir()) == [partial_path(OUTPUT), model, OUTPUT]


def test_a_link_or_a_folder_under_the_partial_name(model):
    Path("precious").write_text("precious")
    partial_path(OUTPUT).symlink_to("precious")
    rewritten(model).unlink()
    assert Path("precious").read_text() == "precious"

    def second_run(done, total):
        with pytest.raises(LayoutcError, match="another layoutc is writing"):
            rewrite(model)

    partial_path(OUTPUT).mkdir()
    rewrite(model, progress=lambda done, total: 0 < done < total and second_run(done, total))
    assert sorted(Path().iterdir()) == [partial_path(OUTPUT), model, OUTPUT, Path("precious")]
