"""Picks among a repository's files by their names, as llama.cpp's `-hf` does. The first listed wins a tie."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from layoutc.errors import LayoutcError
from layoutc.shard_names import ShardName

_COMPANIONS = ("imatrix", "mmproj", "mtp-", "dflash-", "eagle3-", "dspark-")
_USUAL_TAGS = ("Q4_K_M", "Q8_0")


def split_name(name: str) -> tuple[str, str]:
    """USER/REPO, and the tag or ''."""
    repository, *tags = name.split(":")
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repository, re.ASCII):
        raise LayoutcError(f"{name}: -hf takes USER/REPO or USER/REPO:QUANT, such as ggml-org/gemma-3-1b-it-GGUF:Q8_0.")
    return repository, tags[-1] if tags else ""


def models_among(files: Iterable[str]) -> list[str]:
    """A set is known by its first shard."""
    return [
        file
        for file in files
        if file.endswith(".gguf")
        and not any(word in Path(file).name for word in _COMPANIONS)
        and ShardName.of(Path(file)).number <= 1
    ]


def best_model(files: Iterable[str], tag: str) -> str | None:
    models = models_among(files)
    tagged = (
        model
        for each in ([tag] if tag else _USUAL_TAGS)
        for model in models
        if re.search(rf"(^|[-./]){re.escape(each)}[.-]", model, re.IGNORECASE)
    )
    return next(tagged, None if tag or not models else models[0])


def name_for(files: Collection[str], model: str) -> str | None:
    """The shortest tag that picks this file."""
    stem = ShardName.of(Path(model)).stem
    endings = [stem[match.end() :] for match in re.finditer(r"^|[-.]", stem)]
    return next((tag for tag in reversed(endings) if tag and best_model(files, tag) == model), None)
