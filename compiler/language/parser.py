"""Text to syntax tree. Declarations are parsed one by one, so that an error in one hides nothing in the others."""

from bisect import bisect_right
from functools import cache
from itertools import chain, pairwise
from typing import Any, cast

from lark import Lark, TextSlice, Token, Transformer, UnexpectedCharacters, UnexpectedToken, v_args

from layoutc.compiler.language import limits, syntax
from layoutc.compiler.language.diagnostics import Diagnostics, Mistake, offset_of, suggestion
from layoutc.grammars import grammar_text

_Words = tuple[Token, ...]
_KEYWORDS = ("format", "layout")
_TERMINAL_WORDS = {
    "NAME": "a name",
    "INT": "a whole number",
    "NUMBER": "a number",
    "ROW": "a row of the digits 0-9 and a-f",
    "SIGN": "a sign",
    "$END": "'format' or 'layout'",
}


def _tuple(*children: Any) -> tuple[Any, ...]:
    return children


@v_args(inline=True)
class _TreeBuilder(Transformer[Token, Any]):
    format = syntax.FormatDeclaration
    arrays = syntax.Arrays
    formula = syntax.Formula
    variable = syntax.Mention
    layout = syntax.LongForm
    shorthand = syntax.Shorthand
    piece = syntax.Piece
    digit_range = syntax.DigitRange
    format_body = layout_body = names = levels = product = pins = pin = bits = digits = words = staticmethod(_tuple)

    def table(self, name: Token, *entries: float) -> syntax.Table:
        return syntax.Table(name, entries)

    def entry(self, sign: Token | None, magnitude: Token) -> float:
        return _sign(sign) * float(magnitude)

    def codebook(self, name: Token, levels: tuple[int, ...], *rows: Token) -> syntax.Codebook:
        return syntax.Codebook(name, levels, rows)

    def level(self, sign: Token | None, magnitude: Token) -> int:
        return _sign(sign) * int(magnitude)

    def column(self, digits: syntax.DigitRange, sign: Token | None, offset: Token | None) -> syntax.Column:
        return syntax.Column(digits, -_sign(sign) * int(offset or 0))

    def sum(self, *children: Any) -> syntax.Sum:
        return syntax.Sum(tuple(zip(map(_sign, children[::2]), children[1::2], strict=True)))

    def section(self, bar: Token | None, label: Token, *items: syntax.Item) -> syntax.Section:
        return syntax.Section(label, items, bar)

    def group(self, *items: syntax.Item) -> syntax.Group:
        return syntax.Group(items)

    def repeat(self, *children: Any) -> syntax.Repeat:
        return syntax.Repeat(tuple(chain(*children[:-1])), children[-1])


def _sign(sign: Token | None) -> int:
    return -1 if sign == "-" else 1


@cache
def _lark() -> Lark:
    starts = ["words", "declaration", "format_body", "layout_body"]
    return Lark(grammar_text(), parser="lalr", start=starts, transformer=_TreeBuilder())


def read_declarations(diagnostics: Diagnostics) -> list[syntax.Declaration]:
    if len(diagnostics.text) > limits.TEXT_LENGTH:
        raise Mistake(0, f"the text is longer than {limits.TEXT_LENGTH} characters; split it into several files")
    words = cast(_Words, _lark().parse(diagnostics.text, "words"))
    starts: list[int] = []
    for index, word in enumerate(words):
        if len(word) > limits.WORD_LENGTH:
            raise Mistake(word, f"a name or a number may have at most {limits.WORD_LENGTH} characters")
        if _is_head(words[index : index + 2]) and index - 1 not in starts[-1:]:  # else it is the name
            starts.append(index)
    if len(starts) > limits.DECLARATIONS:
        raise Mistake(words[starts[limits.DECLARATIONS]], f"a file may hold at most {limits.DECLARATIONS} declarations")
    spans = pairwise([0, *starts, len(words)])
    return [declaration for start, end in spans for declaration in _read(words[start:end], diagnostics)]


