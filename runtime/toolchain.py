"""Finds a C compiler that works, for this machine or for the other architecture."""

import importlib.util
import os
import re
import shlex
import shutil
import signal
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from layoutc.errors import NO_MEMORY, LayoutcError
from layoutc.runtime.cache import cache_dir, cached, scratch_dir
from layoutc.runtime.cache_folders import CacheError, is_noexec
from layoutc.runtime.hardware.cpu import host_architecture
from layoutc.runtime.private_files import claim_folder, is_out_of_reach

ARCHITECTURES = ("aarch64", "x86_64")
_ZIG_HINT = "install layoutc with its [zig] extra (pip install ziglang)"
_TOO_OLD = "layoutc needs gcc 12 or clang 14, or later; set CC to choose a compiler."
_OUT_OF_MEMORY = re.compile("out of memory|memory exhausted|Killed")  # the last is how a container's limit acts
_NO_ROOM = re.compile("No space left on device|Disk quota exceeded|NoSpaceLeft")  # the last is zig's
_PROBE = """\
#include <stdint.h>
#include <string.h>
#if {wrong_architecture}
#error "it builds for another architecture"
#endif
size_t probe(const char *text) {{ return strlen(text); }}
"""


class NoCompilerError(LayoutcError):
    """No working C compiler was found, or what it builds cannot be kept or loaded."""


class CompileError(LayoutcError):
    """A compiler refused its input."""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]  # what stands before the arguments

    def __str__(self) -> str:
        return shlex.join(self.command)

    @property
    def identity(self) -> str:
        """Changes when the compiler is upgraded, and is known without starting it."""
        programs = [os.stat(path) for path in map(shutil.which, self.command) if path]
        return f"{self} {[(status.st_size, status.st_mtime_ns) for status in programs]}"

    @property
    def version(self) -> str:
        return self.run(["--version"]).partition("\n")[0]

    def run(self, args: Iterable[str | Path]) -> str:
        """Gives what the compiler printed on stdout."""
        with scratch_dir() as scratch:
            arguments, environment = [os.fspath(arg) for arg in args], os.environ | {"TMPDIR": scratch}
            if Path(self.command[0]).name == "zig" or "ziglang" in self.command:
                arguments, environment = _for_zig(arguments), _zig_environment() | environment
            command = [*self.command, *arguments]
            try:
                result = subprocess.run(
                    command, env=environment, input="", capture_output=True, text=True, errors="replace"
                )
            except OSError as error:
                raise CompileError(f"cannot start {self}: {error.strerror}") from error
        if result.returncode:
            lines = result.stderr.strip().splitlines()
            causes = [line for line in lines if "error" in line and "1 exit status" not in line]
            detail = "".join(f"\n  {line[:300]}" for line in (causes if len(lines) > 8 and causes else lines)[:8])
            if _NO_ROOM.search(result.stderr):
                raise NoCompilerError(f"{self} ran out of disk{detail}\nFree some, or move LAYOUTC_CACHE to another.")
            starved = result.returncode == -signal.SIGKILL or _OUT_OF_MEMORY.search(result.stderr)
            advice = f"It seems to be {NO_MEMORY}" if starved else _TOO_OLD
            raise CompileError(f"{self} failed with status {result.returncode}{detail}\n{advice}")
        return result.stdout


def find_compiler(architecture: str | None = None) -> Compiler:
    """$CC if it is set, else the first of clang, gcc and zig that builds a shared library for the architecture."""
    architecture = architecture or host_architecture()
    native = architecture == host_architecture()
    if chosen := _chosen_compiler():
        failure = _probe(chosen, architecture)
        if failure is None:
            return chosen
        if native:
            raise NoCompilerError(f"CC does not build {architecture} code here; correct it or unset it.\n{failure}")
    if found := next(working_compilers(architecture), None):
        return found
    if native:
        raise NoCompilerError(f"no working C compiler found. Install clang or gcc, set CC, or {_ZIG_HINT}.")
    package = f"gcc-{architecture.replace('_', '-')}-linux-gnu"
    raise NoCompilerError(f"no C compiler for {architecture} found. Install {package}, set CC, or {_ZIG_HINT}.")


def working_compilers(architecture: str) -> Iterator[Compiler]:
    """The installed ones, best first."""
    return (each for each in _candidates(architecture) if _probe(each, architecture) is None)


