"""The defaults in each target's record, with the exceptions that defaults.toml makes for some formats."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from layoutc.compiler.schedule import Schedule
from layoutc.compiler.targets import target_named

if TYPE_CHECKING:
    from layoutc.compiler.model import Layout


@cache
def _exceptions() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("defaults.toml").read_text())


def _choice(source: "Layout", target: str) -> dict[str, Any]:
    record = target_named(target)
    exceptions = _exceptions().get(target, {}).get("formats", {})
    return {"rows": record.rows, "chunk": record.chunk, **exceptions.get(source.format.name, {})}


@cache
def default_layout(source: "Layout", target: str, rows: int | None = None) -> "Layout":
    """The interleave of a built-in one-row layout for this target, or the same with another count of rows."""
    from layoutc.compiler.language import interleave

    choice = _choice(source, target)
    return interleave(source, rows or choice["rows"], choice["chunk"])


def reason_to_stay_plain(source: "Layout", target: str) -> str | None:
    """Why llama.cpp's own kernel is the better one for this format, if it is."""
    reason: str | None = _choice(source, target).get("plain")
    return reason


def default_layouts(target: str) -> tuple["Layout", ...]:
    from layoutc.compiler.language.builtin import source_layouts

    return tuple(default_layout(source, target) for source in source_layouts().values())


def default_schedule(target: str) -> Schedule:
    return target_named(target).schedule
