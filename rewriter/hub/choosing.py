"""Picks among a repository's files by their names, as llama.cpp's `-hf` does. The first listed wins a tie."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from layoutc.errors import LayoutcError
from layoutc.shard_names import ShardName

PROJECTOR = "mmproj"
DRAFT_HEADS = ("mtp-", "dflash-", "eagle3-", "dspark-")
_USUAL_TAGS = ("Q4_K_M", "Q8_0")


def split_name(name: str) -> tuple[str, str]:
    """USER/REPO, and the tag or ''."""
    repository, *tags = name.split(":")
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repository, re.ASCII):
        raise LayoutcError(f"{name}: -hf takes USER/REPO or USER/REPO:QUANT, such as ggml-org/gemma-3-1b-it-GGUF:Q8_0.")
    return repository, tags[-1] if tags else ""


def models_among(files: Iterable[str]) -> list[str]:
    """A set is known by its first shard."""
    others = ("imatrix", PROJECTOR, *DRAFT_HEADS)
    return [
        file
        for file in files
        if file.endswith(".gguf")
        and not any(word in Path(file).name for word in others)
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


def best_companion(files: Collection[str], model: str, keyword: str, tag: str = "") -> str | None:
    """From the model's folder or the nearest above it: that with the tag, or else with the closest number of bits."""
    bits = _bits(tag or tag_of(model))

    def distance(file: str) -> tuple[int, bool, int]:
        return -file.count("/"), not (tag and f"-{tag}.".upper() in file.upper()), abs(_bits(tag_of(file)) - bits)

    above = Path(model).parents
    fitting = (file for file in files if file.endswith(".gguf") and keyword in file and Path(file).parent in above)
    return min(fitting, key=distance, default=None)


def tag_of(file: str) -> str:
    found = re.search(r"[-.](\w+)$", ShardName.of(Path(file)).stem, re.ASCII)
    return found[1].upper() if found else ""


def name_for(files: Collection[str], model: str) -> str | None:
    """The shortest tag that picks this file."""
    stem = ShardName.of(Path(model)).stem
    endings = [stem[match.end() :] for match in re.finditer(r"^|[-.]", stem)]
    return next((tag for tag in reversed(endings) if tag and best_model(files, tag) == model), None)


def _bits(tag: str) -> int:
    digits = re.search(r"[0-9]{1,9}", tag)
    return int(digits[0]) if digits else 0
