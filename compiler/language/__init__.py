"""The front end: layout text to checked address tables. Mistakes raise one LayoutcError that lists them all."""

from layoutc.compiler.language.builtin import builtin_scope
from layoutc.compiler.language.declarations import Scope, check_text
from layoutc.compiler.language.shorthand import default_name
from layoutc.compiler.model import Layout
from layoutc.errors import LayoutcError, printable

__all__ = ["interleave", "parse", "parse_standalone"]


def parse(text: str, filename: str) -> tuple[Layout, ...]:
    """Every layout that the text declares, in order. The built-in formats are in scope."""
    return check_text(text, filename, builtin_scope())


def parse_standalone(text: str, filename: str) -> tuple[Layout, ...]:
    """For text from a model file, which must mean the same to every release: no built-ins and no shorthand."""
    return check_text(text, filename, None)


def interleave(source: Layout, rows: int, chunk: int, name: str | None = None, high: int = 0) -> Layout:
    """What `layout NAME = interleave FORMAT rows ROWS chunk CHUNK high HIGH;` gives for the format of `source`."""
    if name is None:
        name = default_name(source.format, rows, chunk, high)
    if not name.isidentifier():
        raise LayoutcError(f"'{printable(name)}' cannot name a layout: use only letters, digits and underscores")
    text = (
        f"layout {name} = interleave {source.format.name} rows {rows} chunk {chunk}{f' high {high}' if high else ''};"
    )
    (layout,) = check_text(text, name, Scope([source.format.name], lambda _: source.source or source))
    return layout
