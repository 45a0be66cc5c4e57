"""Text to syntax tree. Declarations are parsed one by one, so that an error in one hides nothing in the others."""

import re
from functools import cache
from itertools import chain, pairwise
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedToken, v_args

from layoutc.compiler.language import limits, syntax
from layoutc.compiler.language.diagnostics import Diagnostics, Mistake, suggestion
from layoutc.grammars import grammar_text

_HEAD = re.compile(r"\b(format|layout)\s+(\w+)")
# What follows the keyword tells the two apart, even where the keyword is misspelt.
_MISSPELT_HEAD = re.compile(r"\w+\s+(?P<name>\w+)\s*(?:(?P<format>\[\s*\d+\s*\])|of\b|=\s*interleave\b)")
_END = re.compile(r"[;}]\s*")
_LABEL = re.compile(r"\b([A-Za-z_]\w*)\s*$")
_LONG_WORD = re.compile(rf"\w{{{limits.WORD_LENGTH + 1}}}")
_TERMINAL_WORDS = {
    "NAME": "a name",
    "INT": "a whole number",
    "NUMBER": "a number",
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
    variable = syntax.Variable
    layout = syntax.LongForm
    shorthand = syntax.Shorthand
    piece = syntax.Piece
    digit_range = syntax.DigitRange
    format_body = layout_body = names = product = pins = pin = bits = digits = staticmethod(_tuple)

    def table(self, name: Token, *entries: int) -> syntax.Table:
        return syntax.Table(name, entries)

    def entry(self, sign: Token | None, magnitude: Token) -> int:
        return _sign(sign) * int(magnitude)

    def sum(self, *children: Any) -> syntax.Sum:
        return syntax.Sum(tuple(zip(map(_sign, children[::2]), children[1::2], strict=True)))

    def section(self, label: Token, *items: syntax.Item) -> syntax.Section:
        return syntax.Section(label, items)

    def group(self, *items: syntax.Item) -> syntax.Group:
        return syntax.Group(items)

    def repeat(self, *children: Any) -> syntax.Repeat:
        return syntax.Repeat(tuple(chain(*children[:-1])), children[-1])


def _sign(sign: Token | None) -> int:
    return -1 if sign == "-" else 1


@cache
def _lark() -> Lark:
    starts = ["declaration", "format_body", "layout_body"]
    return Lark(grammar_text(), parser="lalr", start=starts, transformer=_TreeBuilder())


def read_declarations(diagnostics: Diagnostics) -> list[syntax.Declaration]:
    if len(diagnostics.text) > limits.TEXT_LENGTH:
        raise Mistake(0, f"the text is longer than {limits.TEXT_LENGTH} characters; split it into several files")
    code = re.sub(r"#.*", lambda comment: " " * len(comment[0]), diagnostics.text)
    if word := _LONG_WORD.search(code):
        raise Mistake(word.start(), f"a name or a number may have at most {limits.WORD_LENGTH} characters")
    starts = [head.start() for head in _HEAD.finditer(code)]
    if len(starts) > limits.DECLARATIONS:
        raise Mistake(starts[limits.DECLARATIONS], f"a file may hold at most {limits.DECLARATIONS} declarations")
    spans = pairwise([0, *starts, len(code)])
    return [declaration for start, end in spans for declaration in _read(code[:end].rstrip(), start, diagnostics)]


def _read(code: str, start: int, diagnostics: Diagnostics) -> list[syntax.Declaration]:
    """What runs from `start` to the end of `code`: one declaration, unless a misspelt keyword starts another."""
    if not code[start:]:
        return []
    try:
        return [_parse(code, start, "declaration")]
    except Mistake as mistake:
        offset, message = mistake.offset, str(mistake)
    later_heads = (end.end() for end in _END.finditer(code, start))
    cut = next((at for at in later_heads if at >= offset and _MISSPELT_HEAD.match(code, at)), None)
    if cut == offset:
        return _read(code[:cut].rstrip(), start, diagnostics) + _read(code, cut, diagnostics)
    diagnostics.add(offset, message)
    own = code[:cut].rstrip()
    unreadable = _unreadable(own[start:].lstrip())
    if unreadable.keyword and "{" in code[start:offset] and own.endswith("}"):
        _check_remaining_statements(own, offset, f"{unreadable.keyword}_body", diagnostics)
    return [unreadable, *([] if cut is None else _read(code, cut, diagnostics))]


def _unreadable(code: str) -> syntax.Unreadable:
    if head := _HEAD.match(code):
        return syntax.Unreadable(head[1], head[2])
    if head := _MISSPELT_HEAD.match(code):
        return syntax.Unreadable("format" if head["format"] else "layout", head["name"])
    return syntax.Unreadable("", "")


def _check_remaining_statements(code: str, offset: int, rule: str, diagnostics: Diagnostics) -> None:
    while start := code.find(";", offset) + 1:
        try:
            _parse(code, start, rule)
            return
        except Mistake as mistake:
            diagnostics.add(mistake.offset, str(mistake))
            offset = max(mistake.offset, start)


def _parse(code: str, start: int, rule: str) -> Any:
    _check_nesting(code, start)
    parser: Any = _lark().parse_interactive(" " * start + code[start:], rule)  # padded, so tokens keep their offsets
    try:
        return parser.resume_parse()
    except (UnexpectedCharacters, UnexpectedToken) as error:
        at_end = isinstance(error, UnexpectedToken) and error.token.type == "$END"
        offset = len(code) if at_end else error.pos_in_stream or 0
        terminals = parser.accepts()
    if code.startswith(":", offset) and {"AT", "SEMICOLON"} <= terminals and (label := _LABEL.search(code, 0, offset)):
        raise Mistake(label.start(), f"expected ';' before the section {label[1]}")
    raise Mistake(offset, _unexpected(code[offset:], terminals))


def _check_nesting(code: str, start: int) -> None:
    depth = 0
    for bracket in re.finditer(r"[(){}]", code[start:]):
        depth += 1 if bracket[0] in "({" else -1
        if depth > limits.NESTING:
            raise Mistake(start + bracket.start(), f"braces and parentheses may nest at most {limits.NESTING} deep")


def _unexpected(rest: str, terminals: set[str]) -> str:
    *others, last = sorted(_spell(terminal) for terminal in terminals)
    expected = f"expected {', '.join(others)} or {last}" if others else f"expected {last}"
    found = re.match(r"\w+|.", rest)
    if found is None:
        return f"the declaration is unfinished: {expected}"
    code_point = "" if found[0].isascii() else f" (U+{ord(max(found[0])):04X} is not ASCII)"
    keywords = re.findall(r"'(\w+)'", expected)
    return f"{expected}, not '{found[0]}'{code_point}{suggestion(found[0], keywords)}"


def _spell(terminal: str) -> str:
    if terminal in _TERMINAL_WORDS:
        return _TERMINAL_WORDS[terminal]
    return "'" + _lark().get_terminal(terminal).pattern.value.removesuffix(r"\b") + "'"
