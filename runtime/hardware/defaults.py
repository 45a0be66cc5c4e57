"""The defaults in each target's record, and those in defaults.toml, which name formats."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from layoutc.compiler.attention.cache_types import PIECE, CacheTypes, parse_cache_types
from layoutc.compiler.schedule import Schedule
from layoutc.compiler.targets import target_named
from layoutc.grammars import builtin_texts

if TYPE_CHECKING:
    from layoutc.compiler.model import Layout

FEWEST_HEAD_ROWS, MOST_HEAD_TOKENS = 8192, 4  # for --fast-head, as in the bridge
FEWEST_FLOAT_ROWS = 64  # likewise
_HEAD_TILE_ROWS = 4  # a whole tile is finished for one of its rows, so tiles are as small as a register allows


@cache
def _by_name() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("defaults.toml").read_text())


def _choice(source: "Layout", target: str) -> dict[str, Any]:
    record = target_named(target)
    choice: dict[str, Any] = {"rows": record.rows, "chunk": record.chunk}
    for scope in ("all", record.architecture or target, target):
        choice |= _by_name().get(scope, {}).get("formats", {}).get(source.format.name, {})
    return choice


@cache
def default_layout(source: "Layout", target: str, rows: int | None = None) -> "Layout":
    """The interleave of a built-in one-row layout for this target, or the same with another count of rows."""
    from layoutc.compiler.language import interleave

    choice = _choice(source, target)
    return interleave(source, rows or choice["rows"], choice["chunk"])


def head_formats() -> tuple[str, ...]:
    return tuple(_by_name()["high_bits"])


@cache
def head_layout(source: "Layout", target: str) -> "Layout":
    """With bit planes, for one of the `head_formats`."""
    from layoutc.compiler.language import interleave

    high = _by_name()["high_bits"][source.format.name]
    return interleave(source, _HEAD_TILE_ROWS, _choice(source, target)["chunk"], high=high)


def reason_to_stay_plain(source: "Layout", target: str) -> str | None:
    """Why llama.cpp's own kernel is the better one for this format, if it is."""
    reason: str | None = _choice(source, target).get("plain")
    return reason


def float_formats(target: str) -> tuple[str, ...]:
    """The types of float weights that the bridge multiplies."""
    return tuple(_by_name()["floats"].get(target, ()))


def are_matrices_of_floats(type_name: str, rows: int, k: int) -> bool:
    """Such as the bridge could multiply."""
    return type_name in builtin_texts("floats") and rows >= FEWEST_FLOAT_ROWS and k % PIECE == 0


def multiplies_floats(target: str, type_name: str, rows: int, k: int) -> bool:
    return type_name in float_formats(target) and are_matrices_of_floats(type_name, rows, k)


def most_against_narrow_sums(source: "Layout", target: str) -> int | None:
    """Tokens. For more, a ggml that sums these floats in 16 bits is faster."""
    most: int | None = _by_name()["narrow_sums"].get(target, {}).get(source.format.name)
    return most


def float_layouts(target: str) -> tuple["Layout", ...]:
    """The interleaves of floats that `rewrite` chooses by itself."""
    from layoutc.compiler.language.builtin import source_layout

    sources = map(source_layout, builtin_texts("floats"))
    return tuple(default_layout(each, target) for each in sources if not reason_to_stay_plain(each, target))


def fewest_mapped_tokens(source: "Layout", target: str) -> int:
    """For fewer, llama.cpp's own kernel may be faster than ours for weights that stay in their source order."""
    by_tokens = _by_name()["mapped"].get(target, {}).items()
    return next((int(tokens) for tokens, names in by_tokens if source.format.name in names), 1)


def default_layouts(target: str) -> tuple["Layout", ...]:
    from layoutc.compiler.language.builtin import source_layouts

    return tuple(default_layout(source, target) for source in source_layouts().values())


def common_caches() -> tuple[CacheTypes, ...]:
    return tuple(map(parse_cache_types, _by_name()["caches"]))


def default_schedule(target: str) -> Schedule:
    return target_named(target).schedule
