"""The bridge's own C, and how it is linked."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path

from layoutc.runtime.cache import folder_of
from layoutc.runtime.toolchain import Compiler

FOLDER = Path(__file__).parent / "c"
_HEADERS = [
    folder_of("compiler") / name for name in ("kernel.h", "team.h", "attention/attention.h", "operators/operators.h")
]
_FLAGS = ("-std=c11", "-O2", "-fPIC", "-fvisibility=hidden", "-shared", "-pthread")
ANDROID_FLAGS = ("-llog", "-Wl,-z,global")  # else Bionic hides a library that is opened late from those that follow


def core_files() -> dict[str, Path]:
    """By the name under which the others include each."""
    own = {path.relative_to(FOLDER).as_posix(): path for path in sorted(FOLDER.glob("*/*.[ch]"))}
    return own | {header.name: header for header in _HEADERS}


def include_flags() -> list[str]:
    return [f"-I{folder}" for folder in dict.fromkeys([FOLDER, *(header.parent for header in _HEADERS)])]


def wrapped_functions() -> list[str]:
    listing = (FOLDER / "ggml/abi.h").read_text().partition("#define WRAPPED_FUNCTIONS")[2]
    return re.findall(r"X\([^,()]+, (\w+),", listing)


def link(compiler: Compiler, out: Path, registry_source: str, more: Iterable[str | Path]) -> None:
    """Builds the library at `out`, whose folder it uses for scratch. `more` is objects and flags."""
    registry = out.with_name("registry.c")
    registry.write_text(registry_source)
    sources = [path for path in core_files().values() if path.suffix == ".c"]
    compiler.run([*_FLAGS, *include_flags(), *sources, registry, *more, *_system_flags(out), "-o", out])


def _system_flags(out: Path) -> list[str]:
    if out.suffix == ".dylib":
        return ["-Wl,-undefined,dynamic_lookup"]
    android = ANDROID_FLAGS * hasattr(sys, "getandroidapilevel")
    return ["-Xlinker", f"--version-script={FOLDER / 'entry/exports.map'}", "-ldl", *android]
