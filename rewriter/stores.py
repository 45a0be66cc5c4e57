"""Folders in which other programs keep their models. They pick, list and prune whatever they find there."""

import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from layoutc.errors import LayoutcError
from layoutc.text_files import read_text

_HUGGING_FACE = "the Hugging Face cache"
_LLAMA_CPP = "llama.cpp's cache"
_LM_STUDIO = "LM Studio's models folder"
_OLLAMA = "Ollama's store"
_OLLAMA_BLOB = re.compile(r"sha256[-:][0-9a-f]+")
_LONGEST_PATH = 4096


def store_at(folder: Path) -> str | None:
    """The store that the folder is part of, by the way that it is named or by where its links lead."""
    for spelling in (Path(os.path.abspath(folder)), Path(os.path.realpath(folder))):
        for place in (spelling, *spelling.parents):
            if store := _known_by_contents(place) or _known_by_name(place, _own_trees()):
                return store
    return _known_by_name(folder, _chosen_roots())


def default_folder(model: Path) -> Path:
    """Beside the model if that is no store; else the current folder; else the home folder."""
    if _OLLAMA_BLOB.fullmatch(model.name):
        return Path()  # no further: in Ollama's store one mostly works as its service user, whose home is no better
    if not store_at(model.parent):
        return model.parent
    return _home() if store_at(Path()) else Path()


def scratch_folder(model: Path) -> tempfile.TemporaryDirectory[str]:
    """For a passing copy of the model. Not in /tmp, which is often small, or is memory."""
    folder = default_folder(model)
    return tempfile.TemporaryDirectory(prefix="layoutc-", dir=_home() if store_at(folder) else folder.absolute())


def is_ollama_blob(path: Path) -> bool:
    return any(_OLLAMA_BLOB.fullmatch(name) for name in (path.name, os.path.basename(os.path.realpath(path))))


def _known_by_contents(place: Path) -> str | None:
    """Whatever our own environment says: the store may be a service's, or mounted from elsewhere."""

    def has(*names: str) -> bool:
        return all(os.path.isdir(place / name) for name in names)

    if has("snapshots") and (place.name.startswith(("models--", "datasets--", "spaces--")) or has("blobs", "refs")):
        return _HUGGING_FACE
    if place.name == "blobs":
        if any(place.parent.glob("models--*/snapshots")):  # the blobs that repositories share
            return _HUGGING_FACE
        if any(place.glob("sha256[-:]*")) or os.path.isdir(place.parent / "manifests"):
            return _OLLAMA
    return _OLLAMA if place.name == "manifests" and any(place.parent.glob("blobs/sha256[-:]*")) else None


def _known_by_name(place: Path, stores: Iterator[tuple[Path, str]]) -> str | None:
    real = os.path.realpath(place)
    return next((store for root, store in stores if os.path.realpath(root) == real), None)


def _own_trees() -> Iterator[tuple[Path, str]]:
    """Folders that a program makes for itself, with all that is below them."""
    for cache in (_home() / ".cache", _home() / "Library/Caches", *_variable("XDG_CACHE_HOME")):
        yield cache / "huggingface/hub", _HUGGING_FACE
        yield cache / "llama.cpp", _LLAMA_CPP
    yield from ((home / "hub", _HUGGING_FACE) for home in _variable("HF_HOME"))
    yield _home() / ".ollama/models", _OLLAMA
    yield from ((root / part, _OLLAMA) for root in _variable("OLLAMA_MODELS") for part in ("blobs", "manifests"))
    yield from ((home / "models", _LM_STUDIO) for home in _lm_studio_homes())


def _lm_studio_homes() -> list[Path]:
    """The usual one, that of its older releases, and wherever it has been moved."""
    homes = [_home() / ".lmstudio", _home() / ".cache/lm-studio", *_variable("LMSTUDIO_HOME")]
    try:
        moved = Path(read_text(_home() / ".lmstudio-home-pointer", _LONGEST_PATH).strip())
    except LayoutcError:
        return homes
    return [*homes, moved] if moved.is_absolute() else homes


def _chosen_roots() -> Iterator[tuple[Path, str]]:
    """A user may name a whole disk here, so a folder below counts only if its contents give it away."""
    names = {"HF_HUB_CACHE": _HUGGING_FACE, "HUGGINGFACE_HUB_CACHE": _HUGGING_FACE, "LLAMA_CACHE": _LLAMA_CPP}
    return ((root, store) for name, store in names.items() for root in _variable(name))


def _variable(name: str) -> list[Path]:
    value = os.environ.get(name)
    return [Path(os.path.expandvars(os.path.expanduser(value)))] if value else []


def _home() -> Path:
    return Path(os.path.expanduser("~"))
