"""layoutc bridge"""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from layoutc.cli.instructions import preloading_command
from layoutc.cli.messages import say
from layoutc.compiler.targets import TARGET_NAMES
from layoutc.errors import LayoutcError
from layoutc.grammars import builtin_texts

if TYPE_CHECKING:
    from layoutc.compiler.attention.cache_types import CacheTypes
    from layoutc.compiler.model import Layout
    from layoutc.runtime.bridge.library import Progress

_AS_NEW = {
    "linux": "a C library as new as the compiler's",
    "macos": "a macOS as new as the compiler's",
    "android": "an Android as new as the compiler's",
}
_PLACES = {
    "linux": "the device",
    "macos": "the Mac",
    "android": "Termux's home or /data/local/tmp (no code can run from shared storage)",
}


@click.command(short_help="Build a library for a machine with no Python or compiler.")
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option("--device", metavar="NAME", help="Build for this device (see `layoutc devices`).")
@click.option(
    "--target", "targets", multiple=True, type=click.Choice(TARGET_NAMES), help="Build for each target named."
)
@click.option(
    "--cache-type", "cache_types", multiple=True, metavar="K[/V]", help="Hold attention for this KV cache too."
)
@click.option("--all", "everything", is_flag=True, help="Hold every default layout too, as it does with no MODEL.")
@click.option("--fast-head", is_flag=True, help="Hold the kernels that LAYOUTC_FAST_HEAD=1 needs too.")
@click.option("-o", "--output", metavar="LIB", type=click.Path(path_type=Path), help="The library to write.")
@click.option("--source", metavar="DIR", type=click.Path(path_type=Path), help="Write C and a CMake file instead.")
def command(
    models: tuple[str, ...],
    device: str | None,
    targets: tuple[str, ...],
    cache_types: tuple[str, ...],
    everything: bool,
    fast_head: bool,
    output: Path | None,
    source: Path | None,
) -> None:
    """Build the llama.cpp bridge ahead of time, for a machine with no Python and no compiler.

    It holds the kernels for the models named, plain or rewritten. With none, it serves any plain model, and every
    target's default layouts. It picks the best of its targets when it runs. By default those are all of this machine's
    architecture, or with --source all that there are. It holds attention for KV caches of f16, q8_0, q8_0/f16 and q4_0.

    \b
    Examples:
      layoutc bridge model.layoutc.gguf --device rpi5 -o liblayoutc.so
      layoutc bridge --device m4-max -o liblayoutc.dylib
      layoutc bridge --target neon --target neon-dotprod --target neon-i8mm -o liblayoutc.so
      layoutc bridge --source app/layoutc
    """
    if (output is None) == (source is None):
        raise click.UsageError("give either -o LIB or --source DIR.")
    from layoutc.compiler.attention.cache_types import parse_cache_types
    from layoutc.runtime.bridge.registry import targets_of
    from layoutc.runtime.hardware.cpu import host_architecture
    from layoutc.runtime.hardware.defaults import common_caches
    from layoutc.runtime.hardware.devices import device_named

    machine = device_named(device) if device else None
    chosen = list(dict.fromkeys([*([machine.target] if machine else []), *targets]))
    caches = [*common_caches(), *map(parse_cache_types, cache_types)]
    chosen = chosen or (targets_of(host_architecture()) if output else list(TARGET_NAMES))
    if output is not None:
        _check_output(output)
        _build(
            _weights(models, chosen, everything, fast_head), caches, chosen, output, machine.system if machine else None
        )
    elif source is not None:
        _check_folder(source)
        _write(_weights(models, chosen, everything, fast_head), caches, chosen, source)


class _Weights(NamedTuple):
    layouts: list["Layout"]  # of rewritten models
    formats: list[str]  # of plain ones
    heads: list[str]  # formats


