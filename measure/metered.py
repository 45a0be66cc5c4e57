"""Runs a program, and measures its time and its peak memory.

A child's peak starts at the size of its parent, so a bare Python stands in between: this file, run as a script.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_MAXRSS_PER_MIB = 1 << (20 if sys.platform == "darwin" else 10)


class Metered(NamedTuple):
    status: int
    stdout: str
    stderr: str
    seconds: float = 0
    peak_mib: float = 0  # of the program, or of the largest one that it started


def run_metered(command: Sequence[str | os.PathLike[str]], environment: Mapping[str, str] = os.environ) -> Metered:
    parent = [sys.executable, "-I", "-S", __file__, *command]
    done = subprocess.run(parent, env=environment, capture_output=True, text=True, errors="replace")
    return Metered(done.returncode, "", done.stderr) if done.returncode else Metered(*json.loads(done.stdout))


def _measure(command: Sequence[str]) -> Metered:
    import resource

    start = time.perf_counter()
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        return Metered(1, "", f"it cannot be started: {error.strerror}")
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return Metered(done.returncode, done.stdout, done.stderr, seconds, peak / _MAXRSS_PER_MIB)


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1:])))
