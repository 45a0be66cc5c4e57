"""Collects the mistakes in a text, and words them with file, line, column and the line itself."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from lark import Token

from layoutc.compiler.language import limits
from layoutc.errors import LayoutcError, printable

_SHOWN = 120  # characters on each side of a mistake, should its line be long


class Mistake(Exception):
    """Abandons one statement. `Diagnostics.recovering` records it and goes on to the next."""

    def __init__(self, where: Token | int, message: str) -> None:
        super().__init__(message)
        self.offset = offset_of(where)


class Diagnostics:
    def __init__(self, text: str, filename: str) -> None:
        self.text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
        self.filename = filename
        self._found: list[tuple[int, str]] = []

    @property
    def count(self) -> int:
        return len(self._found)

    def add(self, where: Token | int, message: str) -> None:
        self._found.append((offset_of(where), message))
        if self.count >= limits.ERRORS:
            raise LayoutcError(f"{self._report()}\n{printable(self.filename)}: stopped after {self.count} errors")

    def stop(self, where: Token | int, message: str) -> NoReturn:
        """For a mistake that all that follows would only repeat."""
        self.add(where, message)
        raise LayoutcError(self._report())

    @contextmanager
    def recovering(self) -> Iterator[None]:
        try:
            yield
        except Mistake as mistake:
            self.add(mistake.offset, str(mistake))

    def raise_if_any(self) -> None:
        if self._found:
            raise LayoutcError(self._report())

    def position(self, where: Token | int) -> str:
        offset = offset_of(where)
        line = self.text.count("\n", 0, offset) + 1
        return f"{line}:{offset - self._line_start(offset) + 1}"

    def _line_start(self, offset: int) -> int:
        return self.text.rfind("\n", 0, offset) + 1

    def _report(self) -> str:
        return "\n".join(self._describe(*found) for found in sorted(self._found))

    def _describe(self, offset: int, message: str) -> str:
        before = _shown(self.text[max(self._line_start(offset), offset - _SHOWN) : offset])
        after = _shown(self.text[offset : offset + _SHOWN].partition("\n")[0])
        heading = printable(f"{self.filename}:{self.position(offset)}: {message}")
        return f"{heading}\n    {before}{after}\n    {' ' * len(before)}^"


def suggestion(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """The ending of a message about a misspelt word: the likeliest spelling, or else `otherwise`."""
    spellings = {name.lower(): str(name) for name in known}
    matches = difflib.get_close_matches(word.lower(), spellings, n=1)
    return f"; did you mean {spellings[matches[0]]}?" if matches else otherwise


def unknown(kind: str, name: Token, known: Iterable[str]) -> Mistake:
    names = list(known)
    choices = f"; the {kind}s are {', '.join(names)}" if names else ""
    return Mistake(name, f"there is no {kind} named {name}{suggestion(name, names, choices)}")


def power_of_two(what: str, number: Token, least: int, greatest: int) -> int:
    value = int(number)
    if value.bit_count() != 1 or not least <= value <= greatest:
        raise Mistake(number, f"{what} must be a power of two from {least} to {greatest}, not {value}")
    return value


def offset_of(where: Token | int) -> int:
    return where if isinstance(where, int) else where.start_pos or 0


def _shown(text: str) -> str:
    return printable(text.replace("\t", " "))
