"""How llama.cpp names the files of a model that is split into shards."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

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

    @classmethod
    def set_of(cls, path: Path) -> list[Path]:
        """All the files that its name speaks of, from the first."""
        name = cls.of(path)
        return [name.path(number) for number in range(1, name.count + 1)] or [path]

    def path(self, number: int) -> Path:
        return self.folder / (self.stem + (f"-{number:05}-of-{self.count:05}.gguf" if self.count else ".gguf"))
