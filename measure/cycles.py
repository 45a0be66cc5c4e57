"""Counts what a stretch of AArch64 code executes, and models its cycles, without Arm hardware.

qemu records each instruction between two calls of `trace_mark` (cycles.h), and llvm-mca schedules that trace on a
named core. The count is exact. The cycles are a model: every load hits the L1 cache and every branch is predicted.
"""

import functools
import hashlib
import re
import subprocess
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from layoutc.errors import LayoutcError
from layoutc.measure.results import cached_json
from layoutc.runtime.cache import scratch_dir
from layoutc.runtime.toolchain import find_tool

_METHOD = 1  # raise it when a change here alters results: it is part of their keys in the cache
_EXECUTED = re.compile(rb"^Trace [^/\n]*/([0-9a-f]+)/[^\]\n]*\] ?(trace_mark$)?", re.M)
_LISTED = re.compile(r"^ *([0-9a-f]+):\s+(.*)$", re.M)
_CALL = "b ."  # or a return
_LEAST_PIECE = 2000  # instructions
# LLVM's N1 departs from Arm's optimisation guide in three ways that matter. It dispatches three micro-operations a
# cycle for four, charges an integer one for a vector load that updates no pointer, and lets a fixed-point conversion
# cost a quarter of the plain one. Each instruction is read as one that the model has right.
_MENDED_FLAGS = {"neoverse-n1": ("-dispatch=4",)}
_READ_AS = {
    "neoverse-n1": (
        (r"^ldr\s+([bhsdq]\d+, \[\w+)(, #\w+)?\]$", r"ldur \1]"),
        (r"^([su]cvtf\s+v\S+, v\S+), #\w+$", r"\1"),
    )
}
_RANGE_GAP = 1 << 14  # closer stretches of code are disassembled in one go


@dataclass(frozen=True)
class Modelled:
    instructions: int
    mix: Mapping[str, int]  # by mnemonic, commonest first
    cycles: Mapping[str, int]  # by core


def model(binary: Path, args: Sequence[str], cores: Sequence[str], piecewise: bool = False) -> Modelled:
    """Runs a static AArch64 program. `cores` are LLVM's names; with none, instructions are only counted.

    `piecewise` is for a long trace that repeats its calls: equal stretches are scheduled once. Each starts on an idle
    core, which adds about 1%.
    """
    trace_key = ("trace", _METHOD, hashlib.sha256(binary.read_bytes()).hexdigest(), *args)
    trace = functools.cache(lambda: _trace(binary, args))
    summary = cached_json(trace_key, lambda: _summarise(trace()))

    def cycles(core: str) -> int:
        # Keyed by the trace, so that a change elsewhere in the program schedules nothing again.
        key: tuple[object, ...] = ("cycles", _METHOD, modeller(), summary["digest"], core)
        key += ("piecewise",) if piecewise else ()
        key += (*_MENDED_FLAGS.get(core, ()), *map(str, _READ_AS.get(core, ())))
        return int(cached_json(key, lambda: (_schedule_pieces if piecewise else _schedule)(trace(), core)))

    return Modelled(sum(summary["mix"].values()), summary["mix"], {core: cycles(core) for core in cores})


@functools.cache
def modeller() -> str:
    """The tool whose scheduling models give the cycles."""
    version = re.search(r"version (\S+)", _output(_tool("llvm-mca"), "--version"))
    return f"llvm-mca {version[1] if version else '(unknown version)'}"


@functools.cache
def _tool(name: str) -> str:
    path = find_tool(name)
    if path is None:
        package = "qemu-user" if name.startswith("qemu") else "LLVM 19 or later"
        raise LayoutcError(f"the Arm cycle model needs {name}, which is not on the PATH: install {package}")
    return path


def _summarise(trace: list[str]) -> dict[str, object]:
    mix = Counter(instruction.split(maxsplit=1)[0] for instruction in trace)
    return {"digest": hashlib.sha256("\n".join(trace).encode()).hexdigest(), "mix": dict(mix.most_common())}


def _trace(binary: Path, args: Sequence[str]) -> list[str]:
    addresses = _executed(binary, args)
    code: dict[int, str] = {}
    for start, last in _ranges(sorted(set(addresses))):
        span = (f"--start-address={start}", f"--stop-address={last + 4}")
        listing = _output(_tool("llvm-objdump"), "-d", "--no-show-raw-insn", "--mattr=+all", *span, str(binary))
        code |= {int(address, 16): _schedulable(text) for address, text in _LISTED.findall(listing)}
    return [code[address] for address in addresses]


def _executed(binary: Path, args: Sequence[str]) -> list[int]:
    qemu = _tool("qemu-aarch64")
    step = "-one-insn-per-tb" if "one-insn-per-tb" in _output(qemu, "-h") else "-singlestep"
    with scratch_dir() as scratch:
        log = Path(scratch, "log")
        # Without SVE, so that libc picks routines that every modelled core has.
        _output(qemu, "-cpu", "max,sve=off", step, "-d", "exec,nochain", "-D", str(log), str(binary), *args)
        steps = _EXECUTED.findall(log.read_bytes())
    marks = [index for index, (_, mark) in enumerate(steps) if mark]
    if len(marks) < 2:
        raise LayoutcError(f"{binary}: {qemu} did not log two calls of trace_mark; use qemu 7 or later")
    return [int(address, 16) for address, _ in steps[marks[0] : marks[-1]]]


def _ranges(addresses: list[int]) -> Iterator[tuple[int, int]]:
    start = last = addresses[0]
    for address in addresses:
        if address - last > _RANGE_GAP:
            yield start, last
            start = address
        last = address
    yield start, last


def _schedulable(instruction: str) -> str:
    """llvm-mca charges 100 cycles for a call, needs no real branch targets, and lacks atomics for some cores."""
    text = re.sub(r"0x[0-9a-f]+ <.*>", ".", instruction.split("//")[0]).strip()
    return _CALL if text.split()[0] in ("bl", "blr", "ret") else re.sub(r"^ldadd\s+\w+,", "ldr", text)


def _pieces(trace: Sequence[str]) -> Iterator[tuple[str, ...]]:
    start = 0
    for end, instruction in enumerate(trace):
        if instruction == _CALL and end - start >= _LEAST_PIECE:
            yield tuple(trace[start:end])
            start = end
    yield tuple(trace[start:])


def _schedule_pieces(trace: Sequence[str], core: str) -> int:
    return sum(count * _schedule(piece, core) for piece, count in Counter(_pieces(trace)).items())


def _schedule(trace: Sequence[str], core: str) -> int:
    flags = ("-mtriple=aarch64", f"-mcpu={core}", "-iterations=1", "--all-views=false", "--summary-view")
    text = "\n".join(trace)
    for pattern, replacement in _READ_AS.get(core, ()):
        text = re.sub(pattern, replacement, text, flags=re.M)
    report = _output(_tool("llvm-mca"), *flags, *_MENDED_FLAGS.get(core, ()), stdin=text)
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0])


def _output(*command: str, stdin: str = "") -> str:
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    # llvm-mca falls back on a generic core, with only a warning, if it does not know the one named.
    if done.returncode or "not a recognized processor" in done.stderr:
        reason = "\n".join(done.stderr.strip().splitlines()[:4]) or f"exit status {done.returncode}"
        raise LayoutcError(f"the Arm cycle model failed in {Path(command[0]).name}: {reason}")
    return done.stdout
