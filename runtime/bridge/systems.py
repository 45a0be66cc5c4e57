"""Chooses the compiler that builds a bridge for another machine's operating system, or says why there is none."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from layoutc.errors import LayoutcError
from layoutc.runtime.hardware.cpu import host_architecture
from layoutc.runtime.toolchain import Compiler, NoCompilerError, find_compiler, working_compilers

OLD_GLIBC = "2.28"  # Debian 10, RHEL 8
OLD_MACOS = "11.0"  # the first for Apple's own cores
_MACROS = {"android": "__ANDROID__", "macos": "__APPLE__", "linux": "__linux__"}  # Android defines the last too
_ZIG_TARGETS = {"linux": f"linux-gnu.{OLD_GLIBC}", "macos": f"macos.{OLD_MACOS}"}
_ZIG = "install layoutc with its [zig] extra and unset CC"
_NO_COMPILER = {
    "linux": f"no compiler here builds a Linux library for {{}}: {_ZIG}.",
    "macos": f"no compiler here builds a macOS library for {{}}: {_ZIG}, or run this command on the Mac.",
    "android": "no compiler here builds an Android library for {}. Set CC to the NDK's clang for it, or run this "
    "command in Termux on the phone; for an app, use --source DIR.",
}


@dataclass(frozen=True)
class Tools:
    system: str
    compiler: Compiler  # of kernels
    linker: Compiler
    old_system: bool  # else the library needs a C library as new as the compiler's


def tools_for(system: str | None, architecture: str, out: Path) -> Tools:
    """With no `system`, a .dylib is for macOS, and any other name for Linux, or for Android if the compiler is."""
    dylib = out.suffix == ".dylib"
    if system == "macos" and not dylib:
        raise LayoutcError(
            f"{out}: that device runs macOS, so name the library {out.stem}.dylib. "
            'For Linux on it, give --target in place of --device, or put system = "linux" in its device file.'
        )
    if dylib and system not in (None, "macos"):
        raise LayoutcError(
            f'{out}: a .dylib is for macOS, and that device has system = "{system}". '
            f'Name it {out.stem}.so, or put system = "macos" in its device file.'
        )
    wanted = [system] if system else ["macos"] if dylib else ["linux", "android"]
    for compiler in _compilers(wanted[0], architecture):
        if (found := _system_of(compiler)) in wanted:
            zig = _zig(found, architecture) if _may_link_with_zig(found, architecture) else None
            return Tools(found, compiler, zig or compiler, bool(zig) or compiler == _zig(found, architecture))
    raise NoCompilerError(_NO_COMPILER[wanted[0]].format(architecture))


def _compilers(system: str, architecture: str) -> Iterator[Compiler]:
    if system == "linux" and sys.platform != "darwin":
        yield find_compiler(architecture)  # whose refusal names the package to install
    else:
        with suppress(NoCompilerError):
            yield find_compiler(architecture)
    if zig := _zig(system, architecture):
        yield zig


def _system_of(compiler: Compiler) -> str:
    defined = compiler.run(["-dM", "-E", "-x", "c", os.devnull]).split()
    return next((system for system, macro in _MACROS.items() if macro in defined), "")


def _may_link_with_zig(system: str, architecture: str) -> bool:
    """zig can link against an older glibc than this machine's, but not where another C library is meant."""
    native = sys.platform != "darwin" and architecture == host_architecture()
    return system == "linux" and not (native and platform.libc_ver()[0] != "glibc")


def _zig(system: str, architecture: str) -> Compiler | None:
    if os.environ.get("CC") or system not in _ZIG_TARGETS:
        return None
    zig = next((each for each in working_compilers(architecture) if Path(each.command[0]).name == "zig"), None)
    target = f"{architecture}-{_ZIG_TARGETS[system]}"
    return zig and Compiler((zig.command[0], "cc", "-mcpu=baseline", "-target", target))
