"""Runs generated kernels for any target on any host: natively, under qemu, or through SIMDe.

    with Machine(layout, "neon-i8mm", compiler="gcc") as machine:
        y = machine.matmul(machine.pack(blocks), x)

Every call runs in a child process (harness.c), with inputs read-only and every buffer between unmapped pages.
tests/support/kernel_checks.py compares a machine with the reference.
"""

import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from collections import namedtuple
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from layoutc.compiler.reference import planes_of
from layoutc.compiler.targets import EXTENSIONS, FLOAT_TARGETS, target_named
from layoutc.runtime.building import C_FLAGS, kernel_text
from layoutc.runtime.cache import cached
from layoutc.runtime.hardware.cpu import host_architecture, runnable_float_targets, runnable_targets, why_not_runnable
from layoutc.runtime.toolchain import CompileError, find_compiler, find_program, working_compilers
from tests.support.folders import DEV_CACHE, INSTALLED, ROOT
from tests.support.needs import require

# The oldest core that has each target's instructions, so that a newer instruction is a crash.
QEMU_CPUS = {"neon": "cortex-a72", "neon-dotprod": "cortex-a76", "neon-i8mm": "max,sve=off"}
QEMU_CPUS["neon-bf16"] = QEMU_CPUS["neon-i8mm"]
STRICT = ("-Wall", "-Wextra", "-Werror")
SANITIZE = ("-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
SIMDE = ("-O0", "-Wno-psabi", "-lm")  # with clang: any other way takes far longer to build than to run
KERNEL_H = ROOT / "compiler/kernel.h"

_SIMPLE = ("pack", "unpack", "act_size", "quantize", "matmul")
_FUNCTIONS = (*_SIMPLE, *(f"wide_{name}" for name in _SIMPLE), "dequantize_row", "facts", "round_scales")
_FUNCTIONS += ("matmul_as",)
_NUMBER, _INPUT, _OUTPUT = range(3)
Facts = namedtuple("Facts", "abi tile_rows block_size block_bytes token_group row_step token_step act_format")


class Activations(np.ndarray):
    """Bytes that must be aligned to 64."""


@cache
def compiler_named(family, architecture=None):
    """The installed "clang", "gcc" or "zig" for an architecture. "host" is the one that layoutc picks here."""
    if family == "host" and not architecture:
        return find_compiler()
    require("toolchains")
    architecture = architecture or host_architecture()
    found = next((each for each in working_compilers(architecture) if family in Path(each.command[0]).name), None)
    assert found, f"the tests need {family} for {architecture}"
    return found


def emulator(cpu, root=None):
    """The words that run an AArch64 program as that core."""
    require("qemu")
    assert shutil.which("qemu-aarch64"), "the tests need qemu-user"
    return ["qemu-aarch64", "-cpu", cpu, *([] if host_architecture() == "aarch64" else ["-L", root or _arm_root()])]


@cache
def _arm_root():
    libc = compiler_named("gcc", "aarch64").run(["-print-file-name=libc.so.6"]).strip()
    return str(Path(libc).resolve().parents[1])


def arm_python(cpu, script):
    """What a script prints in an arm64 Python on that core. It compiles with this host's compiler for AArch64."""
    environment = {**os.environ, "CC": str(compiler_named("gcc", "aarch64"))}
    command = [*emulator(cpu), sys.executable]
    if host_architecture() != "aarch64":
        root = DEV_CACHE / "arm64-python"
        assert (root / "ready").exists(), "the tests need scripts/setup_arm64_python.sh to have run"
        environment["PYTHONPATH"] = os.pathsep.join(map(str, (root / "site", INSTALLED.parent)))
        command = [*emulator(cpu, root), root / "usr/bin/python3"]
    result = subprocess.run([*command, "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def llvm(tool, *args):
    """The output of one of LLVM's binary tools, which read code for any architecture."""
    require("toolchains")
    program = find_program(f"llvm-{tool}")
    assert program, f"the tests need llvm-{tool}"
    return subprocess.run([program, *args], check=True, capture_output=True, text=True).stdout


def instructions(library):
    """The mnemonics in its disassembly."""
    return set(re.findall(r"^ *[0-9a-f]+:\s+(\w+)", llvm("objdump", "-d", "--no-show-raw-insn", library), re.M))


def compile_c(source, compiler, flags, suffix):
    """Cached by content, so that a change to the generator rebuilds only what it changes."""

    def build(path):
        file = path.with_name("test.c")
        file.write_text(source)
        compiler.run([file, *flags, "-o", path])

    return cached(("test", source, compiler.identity, tuple(map(str, flags))), suffix, build)


@cache
def _has_simde():
    """Ubuntu 24.04's is too old."""
    with suppress(CompileError):
        return bool(compiler_named("clang").run(["-M", "-xc", "-include", "simde/x86/f16c.h", os.devnull]))
    return False


class Way:
    """How this host builds and runs a target's C. `cpu` forces qemu with that core, and `simde` forces SIMDe."""

    def __init__(self, target, compiler="clang", *, flags=(), cpu=None, simde=False, attention=False):
        runnable = runnable_float_targets() if attention else runnable_targets()
        runnable += tuple(name for name in EXTENSIONS if not why_not_runnable(name))
        self._foreign = target not in runnable
        cpu = cpu or (QEMU_CPUS.get(target) if self._foreign else None)
        encoding = "avx512-vnni" if target == "avx-vnni" and self._foreign else target
        self._simde = simde or (encoding not in runnable and not cpu)
        if self._simde and not _has_simde():
            pytest.skip("emulating x86 takes SIMDe 0.7.4 or later: put its simde folder in /usr/local/include")
        record = FLOAT_TARGETS[encoding] if attention else target_named(encoding)
        self.compiler = compiler_named("clang" if self._simde else compiler, "aarch64" if cpu else None)
        self.flags = SIMDE if self._simde else (*STRICT, *record.flags, *flags)
        self.emulator = emulator(cpu) if cpu else []

    def source(self, text):
        if self._foreign or self._simde:
            text = text.replace("_avx_epi32(", "_epi32(")  # AVX-VNNI's instructions, in their AVX-512 VL encoding
        return (Path(__file__).with_name("simde_gaps.h").read_text() if self._simde else "") + text


class Machine:
    """One layout on one target. `options` choose the Way, whose `flags` tune a real build."""

    def __init__(self, layout, target, compiler="clang", *, schedule=None, fast=False, sanitize=False, **options):
        self.layout, self.target = layout, target
        way = Way(target, compiler, **options)
        checks = SANITIZE if sanitize else ()
        self.text = kernel_text(layout, target, schedule, fast)
        flags = [*C_FLAGS, "-shared", *way.flags, *checks]
        self.library = compile_c(way.source(self.text.source), way.compiler, flags, ".so")
        driver = Path(__file__).with_suffix(".c").read_text().replace('#include "kernel.h"', KERNEL_H.read_text())
        program = compile_c(driver, way.compiler, ["-O1", "-ldl", *checks, *(["-DPOISON"] if sanitize else [])], ".exe")
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 (closed by __exit__)
        self._process = subprocess.Popen(
            [*way.emulator, program, self.library, layout.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            cwd=tempfile.gettempdir(),  # where qemu may leave a core file
            env={**os.environ, "ASAN_OPTIONS": "detect_leaks=0"},
        )
        self.at_end = True  # buffers touch the guard after them; else they are misaligned, near the one before
        self.facts = Facts(*struct.unpack("<i28x6iQ", self.call("facts", np.zeros(64, np.uint8))))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()
        self._stderr.close()

    def call(self, function, *args):
        """The C function with its own arguments. If the first is an array, gives what it holds afterwards."""
        request = [struct.pack("<3q", _FUNCTIONS.index(function), self.at_end, len(args))]
        for position, arg in enumerate(args):
            if isinstance(arg, np.ndarray):
                alignment = 64 if isinstance(arg, Activations) else arg.itemsize
                request += [struct.pack("<3q", _INPUT if position else _OUTPUT, arg.nbytes, alignment), arg.tobytes()]
            else:
                request.append(struct.pack("<2q", _NUMBER, arg or 0))
        out = args[0] if isinstance(args[0], np.ndarray) else None
        size = 8 + (0 if out is None else out.nbytes)
        self._process.stdin.write(b"".join(request))
        self._process.stdin.flush()
        reply = self._process.stdout.read(size)
        if len(reply) < size:
            status = self._process.wait()
            self._stderr.seek(0)
            numbers = [getattr(arg, "shape", arg) for arg in args]
            raise AssertionError(f"{self}: {function}{numbers} ended with {status}\n{self._stderr.read().decode()}")
        if out is None:
            return struct.unpack("<q", reply)[0]
        return np.frombuffer(reply[:-8], out.dtype).reshape(out.shape).view(type(out)).copy()

    def __str__(self):
        return f"{self.layout.name} on {self.target}"

    def k_of(self, weights):
        return weights.shape[1] // self.layout.format.block_bytes * self.layout.format.block_size

    def pack(self, blocks, prefix=""):
        return self.call(f"{prefix}pack", np.full_like(blocks, 0x5A), blocks, len(blocks), self.k_of(blocks))

    def unpack(self, packed, prefix=""):
        return self.call(f"{prefix}unpack", np.full_like(packed, 0x5A), packed, len(packed), self.k_of(packed))

    def blank_activations(self, tokens, k):
        """All ones: a NaN wherever a float is read that was never written."""
        return np.full(self.call("act_size", tokens, k), 0xFF, np.uint8).view(Activations)

    def quantize(self, x):
        return self.call("quantize", self.blank_activations(*x.shape), x, *x.shape)

    def matmul(self, packed, x):
        (tokens, k), rows = x.shape, len(packed)
        y = np.full((tokens, rows), np.nan, np.float32)
        return self.call("matmul", y, rows, packed, self.quantize(x), rows, tokens, k)

    def matmul_as(self, packed, x, access):
        """Through the descriptor, with the kernel that the entry points would pick."""
        (tokens, k), rows = x.shape, len(packed)
        y, access = np.full((tokens, rows), np.nan, np.float32), np.array(access, np.int64)
        return self.call("matmul_as", y, rows, packed, self.quantize(x), rows, tokens, k, access)

    def dequantize_row(self, packed, row):
        k, planes = self.k_of(packed), planes_of(self.layout, packed)
        return self.call("dequantize_row", np.full(k, np.nan, np.float32), *planes, row, k)
