"""The shards of two models are never left together, and are refused where someone else has mixed them."""

import errno
import itertools
import os
import shutil
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import gguf
import pytest
from xxhash import xxh3_128_hexdigest

from layoutc import rewriter
from layoutc.errors import LayoutcError
from layoutc.rewriter import fingerprints
from layoutc.rewriter.model import open_model
from tests.support.gguf_files import usual_tensors, write_shards
from tests.support.rewriting import (
    contents,
    partial_path,
    patch,
    refused,
    rewrite,
    rewritten,
    rewritten_by_first_release,
)

MIXED = "do not belong together"


@pytest.fixture
def base(tmp_path):
    return write_shards(tmp_path, stem="base")


@pytest.fixture
def tuned(tmp_path):
    """The same headers, and another matrix in each shard that has any."""
    tensors = usual_tensors()
    for tensor in tensors[1:3]:
        tensor.data = tensor.bytes()[::-1]
    return write_shards(tmp_path, [[], tensors[:2], tensors[2:]], stem="tuned")


def read(paths):
    return [path.read_bytes() if path.exists() else None for path in paths]


def leave_room_for(monkeypatch, shards):
    disk = SimpleNamespace(total=1 << 30, free=shards[2].stat().st_size * 3 // 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)


@pytest.fixture(params=["rewrite", "restore"])
def overwrite(request, base, tuned, tmp_path):
    """A call that writes one model over the other, with the output's paths and their old and new bytes."""
    run = rewrite
    if request.param == "restore":
        run, base, tuned = rewriter.restore, rewritten(base), rewritten(tuned)
    new = read(run(tuned, tmp_path / "new.gguf").paths)
    paths = run(base, tmp_path / "out.gguf").paths
    return SimpleNamespace(
        run=lambda **options: run(tuned, paths[0], **{"force": True} | options), paths=paths, old=read(paths), new=new
    )


def interrupted_states(overwrite, hook):
    """What is left by a stop at each call of the function that `hook` is given, until a run gets through."""
    for point in itertools.count():
        for path, data in zip(overwrite.paths, overwrite.old, strict=True):
            path.write_bytes(data)
        calls = itertools.count()

        def stop(*args, calls=calls, point=point):
            if next(calls) == point:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            hook(stop)
            assert read(overwrite.paths) == overwrite.new
            return
        assert not list(overwrite.paths[0].parent.glob(".*.partial"))
        yield read(overwrite.paths)


def is_part_of(state, whole):
    return all(data in (None, wanted) for data, wanted in zip(state, whole, strict=True))


@pytest.mark.parametrize("jobs", [1, 2])
def test_an_interrupted_overwrite_leaves_the_old_set_whole(overwrite, jobs):
    states = list(interrupted_states(overwrite, lambda stop: overwrite.run(progress=stop, jobs=jobs)))
    assert len(states) > 10 and all(state == overwrite.old for state in states)


def test_the_changeover_itself_never_mixes_them(overwrite):
    def run(stop):
        for leftover in overwrite.paths[0].parent.glob(".*.old"):
            leftover.unlink()
        with pytest.MonkeyPatch.context() as patched:
            for name in ("unlink", "replace"):
                patched.setattr(os, name, partial(halt, stop, getattr(os, name)))
            overwrite.run()

    def halt(stop, real, *args):
        if not str(args[-1]).endswith(".partial"):
            state = read(overwrite.paths)  # what a kill would leave
            assert is_part_of(state, overwrite.old) or is_part_of(state, overwrite.new)
            stop()
        real(*args)

    assert list(interrupted_states(overwrite, run)) == [overwrite.old] * 6 + [overwrite.new] * 3
    assert not list(overwrite.paths[0].parent.glob(".*"))


def test_the_next_run_clears_an_old_shard_that_a_kill_left_aside(overwrite, tmp_path):
    overwrite.paths[0].rename(partial_path(overwrite.paths[0]).with_suffix(".old"))
    overwrite.run()
    assert read(overwrite.paths) == overwrite.new and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.parametrize("room", [True, False])
def test_an_old_shard_that_cannot_go_costs_none_of_the_others(overwrite, base, tmp_path, monkeypatch, room, jobs):
    def protect(real, *paths):
        if overwrite.paths[2] in paths:
            raise PermissionError(errno.EPERM, "not permitted")
        real(*paths)

    for name in ("unlink", "replace"):
        monkeypatch.setattr(os, name, partial(protect, getattr(os, name)))
    if not room:
        monkeypatch.setattr("layoutc.rewriter.writing._MOST_HELD_BACK", 1)
    with refused(tmp_path, overwrite.paths[2].name, "left as it was"):
        overwrite.run(jobs=jobs)


@pytest.mark.parametrize("lasting", [False, True])
def test_a_new_shard_that_cannot_take_its_name_costs_no_old_one(overwrite, tmp_path, monkeypatch, lasting):
    def replace(source, target, real=os.replace):
        if target == overwrite.paths[1] and (lasting or source.suffix == ".partial"):
            raise OSError(errno.ENOSPC, "no room for the name")
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    before = contents(tmp_path)
    with pytest.raises(LayoutcError, match=r"\.HASH\.old" if lasting else "cannot write it"):
        overwrite.run()
    assert sorted(contents(tmp_path).values()) == sorted(before.values())
    assert lasting or contents(tmp_path) == before


def set_quota(monkeypatch, folder, spare, code=errno.EDQUOT):
    """A limit that the free space does not show."""

    def used():
        return sum(path.stat().st_size for path in folder.iterdir())

    def pwrite(file, data, offset, real=os.pwrite):
        if used() + max(0, offset + len(data) - os.fstat(file).st_size) > limit:
            raise OSError(code, os.strerror(code))
        return real(file, data, offset)

    limit = used() + spare
    monkeypatch.setattr(os, "pwrite", pwrite)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_a_second_copy_that_does_not_fit_after_all(overwrite, tmp_path, monkeypatch, code):
    set_quota(monkeypatch, tmp_path, max(map(len, overwrite.new)), code)
    counts = []
    overwrite.run(progress=lambda *count: counts.append(count))
    assert read(overwrite.paths) == overwrite.new and not list(tmp_path.glob(".*"))
    assert counts == sorted(counts, key=lambda count: count[0]) and counts[-1][0] == counts[-1][1]


def test_the_old_set_stays_if_its_room_would_not_help(overwrite, tmp_path, monkeypatch):
    for path in overwrite.paths:
        path.write_text("precious")
    set_quota(monkeypatch, tmp_path, len(overwrite.new[0]))
    with refused(tmp_path, "Free some space"):
        overwrite.run()


def test_a_second_copy_is_not_tried_with_no_margin(overwrite, monkeypatch):
    disk = SimpleNamespace(total=1 << 30, free=sum(map(len, overwrite.new)))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    states = []
    overwrite.run(progress=lambda *count: states.append(read(overwrite.paths)))
    assert [overwrite.new[0], None, None] in states


def test_with_no_room_for_both_the_old_set_goes_first(overwrite, base, monkeypatch):
    leave_room_for(monkeypatch, base)
    states = list(interrupted_states(overwrite, lambda stop: overwrite.run(progress=stop)))
    assert all(state == overwrite.old or is_part_of(state, overwrite.new) for state in states)
    assert [*overwrite.new[:2], None] in states


@pytest.mark.parametrize("room", ["ample", "short", "quota"])
def test_a_damaged_input_does_not_cost_the_old_set(base, tmp_path, monkeypatch, room):
    last = rewrite(base).paths[2]
    patch(last, open_model(last).shards[2].header.data_start, b"??")
    if room == "short":
        leave_room_for(monkeypatch, base)
    elif room == "quota":
        set_quota(monkeypatch, tmp_path, base[0].stat().st_size)
    with refused(tmp_path, "damaged"):
        rewriter.restore(last, force=True)


def test_one_shard_joins_another_model_only_by_force(overwrite, tmp_path):
    overwrite.paths[1].unlink()
    with refused(tmp_path, "not of the same model", "--force"):
        overwrite.run(shard=2, force=False)
    assert "Do not run the set" in overwrite.run(shard=2).warnings[0]
    overwrite.run(shard=1)
    assert overwrite.run(shard=3).warnings == () and read(overwrite.paths) == overwrite.new


@pytest.mark.parametrize(
    ("form", "index"), [(rewritten, 0), (rewritten, 2), (rewritten_by_first_release, 1), (lambda paths: paths[0], 2)]
)
def test_a_mixed_set_is_refused(base, tuned, tmp_path, form, index):
    paths = rewrite(base).paths
    shutil.copy(open_model(form(tuned)).shards[index].path, paths[index])
    for call in (rewriter.verify, rewriter.inspect, rewriter.restore, rewrite):
        with refused(tmp_path, MIXED, paths[index].name):
            call(paths[1])


def test_the_shards_of_a_mixed_set_can_still_be_restored(base, tuned):
    originals = read(base)
    rewrite(base, replace=True)
    shutil.copy(tuned[2], base[2])
    with pytest.raises(LayoutcError, match="restore --shard"):
        rewriter.restore(base, replace=True)
    for shard in (1, 2):
        assert MIXED in rewriter.restore(base, replace=True, shard=shard).warnings[0]
    assert read(base[:2]) == originals[:2]


def test_a_set_that_the_first_release_began_is_finished(base, tmp_path):
    whole = rewrite(base, tmp_path / "whole.gguf").paths
    old = rewritten_by_first_release(base, shard=2)
    assert len(rewrite(base).written) == 2 and rewriter.verify(old, against=base).tensors == 5
    old = rewritten_by_first_release(base, force=True, target="avx2")
    assert read(rewrite(old, tmp_path / "again.gguf").paths) == read(whole)


def test_a_first_shard_with_new_metadata_still_belongs(base, tmp_path):
    rewrite(base, replace=True)
    shutil.copy(write_shards(tmp_path, keys={"tokenizer.chat_template": "corrected"})[0], base[0])
    assert rewrite(base, replace=True).written == (base[0],)


def test_resuming_a_set_samples_each_plain_shard_once(base, monkeypatch):
    rewrite(base, replace=True, shard=1)
    sampled, real = [], fingerprints.open_input
    monkeypatch.setattr(fingerprints, "open_input", lambda path: sampled.append(path) or real(path))
    rewrite(base, replace=True)
    assert sampled == list(base[1:])


def test_another_run_may_replace_a_shard_that_is_being_sampled(base, tmp_path, monkeypatch):
    whole = rewrite(base, tmp_path / "whole.gguf").paths
    real = fingerprints.open_input

    def overtaken(path):
        if path == base[2]:
            os.replace(shutil.copy(whole[2], tmp_path / "next"), path)
        return real(path)

    monkeypatch.setattr(fingerprints, "open_input", overtaken)
    rewrite(base, replace=True, shard=2)
    assert read(base[1:]) == read(whole[1:])


def test_the_fingerprints_are_as_documented(base):
    def sample(tensor):
        data = tensor.data.tobytes()
        return b"".join(part.tobytes() for part in tensor.field.parts) + data[:4096] + data[-4096:]

    each = [xxh3_128_hexdigest(b"".join(map(sample, gguf.GGUFReader(path).tensors))) for path in base]
    for shard, expected in zip(open_model(rewritten(base)).shards, each, strict=True):
        assert list(shard.header.keys)[-4:-2] == ["layoutc.fingerprint.shard", "layoutc.fingerprint.set"]
        assert shard.header.value("layoutc.fingerprint.shard") == expected
        assert shard.header.value("layoutc.fingerprint.set") == xxh3_128_hexdigest("".join(each).encode())
