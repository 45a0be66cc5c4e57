"""Readies the process for any command, whatever state its parent left it in."""

import io
import os
import sys
from contextlib import suppress
from typing import Any


class _Lossy(io.FileIO):
    """Progress that nobody can read is no reason to stop the work."""

    def write(self, data: Any, /) -> int:
        with suppress(OSError):
            if written := super().write(data):
                return written
        return len(data)


def prepare() -> None:
    _fill_closed_streams()
    if sys.stderr is sys.__stderr__:
        encoding = getattr(sys.stderr, "encoding", "utf-8")
        buffer = io.BufferedWriter(_Lossy(2, "w", closefd=False))
        sys.stderr = io.TextIOWrapper(buffer, encoding, "backslashreplace", line_buffering=True)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may hold letters that the locale lacks
    # numpy's BLAS, which layoutc has no use for, starts a thread for each of the machine's CPUs at import, and
    # interrupts the process if one is refused. os.environ stays as it is, for the llama.cpp that we may start.
    os.putenv("OPENBLAS_NUM_THREADS", "1")


def drop_unwritten_output() -> None:
    """Else Python would try again as it exits, and print that error too."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _fill_closed_streams() -> None:
    """Else the next file to be opened, perhaps the output, gets that number, and every message with it."""
    for descriptor in (0, 1, 2):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # takes the lowest free number
