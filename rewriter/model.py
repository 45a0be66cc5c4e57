"""A whole model, in one file or a set of shards, plain or rewritten. Tensors are at most sampled."""

import glob
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from layoutc.compiler.model import Layout
from layoutc.errors import LayoutcError, printable
from layoutc.rewriter import limits
from layoutc.rewriter.files import damaged
from layoutc.rewriter.fingerprints import fingerprints_of
from layoutc.rewriter.shard import Shard, open_shard
from layoutc.rewriter.stamp import Fingerprints, own_keys
from layoutc.rewriter.tensors import Tensor
from layoutc.rewriter.values import Value
from layoutc.shard_names import ShardName

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]


@dataclass(frozen=True)
class Model:
    shards: tuple[Shard, ...]

    @property
    def path(self) -> Path:
        """The file to give to llama.cpp."""
        return self.shards[0].path

    @cached_property
    def metadata(self) -> Mapping[str, Value]:
        return {name: key.value for name, key in self.shards[0].header.keys.items()}

    @property
    def architecture(self) -> str | None:
        value = self.metadata.get("general.architecture")
        return value if isinstance(value, str) else None

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor for shard in self.shards for tensor in shard.tensors)

    @cached_property
    def fingerprints(self) -> tuple[Fingerprints, ...]:
        """Stored, or else sampled from the weights."""
        return fingerprints_of(self.shards)

    @property
    def layouts(self) -> tuple[Layout, ...]:
        return distinct(tensor.layout for tensor in self.tensors)

    @property
    def tied(self) -> bool:
        return is_tied(self.tensors)

    def describe_mixture(self) -> str | None:
        """None if the shards are of one model, or if none has fingerprints to judge by."""
        claims = {shard.path: shard.fingerprints.set for shard in self.shards if shard.fingerprints}
        if not claims:
            return None
        witness, claim = next(iter(claims.items()))
        if stranger := next((path for path in claims if claims[path] != claim), None):
            cause = f"it and {stranger.name} are shards of different models"
        elif self.fingerprints[0].set != claim:
            suspects = [shard.path.name for shard in self.shards if not shard.fingerprints] or ["another shard"]
            which = suspects[0] if len(suspects) == 1 else f"one of the {len(suspects)} shards from {suspects[0]} on"
            cause = f"{which} is of a different model, or damaged"
        else:
            return None
        return f"{witness}: this set's shards do not belong together: {cause}."


def distinct(layouts: Iterable[Layout | None]) -> tuple[Layout, ...]:
    return tuple(dict.fromkeys(layout for layout in layouts if layout))


def is_tied(tensors: Iterable[Tensor]) -> bool:
    """The embedding table is also the output head."""
    names = {tensor.name for tensor in tensors}
    return "token_embd.weight" in names and "output.weight" not in names


def open_model(paths: Paths | Model) -> Model:
    """Takes a file, any shard of a set, several shards of one set, or a glob of them."""
    if isinstance(paths, Model):
        return paths
    model = open_shards(paths)
    if mixture := model.describe_mixture():
        raise LayoutcError(
            f"{mixture} Put the right shards in their place, or rewrite the whole original again with --force. "
            "`layoutc restore --shard I` still gives back any one of them."
        )
    return model


def open_shards(paths: Paths) -> Model:
    """As `open_model`, but they may be of several models."""
    first, *others = expand(paths)
    model = model_from(open_shard(first), lambda path: _open_sibling(path, first))
    members = {os.path.realpath(shard.path) for shard in model.shards}
    for path in others:
        if os.path.realpath(path) not in members:
            raise LayoutcError(
                f"{path}: it is not a shard of the same model as {first}. Name one model at a time; "
                "an output's name goes after -o."
            )
    return model


def model_from(given: Shard, open_sibling: Callable[[Path], Shard]) -> Model:
    model = Model(_open_set(given, open_sibling))
    for name, count in Counter(tensor.name for tensor in model.tensors).items():
        if count > 1:
            raise damaged(model.path, f"tensor {printable(name)} occurs twice")
    return model


def expand(paths: Paths) -> list[Path]:
    given = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    matches = ([text] if os.path.lexists(text) else sorted(glob.glob(text)) or [text] for text in given)
    return [Path(path) for group in matches for path in group]


def _place(shard: Shard) -> tuple[Value | None, int]:
    """Its number from 0, and the size of its set. A merged file keeps the keys, with a count of 0."""
    count = shard.header.value("split.count")
    return (shard.header.value("split.no"), count) if isinstance(count, int) and count > 1 else (0, 1)


def _open_set(given: Shard, open_sibling: Callable[[Path], Shard]) -> tuple[Shard, ...]:
    count = _place(given)[1]
    if count == 1:
        return (given,)
    name = ShardName.of(given.path)
    if name.count != count or not 1 <= name.number <= count:
        raise LayoutcError(
            f"{given.path}: it is one of {count} shards, which are found by name. "
            f"Name them NAME-00001-of-{count:05}.gguf and so on, in one folder."
        )
    shards: list[Shard] = []
    tensors = keys = 0
    layouts: set[Layout | None] = {None}
    for number in range(1, count + 1):
        shard = given if number == name.number else open_sibling(name.path(number))
        if _place(shard) != (number - 1, count):
            raise LayoutcError(f"{shard.path}: its keys say that it is not shard {number} of {count}. Check its name.")
        shards.append(shard)
        tensors += len(shard.tensors)
        keys += len(shard.header.keys) - len(own_keys(shard.header))
        layouts.update(tensor.layout for tensor in shard.tensors)
        for limit, total in ((limits.TENSORS, tensors), (limits.SET_KEYS, keys), (limits.LAYOUTS, len(layouts) - 1)):
            limit.check(given.path, total)
    declared = shards[0].header.value("split.tensors.count")
    if isinstance(declared, int) and declared != tensors:
        raise LayoutcError(
            f"{shards[0].path}: the set should hold {declared} tensors, but its shards hold {tensors}. "
            "They come from different downloads: fetch them again."
        )
    return tuple(shards)


def _open_sibling(path: Path, given: Path) -> Shard:
    if not path.exists():
        raise LayoutcError(f"{path}: this shard is missing. Put all the shards in the folder of {given.name}.")
    return open_shard(path)
