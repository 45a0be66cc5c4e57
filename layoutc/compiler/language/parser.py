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
    return [_read(code[:end].rstrip(), start, diagnostics) for start, end in spans if code[start:end].strip()]


def _read(code: str, start: int, diagnostics: Diagnostics) -> syntax.Declaration:
    """The declaration that runs from `start` to the end of `code`."""
    head = _HEAD.match(code, start)
    try:
        declaration: syntax.Declaration = _parse(code, start, "declaration")
    except Mistake as mistake:
        diagnostics.add(mistake.offset, str(mistake))
        if head and "{" in code[start : mistake.offset] and code.endswith("}"):
            _check_remaining_statements(code, mistake.offset, f"{head[1]}_body", diagnostics)
        return syntax.Unreadable(head[1], head[2]) if head else syntax.Unreadable("", "")
    return declaration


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
