"""Commands in a process that is short of threads, of memory or of its standard streams."""

import os
import resource
import subprocess
import sys
import threading

import pytest

from layoutc.cli.main import COMMANDS
from layoutc.errors import LayoutcError
from layoutc.measure.timing import together
from layoutc.runtime.threads import in_parallel

COMPILE = ("compile", "q4k_x4.layout", "--target", "portable", "--no-check")


def in_shell(tmp_path, redirection, *args):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", sys.executable, "-m", "layoutc", *args]
    return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)


def after(tmp_path, code, *args):
    """The command, in a Python that has run `code` first."""
    script = f"{code}\nfrom layoutc.cli.main import main\nmain()"
    return subprocess.run([sys.executable, "-c", script, *args], cwd=tmp_path, capture_output=True, text=True)


def without_threads():
    """A thread's stack is as large as the first limit, which the second cannot hold."""
    resource.setrlimit(resource.RLIMIT_STACK, (64 << 30, resource.getrlimit(resource.RLIMIT_STACK)[1]))
    resource.setrlimit(resource.RLIMIT_AS, (32 << 30, 32 << 30))


@pytest.mark.slow
@pytest.mark.parametrize(
    "args",
    [
        ("report", "smollm2-135m", "--remeasure"),
        ("bench", "Q8_0"),
        ("tune", "Q8_0", "--keep-layout", "--target", "portable"),
    ],
    ids=lambda args: args[0],
)
def test_a_thread_that_cannot_start_is_named(cli, tmp_path, args):
    said = cli(*args, status=1, preexec_fn=without_threads).stderr
    assert said.splitlines()[-1].startswith("layoutc: the system would not start another thread")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("args", [COMPILE, ("bridge", "--target", "portable", "--source", "out")], ids=lambda a: a[0])
def test_a_build_makes_do_with_no_thread(cli, tmp_path, args):
    cli(*args, preexec_fn=without_threads)
    assert list(tmp_path.rglob("*.c"))


def test_an_interrupt_stops_a_build_that_has_no_thread(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    def build(item):
        begun.append(item)
        raise KeyboardInterrupt

    begun = []
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(KeyboardInterrupt):
        list(in_parallel(build, [1, 2]))
    assert begun == [1]


def test_a_command_that_needs_no_thread_starts_none(cli):
    result = cli("report", "smollm2-135m", "--device", "rpi5", preexec_fn=without_threads)
    assert "tokens/s" in result.stdout and not result.stderr


def test_threads_that_did_start_do_not_wait_for_one_that_did_not(monkeypatch):
    start, granted, calls = threading.Thread.start, iter([True, True]), []

    def start_two(thread):
        if not next(granted, False):
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_two)
    with pytest.raises(LayoutcError, match="another thread"):
        together([lambda: calls.append(1)] * 3, 0)
    assert not calls


def test_the_program_that_is_run_keeps_its_own_blas_threads(cli, monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    assert cli("run", "--", "sh", "-c", "echo ${OPENBLAS_NUM_THREADS-unset}").stdout == "unset\n"


@pytest.mark.parametrize("greed", ["bytearray(1 << 60)", "numpy.empty(1 << 60, 'u1')", "mmap.mmap(-1, 1 << 60)"])
def test_too_little_memory_is_named(tmp_path, greed):
    code = f"import mmap, numpy, layoutc.runtime.sources as s; s.read_layouts = lambda path: {greed}"
    result = after(tmp_path, code, *COMPILE)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert result.stderr.startswith("layoutc: out of memory")


def test_a_bug_keeps_its_traceback(tmp_path):
    code = "import layoutc.runtime.sources as s\ndef fail(path): raise RuntimeError('bug')\ns.read_layouts = fail"
    assert "Traceback" in after(tmp_path, code, *COMPILE).stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_with_stderr_closed_bad_usage_is_still_status_2(tmp_path, name):
    result = in_shell(tmp_path, "2>&-", name, "--no-such-option")
    assert (result.returncode, result.stdout) == (2, "")


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full", "2</dev/null", "<&- >&- 2>&-"])
def test_the_work_is_done_though_nobody_reads_its_progress(tmp_path, redirection):
    assert in_shell(tmp_path, redirection, *COMPILE).returncode == 0
    assert (tmp_path / "generated/portable/q4k_x4.c").exists()
    assert in_shell(tmp_path, redirection, "compile", "absent.layout").returncode == 1


def test_bridge_shows_its_progress_to_a_closed_stderr(tmp_path):
    assert in_shell(tmp_path, "2>&-", "bridge", "--target", "portable", "--source", "out").returncode == 0


def test_no_file_takes_the_number_of_a_closed_stream(tmp_path):
    result = in_shell(tmp_path, "<&- 2>&-", "run", "--", "readlink", "/proc/self/fd/0", "/proc/self/fd/2")
    assert result.stdout.split() == [os.devnull] * 2


def test_results_that_cannot_be_written_are_one_error(tmp_path):
    result = in_shell(tmp_path, ">/dev/full", "devices")
    assert (result.returncode, result.stderr) == (1, "layoutc: [Errno 28] No space left on device\n")


def test_a_letter_that_the_locale_lacks_is_spelt_out(cli, tmp_path):
    (tmp_path / "board.toml").write_text('like = "rpi5"\ntitle = "\u677f"', "utf-8")
    assert "\\u677f" in cli("devices", "board.toml", env={"PYTHONIOENCODING": "latin-1"}).stdout


def test_the_help_describes_every_command_in_full(cli):
    commands = cli("--help").stdout.partition("Commands:\n")[2].splitlines()
    assert len(commands) == len(COMMANDS) and not any(line.endswith("...") for line in commands)