def _weights(paths: tuple[str, ...], targets: list[str], everything: bool, fast_head: bool) -> _Weights:
    from layoutc.rewriter.model import open_model
    from layoutc.rewriter.plan import Options, plan_model
    from layoutc.runtime.hardware.defaults import (
        FEWEST_HEAD_ROWS,
        are_matrices_of_floats,
        default_layouts,
        float_layouts,
        head_formats,
    )

    layouts = [layout for target in TARGET_NAMES if everything or not paths for layout in default_layouts(target)]
    formats = [layout.format.name for layout in layouts]
    heads = set(formats)
    if layouts:
        layouts += (layout for target in TARGET_NAMES for layout in float_layouts(target))
        formats += builtin_texts("floats")
    for model in map(open_model, paths):
        heads |= {tensor.type.name for tensor in model.tensors if tensor.rows >= FEWEST_HEAD_ROWS}
        formats += (
            each.type.name for each in model.tensors if are_matrices_of_floats(each.type.name, each.rows, each.k)
        )
        layouts += model.layouts
        if not any(shard.stamp for shard in model.shards):
            layouts += (layout for target in targets for layout in plan_model(model, Options(target)).layouts)
            formats += (tensor.type.name for tensor in model.tensors if tensor.type.name in builtin_texts("formats"))
    return _Weights(layouts, formats, [name for name in head_formats() if fast_head and name in heads])


def _check_output(output: Path) -> None:
    """A slip such as `-o model.gguf` must not cost a model."""
    if not output.parent.is_dir():
        raise LayoutcError(f"{output}: the folder {output.parent} does not exist. Create it first.")
    if output.is_file():
        with output.open("rb") as file:
            replaceable = file.read(4) in (b"", b"\x7fELF", b"\xcf\xfa\xed\xfe")
    else:
        replaceable = not output.exists()
    if not replaceable:
        raise LayoutcError(f"{output} exists and is not a library. Give -o another name, such as liblayoutc.so.")


def _check_folder(folder: Path) -> None:
    """Its files have common names, such as kernel.h."""
    from layoutc.runtime.bridge.library import CMAKE_FILE

    if folder.exists() and not (folder / CMAKE_FILE).exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise LayoutcError(f"{folder} is not an empty folder, nor one that --source wrote. Give it one of its own.")


def _build(weights: _Weights, caches: list["CacheTypes"], targets: list[str], output: Path, system: str | None) -> None:
    from layoutc.runtime.bridge.library import build_library
    from layoutc.runtime.bridge.systems import OLD_GLIBC, OLD_MACOS

    built = build_library(weights.layouts, targets, output, _progress(), system, caches, weights.formats, weights.heads)
    oldest = {"linux": f"glibc {OLD_GLIBC}", "macos": f"macOS {OLD_MACOS}"}
    needs = f"{oldest[built.system]} or later" if built.old_system else _AS_NEW[built.system]
    say(f"Wrote {output}: {', '.join(targets)} kernels, for {built.architecture} with {needs}.")
    say(f"Copy it to {_PLACES[built.system]}, and there run:")
    say(f"  {preloading_command(built.system, output.name, ['-m', 'MODEL'])}")
    if built.system == "linux" and not built.old_system:
        say("warning: a device with an older C library cannot load it: install the [zig] extra, and unset CC", err=True)


def _write(weights: _Weights, caches: list["CacheTypes"], targets: list[str], folder: Path) -> None:
    from layoutc.runtime.bridge.library import CMAKE_FILE, write_source

    write_source(weights.layouts, targets, folder, _progress(), caches, weights.formats, weights.heads)
    say(f"Wrote {folder}: {', '.join(targets)} kernels. After add_subdirectory(llama.cpp), add to your CMakeLists.txt:")
    say(f'  include("{folder.absolute() / CMAKE_FILE}")\n  layoutc_bridge(llama)')


def _progress() -> "Progress":
    """One line that is rewritten on a terminal; for a log, a new one every few seconds."""
    shown = time.monotonic()

    def show(done: int, total: int) -> None:
        nonlocal shown
        if sys.stderr.isatty():
            click.echo(f"\rkernels: {done} of {total}", err=True, nl=done == total)
        elif time.monotonic() - shown > 5:
            shown = time.monotonic()
            say(f"kernels: {done} of {total}", err=True)

    return show
