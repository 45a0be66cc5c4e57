"""Reads layouts from a user's file, or from the built-in file of that name."""

import os
from collections.abc import Iterable
from pathlib import Path

from layoutc.compiler.language import limits, parse
from layoutc.compiler.language.builtin import builtin_layout
from layoutc.compiler.language.diagnostics import suggestion
from layoutc.compiler.model import Layout
from layoutc.errors import LayoutcError
from layoutc.grammars import SUFFIX, builtin_texts
from layoutc.text_files import read_text

__all__ = ["read_layout", "read_layouts"]

_MOST_BYTES_PER_CHARACTER = 4


def read_layouts(path: str | os.PathLike[str]) -> tuple[Layout, ...]:
    """The multi-row layouts of a file, in order; there is at least one."""
    path = Path(path)
    if not os.path.lexists(path):
        return (_builtin(path),)
    layouts = tuple(layout for layout in parse(_read_text(path), str(path)) if layout.rows > 1)
    if not layouts:
        example = "layout NAME = interleave FORMAT rows 4 chunk 4;"
        raise LayoutcError(f"{path}: holds no layout of more than one row; add one, such as `{example}`")
    return layouts


def read_layout(path: str | os.PathLike[str], name: str | None = None) -> Layout:
    """The multi-row layout of this name, or the only one."""
    return pick_layout(read_layouts(path), name, path)


def pick_layout(held: Iterable[Layout], name: str | None, path: str | os.PathLike[str]) -> Layout:
    layouts = {layout.name: layout for layout in held}
    if name is None:
        if len(layouts) > 1:
            raise LayoutcError(f"{path}: holds several layouts; name one of {', '.join(layouts)}")
        (name,) = layouts
    if name not in layouts:
        ending = suggestion(name, layouts, f"; it holds {', '.join(layouts)}")
        raise LayoutcError(f"{path}: has no multi-row layout named {name}{ending}")
    return layouts[name]


def _builtin(path: Path) -> Layout:
    names = builtin_texts("layouts")
    # Only a bare name: a mistyped folder must not quietly give another layout than the user's own.
    name = str(path).removesuffix(SUFFIX)
    if name in names:
        return builtin_layout(name)
    if held := [each for each in builtin_texts("formats") if name[:-1] == f"{each}_"]:
        raise LayoutcError(f"{path}: no such file or format. A mix of types has no layout; did you mean {held[0]}?")
    neighbours = [str(other) for other in path.parent.glob(f"*{SUFFIX}")]
    ending = suggestion(name, [*(other.removesuffix(SUFFIX) for other in neighbours), *names])
    ending = ending.replace("?", f"{SUFFIX}?") or f"; the built-in layouts are {', '.join(names)}"
    raise LayoutcError(f"{path}: no such file or built-in layout{ending}")


def _read_text(path: Path) -> str:
    try:
        # Only comments may hold more than ASCII. The parser counts the characters.
        return read_text(path, _MOST_BYTES_PER_CHARACTER * (limits.TEXT_LENGTH + 2), lenient=True)
    except LayoutcError as error:
        raise LayoutcError(f"{path}: {error}; give a readable {SUFFIX} file, saved as UTF-8") from None
