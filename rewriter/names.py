"""File names of outputs."""

from dataclasses import replace
from pathlib import Path

from layoutc.rewriter.stores import default_folder
from layoutc.shard_names import ShardName

SUFFIX = ".layoutc"


def rewritten_stem(model: Path, target: str) -> str:
    stem = ShardName.of(model).stem
    return f"{stem.removesuffix(SUFFIX)}.{target}{SUFFIX}" if stem.endswith(SUFFIX) else stem + SUFFIX


def restored_stem(model: Path) -> str:
    stem = ShardName.of(model).stem
    return stem.removesuffix(SUFFIX) if stem.endswith(SUFFIX) else stem + ".restored"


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
