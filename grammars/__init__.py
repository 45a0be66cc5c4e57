"""The grammar, and the built-in formats and layouts. Each built-in is one file, found by listing its folder."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Literal

__all__ = ["SUFFIX", "builtin_texts", "grammar_text", "source_texts"]

SUFFIX = ".layout"
_FOLDER = Path(__file__).parent


def grammar_text() -> str:
    return (_FOLDER / "layout.lark").read_text("utf-8")


@cache
def builtin_texts(folder: Literal["formats", "floats", "layouts"]) -> Mapping[str, str]:
    """The text of each file, by the name of the format or layout that it declares."""
    return {path.stem: path.read_text("utf-8") for path in sorted((_FOLDER / folder).glob(f"*{SUFFIX}"))}


def source_texts() -> Mapping[str, str]:
    """Of every type of weights: the formats, and the floats."""
    return {**builtin_texts("formats"), **builtin_texts("floats")}
