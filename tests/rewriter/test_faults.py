"""Whatever goes wrong, the input is unharmed and no partial file bears the output's name."""

import errno
import fcntl
import itertools
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
from types import SimpleNamespace

import pytest

from layoutc import rewriter
from layoutc.errors import LayoutcError
from tests.support.gguf_files import weight, write_gguf, write_shards
from tests.support.rewriting import contents, partial_path, patch, refused, rewrite, rewritten


@pytest.fixture
def model(tmp_path):
    path = write_gguf(tmp_path / "m.gguf")
    rewritten(path).unlink()  # builds the repackers now, so that a fault meets only the rewriter
    return path


def failing(code):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    return fail


def once(action):
    """A progress callback that acts in the middle of the work."""
    calls = itertools.count()
    return lambda done, total: next(calls) == 3 and action()


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO])
@pytest.mark.parametrize("call", ["pwrite", "fsync", "dup", "replace"])
def test_a_failing_disk(model, tmp_path, monkeypatch, call, code, replace):
    monkeypatch.setattr(os, call, failing(code))
    with refused(tmp_path, ".gguf: cannot write it", os.strerror(code)):
        rewrite(model, replace=replace)


def test_an_error_that_only_close_reports(model, tmp_path, monkeypatch):
    real = os.close

    def close(descriptor):
        writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_RDWR
        real(descriptor)
        if writable:
            failing(errno.ENOSPC)()

    monkeypatch.setattr(os, "close", close)
    with refused(tmp_path, "No space left"):
        rewrite(model)


def test_a_read_error_names_the_input(model, tmp_path, monkeypatch):
    with refused(tmp_path, "m.gguf: cannot read it"):
        rewrite(model, progress=once(lambda: monkeypatch.setattr(os, "preadv", failing(errno.EIO))))


def test_short_reads_and_writes(model, tmp_path, monkeypatch):
    expected = rewritten(model, tmp_path / "expected").read_bytes()
    pwrite, preadv = os.pwrite, os.preadv
    monkeypatch.setattr(os, "pwrite", lambda file, data, offset: pwrite(file, data[:100], offset))
    monkeypatch.setattr(os, "preadv", lambda file, buffers, offset: preadv(file, [buffers[0][:100]], offset))
    assert rewritten(model).read_bytes() == expected


