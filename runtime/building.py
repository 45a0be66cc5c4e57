"""From a layout to cached C, objects and libraries. A hit in the cache generates nothing."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from layoutc.compiler.canonical import digest
from layoutc.compiler.model import Layout
from layoutc.compiler.schedule import Schedule
from layoutc.compiler.targets import target_named
from layoutc.runtime.cache import cached, folder_of, generator_version
from layoutc.runtime.schedules import schedule_for
from layoutc.runtime.toolchain import Compiler

C_FLAGS = ("-std=c11", "-O3", "-fPIC")


class KernelText(NamedTuple):
    source: str
    header: str
    warnings: Sequence[str]


def kernel_text(layout: Layout, target: str, schedule: Schedule | None = None, fast: bool = False) -> KernelText:
    chosen = schedule or schedule_for(layout, target)

    def write(path: Path) -> None:
        from layoutc.compiler.generate import generate

        generated = generate(layout, target, chosen, fast)
        path.write_text(json.dumps(KernelText(generated.source, generated.header, generated.warnings)))

    return KernelText(*json.loads(cached(_key(layout, target, chosen, fast), ".json", write).read_bytes()))


def kernel_object(
    layout: Layout, target: str, compiler: Compiler, prefix: str, schedule: Schedule | None = None, fast: bool = False
) -> Path:
    """A position-independent object whose symbols start with `prefix`."""
    flags = ["-c", f"-DLAYOUTC_PREFIX={prefix}"] if prefix else ["-c"]
    return _kernel_file(layout, target, schedule, fast, compiler, flags, ".o")


def kernel_library(
    layout: Layout, target: str, compiler: Compiler, schedule: Schedule | None = None, fast: bool = False
) -> Path:
    return _kernel_file(layout, target, schedule, fast, compiler, ["-shared"], ".so")


def repack_library(layout: Layout, compiler: Compiler) -> Path:
    """Only `repack_pack` and `repack_unpack`, for any CPU: it builds in a fraction of the time."""

    def source() -> str:
        from layoutc.compiler import scalar

        entry_points = (
            f"void repack_{way}(void *dst, const void *src, int64_t rows, int64_t k) {{ {way}(dst, src, rows, k); }}"
            for way in ("pack", "unpack")
        )
        includes = (f"#include <{name}.h>" for name in ("stddef", "stdint", "string"))
        return "\n".join([*includes, scalar.HELPERS, scalar.emit_repack(layout), *entry_points, ""])

    return compiled(("repack", digest(layout), generator_version()), source, compiler, ["-shared"], ".so")


def static_program(
    compiler: Compiler, main: Path, objects: Sequence[Path], flags: Sequence[str], headers: Sequence[Path] = ()
) -> Path:
    """For an emulator to run. `main` may include kernel.h, team.h and these headers."""
    headers = [folder_of("compiler") / "kernel.h", folder_of("compiler") / "team.h", *headers]
    contents = [hashlib.sha256(path.read_bytes()).hexdigest() for path in (main, *headers, *objects)]
    inputs = [*(f"-I{header.parent}" for header in headers), str(main), *map(str, objects)]

    def build(path: Path) -> None:
        compiler.run([*flags, "-static", *inputs, "-lm", "-o", str(path)])

    return cached(["static program", compiler.identity, *flags, *contents], ".elf", build)


def _key(layout: Layout, target: str, schedule: Schedule, fast: bool) -> tuple[object, ...]:
    # A digest leaves out names, which symbols and warnings hold.
    return "kernel", digest(layout), layout.name, layout.format.name, target, schedule, fast, generator_version()


def _kernel_file(
    layout: Layout,
    target: str,
    schedule: Schedule | None,
    fast: bool,
    compiler: Compiler,
    flags: list[str],
    suffix: str,
) -> Path:
    flags = [*target_named(target).flags, *flags]
    chosen = schedule or schedule_for(layout, target)
    key = _key(layout, target, chosen, fast)
    return compiled(key, lambda: kernel_text(layout, target, chosen, fast).source, compiler, flags, suffix)


def compiled(
    key: tuple[object, ...], source: Callable[[], str], compiler: Compiler, flags: list[str], suffix: str
) -> Path:
    def build(path: Path) -> None:
        file = path.with_name("kernel.c")
        file.write_text(source())
        compiler.run([*C_FLAGS, *flags, file, "-o", path])

    return cached((*key, compiler.identity, C_FLAGS, flags), suffix, build)
