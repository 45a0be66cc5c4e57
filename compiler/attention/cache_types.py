"""The types that a KV cache may have: every built-in format with blocks of 32. Importing this parses none."""

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from layoutc.errors import LayoutcError
from layoutc.grammars import SUFFIX, source_texts

if TYPE_CHECKING:
    from layoutc.compiler.model import Layout

PIECE = 32  # the values of a cell that a kernel unpacks at once


class CacheTypes(NamedTuple):
    key: str
    value: str

    def __str__(self) -> str:
        return self.key if self.key == self.value else f"{self.key}/{self.value}"


def parse_cache_types(text: str) -> CacheTypes:
    """`KEY/VALUE`, or one name for both."""
    key, slash, value = text.lower().partition("/")
    types = CacheTypes(key, value if slash else key)
    for name in types:
        if not _is_cache_type(name):
            raise LayoutcError(f"there is no cache type {name!r}; choose from {', '.join(cache_type_names())}")
    return types


def cache_type_names() -> tuple[str, ...]:
    """This parses every built-in format, so a command that is to start fast must not call it."""
    return tuple(filter(_is_cache_type, _texts()))


@cache
def cache_layout(name: str) -> "Layout":
    from layoutc.compiler.language.declarations import check_text

    (layout,) = check_text(_texts()[name], name + SUFFIX, None)
    return layout


def _is_cache_type(name: str) -> bool:
    """Power-of-two scales span more than the kernels' floats do."""
    if name not in _texts():
        return False
    format = cache_layout(name).format
    return format.block_size == PIECE and all(array.kind != "e8m0" for array in format.arrays)


@cache
def _texts() -> Mapping[str, str]:
    return {name.lower(): text for name, text in source_texts().items()}
