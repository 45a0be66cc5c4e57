"""The gguf package's constants, without the rest of it.

Its `__init__` imports yaml and every tokenizer library that is installed, which takes from 40 ms to seconds.
"""

import importlib
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["GGML_QUANT_SIZES", "GGUF_DEFAULT_ALIGNMENT", "GGMLQuantizationType", "ValueType"]


def _load() -> ModuleType:
    package = find_spec("gguf")
    spec = package and PathFinder.find_spec("gguf.constants", package.submodule_search_locations)
    if not (spec and spec.loader):
        return importlib.import_module("gguf.constants")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from gguf.constants import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType
    from gguf.constants import GGUFValueType as ValueType
else:
    _gguf = _load()
    GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT = _gguf.GGML_QUANT_SIZES, _gguf.GGUF_DEFAULT_ALIGNMENT
    GGMLQuantizationType, ValueType = _gguf.GGMLQuantizationType, _gguf.GGUFValueType
