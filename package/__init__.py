"""A layout compiler and GGUF rewriter."""

from layoutc._version import __version__

__all__ = ["__version__"]