def test_space_is_checked_first_and_again_for_each_shard(tmp_path, monkeypatch):
    groups = [[weight(role, shape=(256, 1024))] for role in ("attn_q", "attn_k", "attn_v")]
    shards = write_shards(tmp_path, groups)
    disk = SimpleNamespace(total=1 << 30, free=shards[0].stat().st_size * 3 // 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    monkeypatch.setattr("layoutc.rewriter.jobs.usable_cpus", lambda: 2)
    for options in ({}, {"replace": True, "jobs": 2}):
        with refused(tmp_path, "not enough disk space"):
            rewrite(shards, **options)
    with pytest.raises(LayoutcError, match=r"00002-of-00003\.gguf: not enough disk space"):
        rewrite(shards, replace=True, progress=once(lambda: setattr(disk, "free", 0)))
    assert rewriter.verify(shards).unchecked == tuple(shards[1:])


def test_jobs_that_cannot_run_need_no_space(tmp_path, monkeypatch):
    shards = write_shards(tmp_path, [[weight(role, shape=(256, 1024))] for role in ("attn_q", "attn_k", "attn_v")])
    disk = SimpleNamespace(total=1 << 30, free=shards[0].stat().st_size * 3 // 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    monkeypatch.setattr("layoutc.rewriter.jobs.usable_cpus", lambda: 1)
    assert len(rewrite(shards, replace=True, jobs=3).written) == 3


def test_a_refusal_for_space_gives_the_shortfall(model, tmp_path, monkeypatch):
    disk = SimpleNamespace(total=1 << 30, free=rewritten(model, tmp_path / "out").stat().st_size - 7)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    with refused(tmp_path, ", 7 B more than is free"):
        rewrite(model)


def test_replace_keeps_the_original_if_the_disk_garbles_a_write(model, tmp_path, monkeypatch):
    real = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: real(file, bytes(28) if len(data) == 28 else data, at))
    with refused(tmp_path, "did not read back"):
        rewrite(model, replace=True)


def test_the_data_is_flushed_before_the_rename_and_the_folder_after(model, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda file: events.append(stat.S_IFMT(os.fstat(file).st_mode)) or fsync(file))
    monkeypatch.setattr(os, "replace", lambda *paths: events.append("rename") or replace(*paths))
    rewrite(model)
    assert events == [stat.S_IFREG, "rename", stat.S_IFDIR]


def test_modes(model):
    model.chmod(0o400)
    assert stat.S_IMODE(rewritten(model).stat().st_mode) == 0o600
    assert stat.S_IMODE(rewritten(model, replace=True).stat().st_mode) == 0o400


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("change", ["write", "shrink", "grow", "swap", "delete"])
def test_an_input_that_changes(model, tmp_path, change, replace):
    def act():
        before = model.stat()
        if change == "write":
            patch(model, 5000, b"new")
            os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns + 1))
        elif change == "swap":
            shutil.copy2(model, tmp_path / "copy")
            os.replace(tmp_path / "copy", model)
        elif change == "delete":
            model.unlink()
        else:
            os.truncate(model, before.st_size + (1 if change == "grow" else -9000))
        left.update({model: model.read_bytes()} if model.exists() else {})

    left = {}
    with pytest.raises(LayoutcError, match="changed while it was being read"):
        rewrite(model, replace=replace, progress=once(act))
    assert contents(tmp_path) == left


@pytest.mark.parametrize("replace", [False, True])
def test_two_runs_at_once(model, replace):
    def second_run():
        with pytest.raises(LayoutcError, match="another layoutc is writing") as caught:
            rewrite(model, replace=replace, force=True, target="portable")
        seen.append(caught)

    seen = []
    assert rewriter.verify(rewritten(model, replace=replace, progress=once(second_run))).tensors == 5
    assert seen


