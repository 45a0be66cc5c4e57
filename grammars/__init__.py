"""The grammar, and the built-in formats and layouts. Each built-in is one file, found by listing its folder."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Literal

__all__ = ["SUFFIX", "builtin_texts", "grammar_text", "why_out_of_reach"]

SUFFIX = ".layout"
_FOLDER = Path(__file__).parent


def grammar_text() -> str:
    return (_FOLDER / "layout.lark").read_text("utf-8")


@cache
def builtin_texts(folder: Literal["formats", "floats", "layouts"]) -> Mapping[str, str]:
    """The text of each file, by the name of the format or layout that it declares."""
    return {path.stem: path.read_text("utf-8") for path in sorted((_FOLDER / folder).glob(f"*{SUFFIX}"))}


@cache
def _needs() -> Mapping[str, str]:
    return tomllib.loads((_FOLDER / "out_of_reach.toml").read_text("utf-8"))


def why_out_of_reach(format_name: str) -> str | None:
    """Why no layout can describe the GGUF type of this name, if that is so."""
    name = format_name.upper()
    return f"{name} uses {_needs()[name]}, which the layout language cannot describe" if name in _needs() else None
