"""The self-contained text of a layout, and its digest: what a rewritten file records about it."""

from dataclasses import replace

from layoutc.compiler.language.builtin import source_type_id
from layoutc.compiler.language.identity import digest
from layoutc.compiler.language.printing import format_text
from layoutc.compiler.model import Layout

__all__ = ["canonical_text", "digest", "layout_text"]


def canonical_text(layout: Layout) -> str:
    """The format, its source layout with the GGUF type id, and the layout, all in long form."""
    source = layout.source or layout
    if (type_id := source_type_id(source)) is not None:
        source = replace(source, type_id=type_id)
    if layout.source is None:
        return f"{format_text(layout.format)}\n{layout_text(source)}"
    if source.name.lower() == layout.name.lower():  # possible where the source is built in
        source = replace(source, name="plain" if layout.name.lower() == "source" else "source")
    return f"{format_text(layout.format)}\n{layout_text(source)}\n{layout_text(layout)}"


def layout_text(layout: Layout) -> str:
    """The long form of the layout alone."""
    rows = f" rows {layout.rows}" if layout.rows > 1 else ""
    type_id = "" if layout.type_id is None else f" type {layout.type_id}"
    return f"layout {layout.name} of {layout.format.name}{rows}{type_id} {{\n{layout.body}}}\n"