def test_two_runs_at_once_where_there_are_no_locks(model, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    with pytest.raises(LayoutcError, match="another layoutc is writing"):
        rewrite(model, force=True, progress=once(lambda: rewrite(model)))
    assert rewriter.verify(tmp_path / "m.layoutc.gguf", against=model).tensors == 5


def test_a_file_that_appears_under_the_name_is_kept(model, tmp_path):
    output = tmp_path / "out"
    with pytest.raises(LayoutcError, match="already exists"):
        rewrite(model, output, progress=once(lambda: output.write_text("precious")))
    assert output.read_text() == "precious"


def test_outputs_that_are_refused(model, tmp_path):
    (tmp_path / "soft").symlink_to(model)
    (tmp_path / "folder").symlink_to(tmp_path)
    os.link(model, tmp_path / "hard")
    os.mkfifo(tmp_path / "pipe")
    for output in ("m.gguf", "soft", "hard", "folder/m.gguf"):
        with refused(tmp_path, "same file as the input"):
            rewrite(model, tmp_path / output, force=True)
    for output, words in (("pipe", "not a regular file"), ("missing/out", "does not exist"), ("new/", "not exist")):
        with refused(tmp_path, words):
            rewrite(model, f"{tmp_path}/{output}", force=True)
    for name, words in (("soft", "symbolic link"), ("hard", "hard links"), ("pipe", "a pipe"), ("folder", "a folder")):
        with refused(tmp_path, words):
            rewrite(tmp_path / name, replace=True)


def test_force_replaces_a_link_and_not_what_it_points_to(model, tmp_path):
    precious, output = tmp_path / "precious", tmp_path / "out"
    precious.write_text("precious")
    output.symlink_to(precious)
    with refused(tmp_path, "already exists", "--force"):
        rewrite(model, output)
    os.link(precious, partial_path(output))
    assert rewriter.verify(rewritten(model, output, force=True)).tensors == 5
    assert precious.read_text() == "precious"


def test_an_ollama_blob_is_read_and_its_store_left_alone(tmp_path, monkeypatch):
    store = tmp_path / "models/blobs"
    store.mkdir(parents=True)
    blob = write_gguf(store / f"sha256-{'ab' * 32}")
    blob.chmod(0o444)
    monkeypatch.chdir(store)
    for options in ({}, {"output": store / "out.gguf"}, {"replace": True}):
        with refused(tmp_path, "Ollama"):
            rewrite(blob, **options)
    monkeypatch.chdir(tmp_path)
    result = rewrite(blob)
    assert result.paths[0].resolve().parent == tmp_path and "Ollama cannot load" in result.warnings[0]
    assert list(store.iterdir()) == [blob]


def run_until_killed(point, action):
    """In a child that dies at its `point`th call on a file. Gives whether it did."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return bool(status)
    calls = itertools.count()

    def deadly(real):
        return lambda *args: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == point else real(*args)

    try:
        for name in ("open", "pwrite", "fsync", "replace", "close"):
            setattr(os, name, deadly(getattr(os, name)))
        action()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("mode", ["copy", "replace", "restore"])
def test_sigkill_at_seeded_points(tmp_path, mode):
    shards = write_shards(tmp_path)
    if mode == "restore":
        rewrite(shards, replace=True)

    def action():
        return rewriter.restore(shards, replace=True) if mode == "restore" else rewrite(shards, replace=mode != "copy")

    before = contents(tmp_path)
    outputs = action().paths
    after = contents(tmp_path)
    rng, point, partials = random.Random(mode), 0, 0
    for kills in itertools.count():
        for path in outputs:
            path.unlink()
        for path, data in before.items():
            path.write_bytes(data)
        if not run_until_killed(point, action):
            break
        left = contents(tmp_path)
        partials += sum(left.pop(partial_path(path), None) is not None for path in outputs)
        assert before.keys() <= left.keys()
        assert all(data in (before.get(path), after[path]) for path, data in left.items()), kills
        action()
        assert contents(tmp_path) == after  # the rerun finished the set, and cleared what the kill left
        point += rng.randint(1, 3)
    assert kills > 20 and partials > 10


def test_leftovers_go_even_if_their_shard_is_skipped(model):
    partial_path(model).write_text("from a killed rewrite --replace")
    assert rewriter.restore(model, replace=True).written == ()
    assert not partial_path(model).exists()


STALL_AT_THE_FLUSH = """
import signal
from layoutc.cli.main import main
from layoutc.rewriter.jobs import Jobs
from layoutc.rewriter.output import Output
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
started = []
Jobs.__init__ = (lambda real: lambda self, *args: started.append(self) or real(self, *args))(Jobs.__init__)
def stall(output):
    print(flush=True)
    started[0]._stop.wait(60)
Output.flush = stall
main()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_nothing_behind(model, tmp_path, number):
    command = [sys.executable, "-c", STALL_AT_THE_FLUSH, "rewrite", model]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        assert partial_path(tmp_path / "m.layoutc.gguf").exists()
        process.send_signal(number)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode > 0 and list(tmp_path.iterdir()) == [model]


@pytest.mark.slow
def test_memory_does_not_grow_with_a_tensor(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", [weight("attn_q", shape=(1 << 14, 40 << 10))], sparse=True)
    assert path.stat().st_size > 300 << 20
    script = (
        "import sys; from layoutc import rewriter; rewriter.rewrite(sys.argv[1], replace=True);"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    peak_kib = int(subprocess.check_output([sys.executable, "-c", script, path]))
    path.unlink()
    assert peak_kib < 150 << 10
