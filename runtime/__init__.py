"""Makes generated C run: compilers, the cache, `load` for Python, and the bridge for llama.cpp."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from layoutc.runtime.kernels import Kernels, LayoutWarning

__all__ = ["Kernels", "LayoutWarning", "load", "preload"]


def load(
    path: str | os.PathLike[str], target: str | None = None, name: str | None = None, fast: bool = False
) -> "Kernels":
    """The kernels of a layout file, or of the built-in file of that name, compiled on first use.

    `target` defaults to the best that this CPU runs. `name` picks a layout if the file holds several.
    A layout that suits the target badly gives a LayoutWarning. With `fast`, a matmul of 32 tokens or more may round the
    weights to int8.
    """
    import warnings
    from pathlib import Path

    from layoutc.runtime.kernels import LayoutWarning, build
    from layoutc.runtime.sources import read_layout

    kernels = build(read_layout(Path(path), name), target, fast=fast)
    for message in kernels.warnings:
        warnings.warn(message, LayoutWarning, stacklevel=2)
    return kernels


def preload() -> None:
    """Lets llama-cpp-python load rewritten files. Call it before importing `llama_cpp`."""
    from layoutc.runtime.bridge.launch import load_into_this_process

    load_into_this_process()


def __getattr__(name: str) -> object:
    """Imports on demand, so that commands which need no numpy start without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from layoutc.runtime import kernels

    return getattr(kernels, name)
