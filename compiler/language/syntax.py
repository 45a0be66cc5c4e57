"""The syntax tree. Names and numbers stay tokens, which know their place in the text."""

from dataclasses import dataclass

from lark import Token


@dataclass(frozen=True)
class DigitRange:
    """`k3`, `k7:5` or `k`."""

    first: Token
    last: Token | None


@dataclass(frozen=True)
class Arrays:
    type: Token
    names: tuple[Token, ...]
    digits: tuple[DigitRange, ...] | None


@dataclass(frozen=True)
class Table:
    name: Token
    entries: tuple[float, ...]


@dataclass(frozen=True)
class Codebook:
    """A table of rows. Each is a word, whose hexadecimal digits pick levels."""

    name: Token
    levels: tuple[int, ...]
    rows: tuple[Token, ...]


@dataclass(frozen=True)
class Column:
    """`[k2:0]`, or `[k7:4 - 10]`."""

    digits: DigitRange
    first: int


@dataclass(frozen=True)
class Mention:
    """`name`, `name[index]` or `name[index][column]`."""

    name: Token
    index: Token | None
    column: Column | None


@dataclass(frozen=True)
class Sum:
    products: tuple[tuple[int, tuple["Token | Mention | Sum", ...]], ...]  # each with its sign


@dataclass(frozen=True)
class Formula:
    keyword: Token
    sum: Sum


@dataclass(frozen=True)
class FormatDeclaration:
    name: Token
    block_size: Token
    members: tuple[Arrays | Table | Codebook | Formula, ...]


@dataclass(frozen=True)
class Piece:
    """Some bits of one element: `sc@k7=1.5:4^2`."""

    array: Token
    pins: tuple[tuple[DigitRange, Token], ...]
    bits: tuple[Token, Token | None] | None
    xor: Token | None


@dataclass(frozen=True)
class Group:
    items: tuple["Item", ...]


@dataclass(frozen=True)
class Repeat:
    digits: tuple[DigitRange, ...]
    item: Group | Piece


Item = Piece | Group | Repeat


@dataclass(frozen=True)
class Section:
    label: Token
    items: tuple[Item, ...]
    bar: Token | None = None  # the low plane starts here


@dataclass(frozen=True)
class LongForm:
    name: Token
    format: Token
    rows: Token | None
    type_id: Token | None
    sections: tuple[Section, ...]


@dataclass(frozen=True)
class Shorthand:
    name: Token
    format: Token
    rows: Token
    chunk: Token
    high: Token | None
    type_id: Token | None


@dataclass(frozen=True)
class Unreadable:
    """A declaration with a syntax error. Whatever depends on it goes unchecked, rather than repeat that error."""

    keyword: str
    name: str


LayoutDeclaration = LongForm | Shorthand
Declaration = FormatDeclaration | LayoutDeclaration | Unreadable
