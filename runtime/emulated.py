"""Runs Arm kernels under qemu-user, a process for each call, so that any machine can check them."""

import subprocess
from pathlib import Path

import numpy as np

from layoutc.compiler.model import Layout
from layoutc.errors import LayoutcError
from layoutc.runtime.building import kernel_object, static_program
from layoutc.runtime.kernels import Bytes, Floats, Repacker
from layoutc.runtime.toolchain import find_compiler, find_tool, loadable

ARCHITECTURE = "aarch64"


def find_emulator() -> str | None:
    return find_tool(f"qemu-{ARCHITECTURE}")


class EmulatedKernels(Repacker):
    def __init__(self, layout: Layout, target: str, emulator: str, fast: bool = False) -> None:
        super().__init__(layout)
        self.target, self._rounds, compiler = target, fast, find_compiler(ARCHITECTURE)
        kernel = kernel_object(layout, target, compiler, "emulated_", fast=fast)
        flags = [f"-DKERNEL=emulated_{layout.name}_kernel"]
        program = static_program(compiler, Path(__file__).with_suffix(".c"), [kernel], flags)
        self._command = [emulator, "-cpu", "max", str(loadable(program))]

    def matmul(self, packed: Bytes, x: Floats) -> Floats:
        return np.frombuffer(self._call("matmul", packed, x), np.float32).reshape(len(x), -1)

    def dequantize(self, packed: Bytes) -> Floats:
        return np.frombuffer(self._call("dequantize", packed), np.float32).reshape(len(packed), -1)

    def _move(self, way: str, to: Bytes, start: Bytes, k: int) -> None:
        to[:] = np.frombuffer(self._call(way, start), np.uint8).reshape(to.shape)

    def _call(self, function: str, weights: Bytes, x: Floats | None = None) -> bytes:
        weights, rows, k = self._matrix(weights)
        tokens, activations = (0, b"") if x is None else (len(x), x.tobytes())
        command = [*self._command, function, str(rows), str(k), str(tokens)]
        done = subprocess.run(command, input=weights.tobytes() + activations, capture_output=True)
        if done.returncode:
            raise LayoutcError(
                f"{self.layout.name} on {self.target}: {function} ended with status {done.returncode} under "
                f"{command[0]}. Use qemu 7 or later, or --no-check."
            )
        return done.stdout
