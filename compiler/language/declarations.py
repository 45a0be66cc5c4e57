"""Checks a whole text: gives each layout its format and its source, whatever their order."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from lark import Token

from layoutc.compiler.language import limits, planes, shorthand, syntax
from layoutc.compiler.language.addresses import address_tables
from layoutc.compiler.language.diagnostics import Diagnostics, Mistake, power_of_two, unknown
from layoutc.compiler.language.formats import check_format
from layoutc.compiler.language.parser import read_declarations
from layoutc.compiler.language.placement import layout_axes
from layoutc.compiler.language.printing import body_text
from layoutc.compiler.model import Format, Layout

# A layout's header is NAME.h. Under one of these names it would hide a header that the generated C includes.
_SYSTEM_HEADERS = (
    "arm_neon",
    "features",
    "float",
    "immintrin",
    "limits",
    "math",
    "stddef",
    "stdint",
    "stdlib",
    "string",
)


@dataclass(frozen=True)
class Scope:
    """The formats that a text may use without declaring them."""

    names: Collection[str]
    source: Callable[[str], Layout]


def check_text(text: str, filename: str, scope: Scope | None) -> tuple[Layout, ...]:
    """With no scope the text must stand alone: it may use neither outside formats nor the shorthand."""
    diagnostics = Diagnostics(text, filename)
    layouts: tuple[Layout, ...] = ()
    with diagnostics.recovering():
        layouts = _Checker(diagnostics, scope).check(read_declarations(diagnostics))
    diagnostics.raise_if_any()
    return layouts


class _Checker:
    def __init__(self, diagnostics: Diagnostics, scope: Scope | None) -> None:
        self._diagnostics = diagnostics
        self._scope = scope
        # By format name. None stands for a declaration that has an error.
        self._formats: dict[str, Format | None] = {}
        self._sources: dict[str, Layout | None] = {}
        self._unreadable: list[syntax.Unreadable] = []
        self._addresses = 0

    def check(self, declarations: list[syntax.Declaration]) -> tuple[Layout, ...]:
        self._unreadable = [item for item in declarations if isinstance(item, syntax.Unreadable)]
        for item in declarations:
            if isinstance(item, syntax.FormatDeclaration):
                with self._diagnostics.recovering():
                    self._declare_format(item)
        written = [item for item in declarations if isinstance(item, syntax.LayoutDeclaration)]
        self._check_names([item.name for item in written])
        layouts: list[Layout | None] = [None] * len(written)
        for index, item in sorted(enumerate(written), key=lambda pair: not _may_be_source(pair[1])):
            with self._diagnostics.recovering():
                layouts[index] = self._layout(item)
        return tuple(layout for layout in layouts if layout)

    def _declare_format(self, declaration: syntax.FormatDeclaration) -> None:
        if declaration.name in self._formats:
            raise Mistake(declaration.name, f"the format {declaration.name} is declared twice")
        self._formats[declaration.name] = None
        self._formats[declaration.name] = check_format(declaration, self._diagnostics)

    def _check_names(self, names: list[Token]) -> None:
        """Layout names become C identifiers and file names, on file systems that may ignore case."""
        seen: dict[str, Token] = {}
        for name in names:
            first = seen.setdefault(name.lower(), name)
            if first is not name:
                place = self._diagnostics.position(first)
                self._diagnostics.add(name, f"there is already a layout named {first} (at {place})")
            elif name.startswith("_"):
                self._diagnostics.add(name, "a layout's name must start with a letter")
            elif name.lower() in _SYSTEM_HEADERS:
                self._diagnostics.add(name, f"{name}.h would hide the C header of that name; choose another")

    def _layout(self, declaration: syntax.LayoutDeclaration) -> Layout | None:
        name = declaration.format
        format = self._format(name)
        rows = power_of_two("rows", declaration.rows, 1, limits.ROWS) if declaration.rows else 1
        if format is None:
            return None
        if _may_be_source(declaration) and name in self._formats and name not in self._sources:
            self._sources[name] = None
            self._sources[name] = self._build(declaration, format, rows)
            return self._sources[name]
        floats = next((array for array in format.arrays if array.is_float and array.per_weight), None)
        if floats and not format.is_floats:
            cause = f"{floats.name} is {floats.kind} and depends on k0, so {name} cannot be interleaved"
            raise Mistake(name, f"{cause}; weights are uN or iN, unless they are 32 plain floats")
        layout = self._build(declaration, format, rows)
        source = self._source(name, format)
        return replace(layout, source=source) if layout and source else None

    def _format(self, name: Token) -> Format | None:
        if name in self._formats:
            return self._formats[name]
        if any(item.keyword != "layout" and item.name in (name, "") for item in self._unreadable):
            return None
        if self._scope and name in self._scope.names:
            return self._scope.source(str(name)).format
        raise unknown("format", name, dict.fromkeys([*self._formats, *(self._scope.names if self._scope else ())]))

    def _source(self, name: Token, format: Format) -> Layout | None:
        if name in self._sources:
            return self._sources[name]
        if self._scope and name in self._scope.names and self._scope.source(str(name)).format == format:
            return self._scope.source(str(name))
        if self._unreadable:
            return None
        raise Mistake(name, f"{name} has no one-row layout to pack from; add `layout NAME of {name} {{ ... }}`")

    def _build(self, declaration: syntax.LayoutDeclaration, format: Format, rows: int) -> Layout | None:
        name = declaration.name
        type_id = int(declaration.type_id) if declaration.type_id else None
        if declaration.type_id and int(declaration.type_id) > limits.TYPE_ID:
            self._diagnostics.add(declaration.type_id, f"a type id may be at most {limits.TYPE_ID}")
        self._check_size(declaration.rows or name, format, rows)
        if isinstance(declaration, syntax.Shorthand):
            declaration = self._expand(declaration, format, rows)
        tables = address_tables(declaration, format, rows, self._diagnostics)
        if tables is None:
            return None
        body = body_text(declaration.sections, layout_axes(format, rows))
        if len(body) > limits.LONG_FORM_LENGTH:
            raise Mistake(name, f"a layout's long form may have at most {limits.LONG_FORM_LENGTH} characters")
        return Layout(str(name), format, rows, tables.address, tables.inverted, None, type_id, body, tables.low_bits)

    def _check_size(self, where: Token, format: Format, rows: int) -> None:
        weights, size = rows * format.block_size, rows * format.block_bytes
        if weights > limits.TILE_WEIGHTS or size > limits.TILE_BYTES:
            allowed = f"{limits.TILE_WEIGHTS} weights and {limits.TILE_BYTES} bytes"
            raise Mistake(where, f"this tile has {weights} weights in {size} bytes, and the limits are {allowed}")
        self._addresses += weights * sum(array.bits for array in format.arrays)
        if self._addresses > limits.ADDRESSES:
            self._diagnostics.stop(where, "together these layouts are too large for one file; split it into several")

    def _expand(self, declaration: syntax.Shorthand, format: Format, rows: int) -> syntax.LongForm:
        if self._scope is None:
            raise Mistake(declaration.name, "a model file must hold the long form of a layout, not the shorthand")
        chunk = power_of_two("chunk", declaration.chunk, 1, format.block_size)
        if declaration.high:
            sections = shorthand.expand_planes(format, rows, chunk, planes.high_bits(declaration.high, format))
        else:
            sections = shorthand.expand(format, rows, chunk)
        return syntax.LongForm(declaration.name, declaration.format, declaration.rows, declaration.type_id, sections)


def _may_be_source(declaration: syntax.LayoutDeclaration) -> bool:
    if not isinstance(declaration, syntax.LongForm):
        return False
    return int(declaration.rows or 1) == 1 and not any(section.bar for section in declaration.sections)
