"""A layout compiler and GGUF rewriter."""

__version__ = "0.1.0"
