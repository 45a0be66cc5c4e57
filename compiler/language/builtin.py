"""The built-in formats and layouts. Each file is parsed once, and only when it is needed."""

from collections.abc import Mapping
from functools import cache

from layoutc.compiler.language.declarations import Scope, check_text
from layoutc.compiler.language.identity import meaning
from layoutc.compiler.model import Layout
from layoutc.grammars import SUFFIX, builtin_texts, source_texts

__all__ = ["builtin_layout", "builtin_layouts", "builtin_scope", "source_layout", "source_layouts", "source_type_id"]


@cache
def source_layout(format_name: str) -> Layout:
    """The one-row layout of a built-in format, or of a type of floats."""
    (source,) = check_text(source_texts()[format_name], format_name + SUFFIX, None)
    return source


@cache
def builtin_layout(name: str) -> Layout:
    (layout,) = check_text(builtin_texts("layouts")[name], name + SUFFIX, builtin_scope())
    return layout


def builtin_scope() -> Scope:
    return Scope(source_texts(), source_layout)


def source_layouts() -> Mapping[int, Layout]:
    """The one-row layout of each built-in format, by GGUF type id."""
    sources = map(source_layout, builtin_texts("formats"))
    return {source.type_id: source for source in sources if source.type_id is not None}


def builtin_layouts() -> Mapping[str, Layout]:
    """The built-in multi-row layouts, by name."""
    return {name: builtin_layout(name) for name in builtin_texts("layouts")}


def source_type_id(layout: Layout) -> int | None:
    """The GGUF type that a layout is packed from, judged by formula and source addresses alone."""
    wanted = meaning(layout.source or layout)
    # The name is only a hint, which usually saves parsing the other formats.
    names = sorted(source_texts(), key=lambda name: name != layout.format.name)
    return next((source.type_id for source in map(source_layout, names) if meaning(source) == wanted), None)
