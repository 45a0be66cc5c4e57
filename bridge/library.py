"""Builds the bridge ahead of time, with its kernels inside: as a library, or as C for someone else's build."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from string import Template
from typing import TypeVar

from layoutc.bridge import core
from layoutc.bridge.systems import tools_for
from layoutc.compiler.attention.cache_types import CacheTypes
from layoutc.compiler.canonical import digest
from layoutc.compiler.model import Layout
from layoutc.compiler.targets import target_named
from layoutc.errors import LayoutcError
from layoutc.runtime.attention import AttentionObject
from layoutc.runtime.building import kernel_object, kernel_text
from layoutc.runtime.hardware.cpu import host_architecture, require_64_bits
from layoutc.runtime.threads import in_parallel
from layoutc.runtime.toolchain import Compiler

CMAKE_FILE = "layoutc.cmake"
_SYSTEM_FLAGS = {"android": core.ANDROID_FLAGS, "macos": ("-Wl,-install_name,@rpath/liblayoutc.dylib",)}
Progress = Callable[[int, int], None]
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class KernelObject:
    layout: Layout
    target: str
    fast: bool = True  # a library cannot know whether LAYOUTC_FAST will be set

    @property
    def prefix(self) -> str:
        """Names do not tell layouts apart."""
        return f"lc_{self.target.replace('-', '_')}_{digest(self.layout)[:12]}_"

    @property
    def symbol(self) -> str:
        return f"{self.prefix}{self.layout.name}_kernel"

    @property
    def architecture(self) -> str | None:
        return target_named(self.target).architecture

    @property
    def flags(self) -> tuple[str, ...]:
        return target_named(self.target).flags

    def source(self) -> str:
        return f"#define LAYOUTC_PREFIX {self.prefix}\n{kernel_text(self.layout, self.target, fast=self.fast).source}"

    def compile(self, compiler: Compiler) -> Path:
        return kernel_object(self.layout, self.target, compiler, self.prefix, fast=self.fast)


_Object = KernelObject | AttentionObject


@dataclass(frozen=True)
class Built:
    system: str
    architecture: str
    old_system: bool  # else it needs a C library as new as the compiler's


def build_library(
    layouts: Iterable[Layout],
    targets: Sequence[str],
    out: Path,
    progress: Progress | None = None,
    system: str | None = None,
    caches: Iterable[CacheTypes] = (),
) -> Built:
    """Every layout and cache for every target. By default the library's name says for which system: see `tools_for`."""
    architecture = _one_architecture(targets)
    tools = tools_for(system, architecture, out)
    kernels, registry = _contents(layouts, caches, targets)
    with tempfile.TemporaryDirectory(prefix=".layoutc-", dir=out.parent) as scratch:
        objects = _in_parallel(lambda kernel: kernel.compile(tools.compiler), kernels, progress)
        fresh = Path(scratch, "bridge.dylib" if tools.system == "macos" else "bridge.so")
        core.link(tools.linker, fresh, registry, [*objects, *_SYSTEM_FLAGS.get(tools.system, ())])
        fresh.replace(out)  # never written in place: a running program may have the old one mapped
    return Built(tools.system, architecture, tools.old_system)


def write_source(
    layouts: Iterable[Layout],
    targets: Sequence[str],
    folder: Path,
    progress: Progress | None = None,
    caches: Iterable[CacheTypes] = (),
) -> None:
    """The same as C, with a CMake file that builds those targets that suit the architecture in hand."""
    kernels, registry = _contents(layouts, caches, targets)
    texts = _in_parallel(lambda kernel: kernel.source(), kernels, progress)
    (folder / "kernels").mkdir(parents=True, exist_ok=True)
    for path in core.core_files():
        shutil.copyfile(path, folder / path.name)
    (folder / "registry.c").write_text(registry)
    calls = []
    for kernel, text in zip(kernels, texts, strict=True):
        name = f"kernels/{kernel.symbol}.c"
        (folder / name).write_text(text)
        calls.append(f"_layoutc_kernel({' '.join([name, kernel.architecture or 'any', *kernel.flags])})")
    cmake = Template(Path(__file__).with_name(CMAKE_FILE).read_text()).safe_substitute(
        generated_core=" ".join(path.name for path in core.core_files() if path.suffix == ".c"),
        generated_functions="\n  ".join(core.wrapped_functions()),
        generated_kernels="\n".join(calls),
    )
    (folder / CMAKE_FILE).write_text(cmake)


def _contents(
    layouts: Iterable[Layout], caches: Iterable[CacheTypes], targets: Sequence[str]
) -> tuple[list[_Object], str]:
    """With the registry that lists them."""
    distinct = {digest(layout): layout for layout in layouts}
    kernels = [KernelObject(layout, target) for target in dict.fromkeys(targets) for layout in distinct.values()]
    symbols = {target: [kernel.symbol for kernel in kernels if kernel.target == target] for target in targets}
    pairs = product(caches, (each.name for target in targets for each in target_named(target).attentions))
    attentions = [AttentionObject(*pair) for pair in dict.fromkeys(pairs)]
    return [*kernels, *attentions], core.registry_text(symbols, attentions)


def _in_parallel(
    make: Callable[[_Object], _Result], kernels: Sequence[_Object], progress: Progress | None
) -> list[_Result]:
    results = []
    for result in in_parallel(make, kernels):
        results.append(result)
        if progress:
            progress(len(results), len(kernels))
    return results


def _one_architecture(targets: Sequence[str]) -> str:
    architectures = {target_named(name).architecture or "" for name in targets} - {""}
    if len(architectures) > 1:
        raise LayoutcError(
            f"one library cannot hold both {' and '.join(sorted(architectures))} code. Build one for each."
        )
    if architectures:
        return architectures.pop()
    require_64_bits()
    return host_architecture()
