"""Times whole models with llama.cpp's own benchmark programs."""

import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from layoutc.errors import LayoutcError
from layoutc.measure.metered import run_metered

PLAIN, RUNTIME_REPACK, NO_FLASH, LAYOUTC = "plain", "runtime_repack", "no_flash_attention", "layoutc"
LABELS = {
    PLAIN: "llama.cpp, --repack 0",
    RUNTIME_REPACK: "llama.cpp, repack at load",
    NO_FLASH: "llama.cpp, -fa off",
    LAYOUTC: "layoutc run",
}
ALL_IN_ONE = "llama"  # the program that holds every tool as a subcommand
_SETTINGS = {PLAIN: ("--repack", "0"), NO_FLASH: ("-fa", "0")}
_NO_DEBUGGER = {"GGML_NO_BACKTRACE": "1"}  # else ggml starts gdb when it aborts, whose output buries the cause
_OVERRIDES = ("LLAMA_ARG_", "LLAMA_API_KEY")  # variables that stand for options
_UNDER_LAYOUTC = (sys.executable, "-m", "layoutc", "run", "--")
_TRIES = 4
# Each way in which llama-perplexity ends: with divergences, with a perplexity or none, or with too little text.
_PERPLEXITY_ENDS = "Same top p *:|Final estimate|negative standard deviation|tokenizes to only"


@dataclass(frozen=True)
class Run:
    records: list[dict[str, Any]]  # the JSON lines that the program printed
    seconds: float
    peak_mib: float
    output: str  # on both streams


@dataclass
class Contender:
    """One of the ways to run a model."""

    case: str
    model: Path
    threads: int
    environment: Mapping[str, str] = field(default_factory=dict)
    options: Sequence[str] = ()  # for llama-bench
    _has_kernels: bool = field(default=False, init=False)

    def speeds(self, llama_bench: Path, prompt: int, generate: int, depth: int = 0) -> dict[str, float]:
        """Tokens a second in prefill and in decode, and the peak memory."""
        self._build_kernels(llama_bench)
        at_depth = ["-d", str(depth)] if depth else []
        run = self._llama_bench(llama_bench, "-p", str(prompt), "-n", str(generate), *at_depth)
        try:
            prefill, decode = (float(record["avg_ts"]) for record in run.records)
        except (KeyError, ValueError, TypeError):
            raise LayoutcError(f"{llama_bench} printed no timings: give the path of llama.cpp's llama-bench") from None
        return {"prefill_tps": prefill, "decode_tps": decode, "peak_mib": run.peak_mib}

    def first_token(self, llama_bench: Path) -> float:
        """Seconds for a process that loads the model and decodes one token."""
        self._build_kernels(llama_bench)
        return self._llama_bench(llama_bench, "-p", "0", "-n", "1", "--no-warmup").seconds

    def try_out(self, llama_bench: Path) -> Run:
        """One token, which also brings the file into the page cache."""
        run = self._llama_bench(llama_bench, "-p", "0", "-n", "1")
        self._has_kernels = True
        return run

    def perplexity(self, program: Path, *work: str) -> str:
        return self._run_until(_PERPLEXITY_ENDS, program, "perplexity", *work, *self._repacking).output

    def batched(self, batched_bench: Path, widths: Sequence[int], steps: int) -> dict[int, float]:
        """Tokens a second when each step decodes several sequences, as a server does."""
        work = ["-c", "512", "-npp", "2", "-ntg", str(steps), "-npl", ",".join(map(str, widths))]
        last = f'"pl": {widths[-1]},'
        run = self._run_until(last, batched_bench, "batched-bench", *work, *self._repacking, "--output-format", "jsonl")
        return {record["pl"]: record["speed_tg"] for record in run.records}

    @property
    def _repacking(self) -> list[str]:
        """As all programs but llama-bench spell it."""
        return ["--no-repack"] if self.case == PLAIN else []

    def _build_kernels(self, llama_bench: Path) -> None:
        """A first run may start the compiler, whose time and memory would count as the model's."""
        if self.case == LAYOUTC and not self._has_kernels:
            self.try_out(llama_bench)

    def _llama_bench(self, program: Path, *work: str) -> Run:
        return self._run(
            program, "bench", *work, *_SETTINGS.get(self.case, ()), *self.options, "-r", "1", "-o", "jsonl"
        )

    @property
    def server_options(self) -> list[str]:
        return [*self.options, *self._repacking]

    @property
    def whole_environment(self) -> dict[str, str]:
        neutral = {name: value for name, value in os.environ.items() if not name.startswith(_OVERRIDES)}
        return {**neutral, **_NO_DEBUGGER, **self.environment}

    def command(self, program: Path, tool: str, *arguments: str) -> list[str]:
        words = [*(_UNDER_LAYOUTC if self.case == LAYOUTC else ()), *_words(program, tool)]
        # With -ngl 0 a GPU still takes work, and the bridge refuses it. Builds without -dev have nothing better.
        cpu_only = ("-dev", "none") if b"--device" in _usage(program, tool) else ("-ngl", "0")
        return [*words, "-m", str(self.model), "-t", str(self.threads), *cpu_only, *arguments]

    def _run_until(self, last_line: str, program: Path, tool: str, *arguments: str) -> Run:
        """All but llama-bench print from a thread that they do not wait for, so a busy machine can lose their end."""
        for _ in range(_TRIES):
            run = self._run(program, tool, *arguments)
            if re.search(last_line, run.output):
                break
        return run

    def _run(self, program: Path, tool: str, *arguments: str) -> Run:
        done = run_metered(self.command(program, tool, *arguments), self.whole_environment)
        if done.status:
            said = "\n".join(done.stderr.strip().splitlines()[-5:]) or f"exit status {done.status}"
            raise LayoutcError(f"{program} failed on {self.model} ({LABELS[self.case]}):\n{said}")
        records = [json.loads(line) for line in done.stdout.split("\n") if line.startswith('{"')]
        return Run(records, done.seconds, done.peak_mib, done.stdout + done.stderr)


def can_switch_repacking(llama_bench: Path) -> bool:
    """Older builds cannot."""
    return b"--repack" in _usage(llama_bench, "bench")


def version_of(program: Path, tool: str) -> str:
    done = subprocess.run([*_words(program, tool), "--version"], capture_output=True, text=True, errors="replace")
    found = re.search(r"version: (.*)", done.stdout + done.stderr)
    return found[1] if found else "unknown"


def _words(program: Path, tool: str) -> list[str]:
    return [str(program), tool] if program.name == ALL_IN_ONE else [str(program)]


@functools.cache
def _usage(program: Path, tool: str) -> bytes:
    return subprocess.run([*_words(program, tool), "--help"], env=os.environ, capture_output=True, check=False).stdout
