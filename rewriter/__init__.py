"""GGUF files: finding them, reading their headers, choosing layouts, and rewriting them safely."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from layoutc.rewriter.checking import Verified, inspect, verify
    from layoutc.rewriter.operations import Restored, Rewritten, restore, rewrite

__all__ = ["Restored", "Rewritten", "Verified", "inspect", "restore", "rewrite", "verify"]


def __getattr__(name: str) -> object:
    """Imports on demand, so that `run --auto` opens its store without loading numpy."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "checking" if name in ("Verified", "inspect", "verify") else "operations"
    return getattr(import_module(f"{__name__}.{module}"), name)
