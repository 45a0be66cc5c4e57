"""The rewriter makes do with the threads and the CPUs that it is given."""

import itertools
import sys
import threading

import pytest
from click.testing import CliRunner

from layoutc import rewriter
from layoutc.cli.progress import showing_progress
from layoutc.cli.rewrite import command
from layoutc.report import api
from layoutc.rewriter import jobs, transfer
from tests.support.gguf_files import write_shards
from tests.support.rewriting import contents, rewrite


def allow_threads(monkeypatch, allowed):
    """`allowed` is asked with the number of each start. Gives a list of how many threads ran after each."""
    numbers, real, running = itertools.count(), threading.Thread.start, []
    others = threading.active_count()

    def start(thread):
        if not allowed(next(numbers)):
            raise RuntimeError("can't start new thread")
        real(thread)
        running.append(threading.active_count() - others)

    monkeypatch.setattr(threading.Thread, "start", start)
    return running


@pytest.mark.parametrize("allowed", [lambda n: False, lambda n: n < 1, lambda n: n < 3, lambda n: n % 2])
def test_threads_that_cannot_start(tmp_path, monkeypatch, allowed):
    shards = write_shards(tmp_path)
    expected, before = rewrite(shards).paths, contents(tmp_path)
    allow_threads(monkeypatch, allowed)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with showing_progress("Rewriting") as progress:
        rewrite(shards, replace=True, jobs=3, progress=progress)
    assert [path.read_bytes() for path in shards] == [before[path] for path in expected]
    assert rewriter.verify(shards, jobs=3).tensors == 5
    rewriter.restore(shards, replace=True, jobs=3)
    assert contents(tmp_path) == before


def test_an_interrupt_with_no_threads_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    shards = write_shards(tmp_path)
    allow_threads(monkeypatch, lambda number: False)
    with pytest.raises(KeyboardInterrupt):
        rewrite(shards, progress=interrupt)
    assert sorted(tmp_path.iterdir()) == shards


def test_a_report_that_gets_no_thread_is_not_a_failed_rewrite(tmp_path, monkeypatch):
    allow_threads(monkeypatch, lambda number: False)
    monkeypatch.setattr(api, "after_rewrite", lambda *args: threading.Thread().start())
    result = CliRunner().invoke(command, [str(write_shards(tmp_path)[0])], catch_exceptions=False)
    assert result.exit_code == 0 and result.stdout.startswith("Wrote") and "no gain report" in result.stderr


def test_a_container_with_one_cpu_gets_one_job_and_one_worker(tmp_path, monkeypatch):
    for module in (jobs, transfer):
        monkeypatch.setattr(module, "usable_cpus", lambda: 1)
    running = allow_threads(monkeypatch, lambda number: True)
    rewrite(write_shards(tmp_path), jobs=3)
    assert max(running) == 2
