"""Builds the bridge ahead of time, with its kernels inside: as a library, or as C for someone else's build."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from string import Template
from typing import TypeVar

from layoutc.compiler.attention.cache_types import CacheTypes
from layoutc.compiler.canonical import digest
from layoutc.compiler.model import Layout
from layoutc.compiler.operators.generate import OPERATORS
from layoutc.compiler.targets import target_named
from layoutc.errors import LayoutcError
from layoutc.grammars import builtin_texts
from layoutc.runtime.bridge import core
from layoutc.runtime.bridge.choices import HEAD_WAYS, WAYS, Choice
from layoutc.runtime.bridge.registry import registry_text
from layoutc.runtime.bridge.systems import tools_for
from layoutc.runtime.hardware.cpu import host_architecture, require_64_bits
from layoutc.runtime.hardware.defaults import float_formats
from layoutc.runtime.objects import AttentionObject, KernelObject, MatmulObject, OperatorObject
from layoutc.runtime.threads import in_parallel

CMAKE_FILE = "layoutc.cmake"
_SYSTEM_FLAGS = {"android": core.ANDROID_FLAGS, "macos": ("-Wl,-install_name,@rpath/liblayoutc.dylib",)}
Progress = Callable[[int, int], None]
_Result = TypeVar("_Result")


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
    formats: Sequence[str] = (),
    heads: Iterable[str] = (),
) -> Built:
    """Every layout, cache, and format of plain weights or of heads, for every target. `tools_for` has the system."""
    architecture = _one_architecture(targets)
    tools = tools_for(system, architecture, out)
    kernels, registry = _contents(layouts, caches, formats, heads, targets)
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
    formats: Sequence[str] = (),
    heads: Iterable[str] = (),
) -> None:
    """The same as C, with a CMake file that builds those targets that suit the architecture in hand."""
    kernels, registry = _contents(layouts, caches, formats, heads, targets)
    texts = _in_parallel(lambda kernel: kernel.source(), kernels, progress)
    (folder / "kernels").mkdir(parents=True, exist_ok=True)
    for name, path in core.core_files().items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)
    (folder / "registry.c").write_text(registry)
    calls = []
    for kernel, text in zip(kernels, texts, strict=True):
        name = f"kernels/{kernel.symbol}.c"
        (folder / name).write_text(text)
        calls.append(f"_layoutc_kernel({' '.join([name, kernel.architecture or 'any', *kernel.flags])})")
    cmake = Template(Path(__file__).with_name(CMAKE_FILE).read_text()).safe_substitute(
        generated_core="\n  ".join(name for name in core.core_files() if name.endswith(".c")),
        generated_functions="\n  ".join(core.wrapped_functions()),
        generated_kernels="\n".join(calls),
    )
    (folder / CMAKE_FILE).write_text(cmake)


def _contents(
    layouts: Iterable[Layout],
    caches: Iterable[CacheTypes],
    formats: Sequence[str],
    heads: Iterable[str],
    targets: Sequence[str],
) -> tuple[list[KernelObject], str]:
    """With the registry that lists them."""
    distinct, names = {digest(layout): layout for layout in layouts}, dict.fromkeys(targets)
    serving = [name for name in names if target_named(name).serves_plain]
    choices = [
        Choice(way, format, each)
        for way, format, name in product(WAYS, dict.fromkeys(formats), serving)
        for each in _with_extension(name, format)
        if format not in builtin_texts("floats") or format in float_formats(each)
    ]
    choices += [Choice(*each) for each in product(HEAD_WAYS, dict.fromkeys(heads), serving)]
    float_targets = dict.fromkeys(each.name for target in targets for each in target_named(target).float_targets)
    kernels: list[KernelObject] = [
        *(
            MatmulObject(layout, target)
            for name, layout in product(names, distinct.values())
            for target in _with_extension(name, _type_name(layout))
        ),
        *(choice.kernel for choice in choices),
        *(AttentionObject(*pair) for pair in product(dict.fromkeys(caches), float_targets)),
        *(OperatorObject(*pair) for pair in product(OPERATORS, float_targets)),
    ]
    kernels = list({kernel.symbol: kernel for kernel in kernels}.values())
    return kernels, registry_text(targets, kernels, choices)


def _with_extension(target: str, format: str) -> list[str]:
    extension = target_named(target).extension
    return [target, extension.name] if extension and format in float_formats(extension.name) else [target]


def _type_name(layout: Layout) -> str:
    """A file's layout may call its format anything."""
    return layout.format.arrays[0].kind.upper() if layout.format.is_floats else layout.format.name


def _in_parallel(
    make: Callable[[KernelObject], _Result], kernels: Sequence[KernelObject], progress: Progress | None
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
