"""Builds one kernel for a bridge that lacks it. c/registry/on_demand.c starts this, with any text as its input.

python -m layoutc.runtime.bridge.on_demand LIBRARY KIND KEY TARGET [--fast]
"""

import sys
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from layoutc.compiler.attention.cache_types import CacheTypes
from layoutc.compiler.canonical import digest
from layoutc.compiler.language import parse_standalone
from layoutc.compiler.model import Layout
from layoutc.errors import LayoutcError, printable
from layoutc.runtime.bridge import core
from layoutc.runtime.bridge.choices import HEAD_WAYS, WAYS, Choice
from layoutc.runtime.bridge.registry import choice_text
from layoutc.runtime.building import C_FLAGS
from layoutc.runtime.cache import cache_folders, scratch_dir
from layoutc.runtime.objects import AttentionObject, KernelObject, MatmulObject, OperatorObject
from layoutc.runtime.private_files import claim_folder, write_private
from layoutc.runtime.toolchain import find_compiler

_MOST_TEXT = 1 << 24  # only bounds the read; the parser has a lower limit


def _layout_with(wanted: str, text: bytes) -> Layout:
    for layout in parse_standalone(text.decode(errors="replace"), "the model's layout"):
        if layout.source and not layout.low_bits and digest(layout) == wanted:
            return layout
    raise LayoutcError("a layout in the model does not match its digest, so the file is damaged.")


def _entry_text(kernel: KernelObject, choice: Choice | None) -> str:
    lines = [
        '#include "registry/registry.h"',
        f"extern const struct {kernel.c_type} {kernel.symbol};",
        choice_text(choice) if choice else "",
        f"const void *const layoutc_kernel_entry = &{(choice or kernel).symbol};",
    ]
    return "\n".join(lines) + "\n"


def _build(kernel: KernelObject, choice: Choice | None, library: Path) -> None:
    compiler = find_compiler()
    with scratch_dir() as scratch:
        entry, fresh = Path(scratch, "entry.c"), Path(scratch, library.name)
        entry.write_text(_entry_text(kernel, choice))
        compiler.run([*C_FLAGS, *core.include_flags(), "-shared", entry, kernel.compile(compiler), "-o", fresh])
        code = fresh.read_bytes()
    code += xxh3_128_hexdigest(code).encode()  # loaders ignore it; c/registry/on_demand.c checks it
    folders, places = cache_folders(), {library.parent}
    if library.parent.parent == folders.code:  # which may be a temporary folder: keep one for the next container
        places.add(folders.homes[0] / library.parent.name)
    for folder in places:
        write_private(claim_folder(folder) / library.name, code)


def _say(message: object) -> None:
    sys.stderr.write("layoutc: " + "\n".join(map(printable, str(message).split("\n"))) + "\n")


def _kernel(kind: str, key: str, target: str, fast: bool) -> KernelObject:
    if kind == "matmul":
        return MatmulObject(_layout_with(key, sys.stdin.buffer.read(_MOST_TEXT)), target, fast)
    return AttentionObject(CacheTypes(*key.split("+")), target) if kind == "attention" else OperatorObject(key, target)


def main(library: str, kind: str, key: str, target: str, *options: str) -> int:
    try:
        choice = Choice(kind, key, target, "--fast" in options) if kind in WAYS + HEAD_WAYS else None
        kernel = choice.kernel if choice else _kernel(kind, key, target, "--fast" in options)
        _say(f"compiling {kernel}, once")
        _build(kernel, choice, Path(library))
        for warning in () if choice else kernel.warnings():  # the user chose no layout, so has none to mend
            _say(f"warning: {warning}")
    except (LayoutcError, OSError) as error:
        _say(error)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
