"""Times whole models with llama.cpp's own benchmark programs."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from layoutc.errors import LayoutcError

PLAIN, RUNTIME_REPACK, LAYOUTC = "plain", "runtime_repack", "layoutc"
LABELS = {PLAIN: "llama.cpp, --repack 0", RUNTIME_REPACK: "llama.cpp, repack at load", LAYOUTC: "layoutc run"}
_UNDER_LAYOUTC = (sys.executable, "-m", "layoutc", "run", "--")
_MAXRSS_PER_MIB = 1 << (20 if sys.platform == "darwin" else 10)


@dataclass(frozen=True)
class Run:
    records: list[dict[str, Any]]  # the JSON lines that the program printed
    seconds: float
    peak_mib: float


@dataclass(frozen=True)
class Contender:
    """One of the three ways to run a model."""

    case: str
    model: Path
    threads: int
    environment: Mapping[str, str] = field(default_factory=dict)

    def speeds(self, llama_bench: Path, prompt: int, generate: int) -> dict[str, float]:
        """Tokens a second in prefill and in decode, and the peak memory."""
        run = self._llama_bench(llama_bench, "-p", str(prompt), "-n", str(generate))
        try:
            prefill, decode = (float(record["avg_ts"]) for record in run.records)
        except (KeyError, ValueError, TypeError):
            raise LayoutcError(f"{llama_bench} printed no timings: give the path of llama.cpp's llama-bench") from None
        return {"prefill_tps": prefill, "decode_tps": decode, "peak_mib": run.peak_mib}

    def first_token(self, llama_bench: Path) -> float:
        """Seconds for a process that loads the model and decodes one token."""
        return self._llama_bench(llama_bench, "-p", "0", "-n", "1", "--no-warmup").seconds

    def batched(self, batched_bench: Path, widths: Sequence[int], steps: int) -> dict[int, float]:
        """Tokens a second when each step decodes several sequences, as a server does."""
        work = ["-c", "512", "-npp", "2", "-ntg", str(steps), "-npl", ",".join(map(str, widths))]
        repack = ["--no-repack"] if self.case == PLAIN else []
        run = self._run(batched_bench, *work, *repack, "--output-format", "jsonl")
        return {record["pl"]: record["speed_tg"] for record in run.records}

    def _llama_bench(self, program: Path, *work: str) -> Run:
        repack = ["--repack", "0"] if self.case == PLAIN else []
        return self._run(program, *work, *repack, "-r", "1", "-o", "jsonl")

    def _run(self, program: Path, *arguments: str) -> Run:
        prefix = _UNDER_LAYOUTC if self.case == LAYOUTC else ()
        command = [*prefix, str(program), "-m", str(self.model), "-t", str(self.threads), "-ngl", "0", *arguments]
        _forget_own_peak_memory()
        with (
            tempfile.TemporaryFile("w+", errors="replace") as out,
            tempfile.TemporaryFile("w+", errors="replace") as err,
        ):
            start = time.perf_counter()
            with subprocess.Popen(command, stdout=out, stderr=err, env={**os.environ, **self.environment}) as process:
                _, status, usage = os.wait4(process.pid, 0)
                process.returncode = os.waitstatus_to_exitcode(status)
            elapsed = time.perf_counter() - start
            out.seek(0)
            err.seek(0)
            if process.returncode:
                said = "\n".join(err.read().strip().splitlines()[-5:]) or f"exit status {process.returncode}"
                raise LayoutcError(f"{program} failed on {self.model} ({LABELS[self.case]}):\n{said}")
            records = [json.loads(line) for line in out if line.startswith('{"')]
        return Run(records, elapsed, usage.ru_maxrss / _MAXRSS_PER_MIB)


def cases(llama_bench: Path) -> tuple[str, ...]:
    """Older builds of llama-bench cannot switch repacking off."""
    usage = subprocess.run([llama_bench, "--help"], capture_output=True, check=False).stdout
    return (PLAIN, RUNTIME_REPACK, LAYOUTC) if b"--repack" in usage else (RUNTIME_REPACK, LAYOUTC)


def _forget_own_peak_memory() -> None:
    """Linux starts a child's peak memory at its parent's."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
