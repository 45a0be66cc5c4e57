"""File names of shard sets and of outputs."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from layoutc.rewriter.stores import default_folder

MARK = ".layoutc"
_SHARD_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf", re.DOTALL)


@dataclass(frozen=True)
class ShardName:
    """`folder/stem-00002-of-00003.gguf`, or `folder/stem.gguf` with a count of 0."""

    folder: Path
    stem: str
    number: int = 0
    count: int = 0

    @classmethod
    def of(cls, path: Path) -> Self:
        if match := _SHARD_NAME.fullmatch(path.name):
            return cls(path.parent, match[1], int(match[2]), int(match[3]))
        return cls(path.parent, path.stem if path.suffix.lower() == ".gguf" else path.name)

    def path(self, number: int) -> Path:
        return self.folder / (self.stem + (f"-{number:05}-of-{self.count:05}.gguf" if self.count else ".gguf"))


def rewritten_stem(model: Path, target: str) -> str:
    stem = ShardName.of(model).stem
    return f"{stem.removesuffix(MARK)}.{target}{MARK}" if stem.endswith(MARK) else stem + MARK


def restored_stem(model: Path) -> str:
    stem = ShardName.of(model).stem
    return stem.removesuffix(MARK) if stem.endswith(MARK) else stem + ".restored"


def output_paths(model: Path, count: int, asked: Path | None, default_stem: str) -> tuple[Path, ...]:
    """`asked` names a file, a set of `count` shards, or a folder. The shard ending always comes last."""
    if asked is None or asked.is_dir():
        name = replace(ShardName.of(model), folder=asked or default_folder(model), stem=default_stem)
        if count == 1:
            return (name.path(name.number),)
    elif count == 1:
        return (asked,)
    else:
        name = ShardName.of(asked)
    return tuple(replace(name, count=count).path(number) for number in range(1, count + 1))
