"""Says what a file is, when it is not a model."""

import re
from collections.abc import Callable

from layoutc.errors import LayoutcError
from layoutc.rewriter.container import Header
from layoutc.rewriter.files import Input

_CONVERT = "Convert it to GGUF with llama.cpp's scripts first."
_NAME_THE_MODEL = "It needs no rewriting: name the model that it belongs to."
_IMATRIX = "an importance matrix (imatrix)"

_SIGNATURES = (
    (rb"\Z", "an empty file", "Download it again."),
    (rb'.{4}\0{4}\{\s*"', "a safetensors file", _CONVERT),
    (rb"version https://git-lfs", "a Git LFS pointer", "Run `git lfs pull`, or download the file itself."),
    (rb"(\xef\xbb\xbf)?\s*<", "a web page (HTML)", "Download the file itself, not the page that links to it."),
    (rb"\0+\Z", "a file that starts with zeros, like an unfinished download", "Finish or repeat the download."),
    (rb"\s*\{", "JSON text, perhaps a server's error message", "Check the address, and download it again."),
    (rb"PK\x03\x04", "a zip archive or a PyTorch checkpoint", _CONVERT),
    (rb"lmgg|fmgg|tjgg", "a GGML file from before GGUF", _CONVERT),
    (rb"..\0\0.\0\0\0(blk\.|output\.|token_embd\.)", _IMATRIX, _NAME_THE_MODEL),
    (rb"", "a file of another kind: it does not start with GGUF", "Name a .gguf file."),
)


def require_gguf(file: Input) -> None:
    start = file.read(0, min(file.state.size, 256))
    if start and b"GGUF".startswith(start[:4]):
        return
    _, what, way_out = next(entry for entry in _SIGNATURES if re.match(entry[0], start, re.DOTALL))
    raise LayoutcError(f"{file.path}: not a GGUF model, but {what}. {way_out}")


def is_projector(value_of: Callable[[str], object]) -> bool:
    """By its metadata, it encodes images or sound for a language model."""
    return value_of("general.type") == "mmproj" or value_of("general.architecture") == "clip"


def require_model(header: Header) -> None:
    kind, architecture = header.value("general.type"), header.value("general.architecture")
    names = [record.name for record in header.records]
    if kind == "adapter" or any(name.endswith(".weight.lora_a") for name in names):  # a model's own lack the .weight
        what = "a LoRA adapter"
    elif kind == "imatrix" or any(name.endswith(".in_sum2") for name in names):
        what = _IMATRIX
    elif architecture == "controlvector":
        what = "a control vector"
    else:
        return
    raise LayoutcError(f"{header.path}: not a language model, but {what}. {_NAME_THE_MODEL}")
