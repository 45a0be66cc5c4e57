"""Builds one kernel for a bridge that lacks it. c/on_demand.c starts this, with a layout's text as its input.

python -m layoutc.bridge.on_demand layout|fast DIGEST TARGET LIBRARY
python -m layoutc.bridge.on_demand attention KEY_TYPE+VALUE_TYPE TARGET LIBRARY
"""

import sys
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from layoutc.bridge.library import KernelObject
from layoutc.compiler.attention.cache_types import CacheTypes
from layoutc.compiler.canonical import digest
from layoutc.compiler.language import parse_standalone
from layoutc.compiler.model import Layout
from layoutc.errors import LayoutcError, printable
from layoutc.runtime.attention import AttentionObject
from layoutc.runtime.building import C_FLAGS, kernel_text
from layoutc.runtime.cache import cache_folders, scratch_dir
from layoutc.runtime.private_files import claim_folder, write_private
from layoutc.runtime.toolchain import find_compiler

_MOST_TEXT = 1 << 24  # only bounds the read; the parser has a lower limit


def _layout_with(wanted: str, text: bytes) -> Layout:
    for layout in parse_standalone(text.decode(errors="replace"), "the model's layout"):
        if layout.source and digest(layout) == wanted:
            return layout
    raise LayoutcError("a layout in the model does not match its digest, so the file is damaged.")


def _build(kernel: KernelObject | AttentionObject, library: Path) -> None:
    compiler = find_compiler()
    with scratch_dir() as scratch:
        entry, fresh = Path(scratch, "entry.c"), Path(scratch, library.name)
        declaration = f"extern const struct anything {kernel.symbol};"
        entry.write_text(f"{declaration}\nconst void *const layoutc_kernel_entry = &{kernel.symbol};\n")
        compiler.run([*C_FLAGS, "-shared", entry, kernel.compile(compiler), "-o", fresh])
        code = fresh.read_bytes()
    code += xxh3_128_hexdigest(code).encode()  # loaders ignore it; c/on_demand.c checks it
    folders, places = cache_folders(), {library.parent}
    if library.parent.parent == folders.code:  # which may be a temporary folder: keep one for the next container
        places.add(folders.homes[0] / library.parent.name)
    for folder in places:
        write_private(claim_folder(folder) / library.name, code)


def _say(message: object) -> None:
    sys.stderr.write("layoutc: " + "\n".join(map(printable, str(message).split("\n"))) + "\n")


def _build_layout(wanted: str, target: str, library: Path, fast: bool) -> None:
    layout = _layout_with(wanted, sys.stdin.buffer.read(_MOST_TEXT))
    _say(f"compiling {layout.name} for {target}{' with --fast' * fast}, once")
    _build(KernelObject(layout, target, fast), library)
    for warning in kernel_text(layout, target, fast=fast).warnings:
        _say(f"warning: {warning}")


def _build_attention(names: str, target: str, library: Path) -> None:
    types = CacheTypes(*names.split("+"))
    _say(f"compiling {types} attention for {target}, once")
    _build(AttentionObject(types, target), library)


def main(kind: str, name: str, target: str, library: str) -> int:
    try:
        if kind == "attention":
            _build_attention(name, target, Path(library))
        else:
            _build_layout(name, target, Path(library), fast=kind == "fast")
    except (LayoutcError, OSError) as error:
        _say(error)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