def loadable(path: Path) -> Path:
    """Refuses a noexec mount by name: the loader would only say that it failed to map a segment."""
    if is_noexec(path):
        raise NoCompilerError(
            f"compiled kernels cannot be loaded from {cache_dir().resolve()}, whose file system is mounted noexec. "
            "Set LAYOUTC_CACHE to a folder on another."
        )
    return path


def find_program(name: str) -> str | None:
    """The newest of NAME and of versioned names such as NAME-22 on the PATH."""
    return next(_programs(name), None)


def find_tool(name: str) -> str | None:
    """Or its static build, as which distributions also ship qemu."""
    return find_program(name) or find_program(f"{name}-static")


def _programs(name: str) -> Iterator[str]:
    pattern = re.compile(rf"{re.escape(name)}-(\d+)")
    versions = set()
    for folder in os.get_exec_path():
        try:
            versions |= {int(match[1]) for match in map(pattern.fullmatch, os.listdir(folder)) if match}
        except OSError:
            continue
    names = [*(f"{name}-{version}" for version in sorted(versions, reverse=True)), name]
    return filter(None, map(shutil.which, names))


def _chosen_compiler() -> Compiler | None:
    try:
        words = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise NoCompilerError(f"cannot read CC as a command ({error}); correct it or unset it.") from error
    return Compiler((shutil.which(words[0]) or words[0], *words[1:])) if words else None


def _candidates(architecture: str) -> Iterator[Compiler]:
    native = architecture == host_architecture()
    triple = f"{architecture}-linux-gnu"
    for clang in _programs("clang"):
        yield Compiler((clang,) if native else (clang, f"--target={triple}"))
    for name in ("gcc", "cc") if native else (f"{triple}-gcc",):
        yield from (Compiler((path,)) for path in _programs(name))
    package = importlib.util.find_spec("ziglang")
    if zig := shutil.which("zig", path=Path(package.origin).parent if package and package.origin else None):
        # Left alone, zig builds for this very CPU, and for a newer glibc than a board may have.
        yield Compiler((zig, "cc", "-mcpu=baseline", *(() if native else ("-target", f"{triple}.2.28"))))


def _probe(compiler: Compiler, architecture: str) -> str | None:
    """Why the compiler cannot build a shared library, or None if it can. Success is remembered."""

    def build(path: Path) -> None:
        source = path.with_name("probe.c")
        check = f"!defined(__{architecture}__)" if architecture in ARCHITECTURES else "0"
        source.write_text(_PROBE.format(wrong_architecture=check))
        compiler.run(["-std=c11", "-O1", "-fPIC", "-shared", source, "-o", path])
        if not path.exists():
            raise CompileError(f"{compiler} wrote no output")

    try:
        cached(("probe", compiler.identity, architecture), ".so", build)
    except CompileError as error:
        return str(error)
    except CacheError as error:  # no compiler can work then, and some commands do without one
        raise NoCompilerError(str(error)) from error
    return None


def _zig_environment() -> dict[str, str]:
    """zig builds nothing without a cache of its own, which it keeps in the home folder and links code from."""
    caches, home = os.environ.get("XDG_CACHE_HOME"), os.environ.get("HOME")
    usual = Path(os.path.realpath(caches or f"{home}/.cache"), "zig")
    nearest = next(each for each in (usual, *usual.parents) if os.path.lexists(each))
    if (caches or home) and os.access(nearest, os.W_OK) and is_out_of_reach(nearest):
        return {}
    return {"ZIG_GLOBAL_CACHE_DIR": str(claim_folder(cache_dir() / "zig", 0o700))}


def _for_zig(arguments: list[str]) -> list[str]:
    """zig reads -march as the name of a CPU, so an Arm revision is spelt as a feature of the generic one.

    It also writes debugging information unasked, which is slow and large for unrolled kernels.
    """
    revision = re.compile(r"-march=armv(\d)(?:\.(\d))?-a(.*)")
    return ["-g0"] + [
        f"-mcpu=generic+v{match[1]}{'_' + match[2] if match[2] else ''}a{match[3].replace('+simd', '+neon')}"
        if (match := revision.fullmatch(argument))
        else argument
        for argument in arguments
    ]
