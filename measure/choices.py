"""What a command's arguments mean: which layout, on which target."""

from pathlib import Path

from layoutc.compiler.language.builtin import source_layout, source_layouts
from layoutc.compiler.model import Layout
from layoutc.compiler.targets import target_named
from layoutc.errors import LayoutcError
from layoutc.grammars import source_texts
from layoutc.runtime.hardware.costs import MODELLED_CORES
from layoutc.runtime.hardware.cpu import host_target, why_not_runnable
from layoutc.runtime.hardware.defaults import default_layout
from layoutc.runtime.sources import read_layouts


def formats() -> dict[str, Layout]:
    """The built-in one-row layouts, by the name of their format."""
    return {source.format.name: source for source in source_layouts().values()}


def layouts_named(text: str, target: str) -> tuple[Layout, ...]:
    """Those of a .layout file, or the default layout of a built-in format."""
    if text.upper() in source_texts() and not Path(text).is_file():
        return (default_layout(source_layout(text.upper()), target),)
    try:
        return read_layouts(text)
    except LayoutcError as error:
        if Path(text).suffix or Path(text).exists():
            raise
        raise LayoutcError(f"{error}\nOr name a format: {', '.join(formats())}") from None


def target_to_measure(core: str | None, target: str | None) -> str:
    """`target` if the modelled core, or else this machine, can run it; by default the best that it can."""
    if core is None:
        if target and (reason := why_not_runnable(target)):
            raise LayoutcError(f"cannot time {target} here: {reason}. For Arm targets, --core models the cycles.")
        return target or host_target()
    best = MODELLED_CORES[core]
    if target and not frozenset() < target_named(target).features <= target_named(best).features:
        raise LayoutcError(f"the model of {core} cannot run {target}: leave --target out to get {best}, its best")
    return target or best