def _is_head(words: _Words) -> bool:
    return len(words) > 1 and words[0] in _KEYWORDS and words[1].type == "WORD"


def _meant_keyword(words: _Words) -> str:
    """What follows the name tells a format from a layout, even where the keyword is misspelt."""
    if any(word.type != "WORD" for word in words[:2]):
        return ""
    match words[2:5]:
        case ["[", size, "]"] if size.isdecimal():
            return "format"
        case ["of", *_] | ["=", "interleave", *_]:
            return "layout"
    return ""


def _read(words: _Words, diagnostics: Diagnostics) -> list[syntax.Declaration]:
    """One declaration, unless a misspelt keyword starts another."""
    if not words:
        return []
    try:
        return [_parse(words, "declaration", diagnostics.text)]
    except Mistake as mistake:
        offset, message = mistake.offset, str(mistake)
    later = (at for at in range(1, len(words)) if words[at - 1] in (";", "}") and offset_of(words[at]) >= offset)
    cut = next((at for at in later if _meant_keyword(words[at : at + 5])), len(words))
    own, rest = words[:cut], words[cut:]
    if rest and offset_of(rest[0]) == offset:
        return _read(own, diagnostics) + _read(rest, diagnostics)
    diagnostics.add(offset, message)
    keyword = str(own[0]) if _is_head(own) else _meant_keyword(own)
    if keyword and own[-1] == "}" and any(word == "{" and offset_of(word) < offset for word in own):
        _check_remaining_statements(own, offset, f"{keyword}_body", diagnostics)
    return [syntax.Unreadable(keyword, str(own[1]) if keyword else ""), *_read(rest, diagnostics)]


def _check_remaining_statements(words: _Words, offset: int, rule: str, diagnostics: Diagnostics) -> None:
    for index, word in enumerate(words):
        if word == ";" and offset_of(word) >= offset:
            try:
                _parse(words[index + 1 :], rule, diagnostics.text)
                return
            except Mistake as mistake:
                diagnostics.add(mistake.offset, str(mistake))
                offset = mistake.offset


def _parse(words: _Words, rule: str, text: str) -> Any:
    _check_nesting(words)
    end = _end_of(words[-1])
    parser: Any = _lark().parse_interactive(TextSlice(text, offset_of(words[0]), end), rule)
    try:
        return parser.resume_parse()
    except (UnexpectedCharacters, UnexpectedToken) as error:
        at_end = isinstance(error, UnexpectedToken) and error.token.type == "$END"
        offset = end if at_end else error.pos_in_stream or 0
        terminals = parser.accepts()
    at = bisect_right(words, offset, key=_end_of)
    found = "" if at_end else text[offset : _end_of(words[at])]
    if found == ":" and {"AT", "SEMICOLON"} <= terminals and words[at - 1].isidentifier():
        raise Mistake(words[at - 1], f"expected ';' before the section {words[at - 1]}")
    raise Mistake(offset, _unexpected(found, terminals))


def _end_of(word: Token) -> int:
    return offset_of(word) + len(word)


def _check_nesting(words: _Words) -> None:
    depth = 0
    for word in words:
        depth += (word in ("(", "{")) - (word in (")", "}"))
        if depth > limits.NESTING:
            raise Mistake(word, f"braces and parentheses may nest at most {limits.NESTING} deep")


def _unexpected(found: str, terminals: set[str]) -> str:
    *others, last = sorted(map(_spell, terminals))
    expected = f"expected {', '.join(others)} or {last}" if others else f"expected {last}"
    if not found:
        return f"the declaration is unfinished: {expected}"
    code_point = "" if found.isascii() else f" (U+{ord(max(found)):04X} is not ASCII)"
    keywords = [word for word in expected.split("'")[1::2] if word.isalpha()]
    return f"{expected}, not '{found}'{code_point}{suggestion(found, keywords)}"


def _spell(terminal: str) -> str:
    if terminal in _TERMINAL_WORDS:
        return _TERMINAL_WORDS[terminal]
    return "'" + _lark().get_terminal(terminal).pattern.value.removesuffix(r"\b") + "'"
