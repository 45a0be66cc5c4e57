"""The comparison of an embedding model or a reranker: texts a second, and how far its outputs move."""

import functools
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import PoolingType

from layoutc.errors import LayoutcError
from layoutc.measure.bench_llama import Contender, version_of
from layoutc.measure.compare.answers import Text
from layoutc.measure.compare.comparison import Say, about, best_stock, samples_json
from layoutc.measure.compare.forms import Forms
from layoutc.measure.compare.server import Outputs, serving
from layoutc.measure.compare.settings import (
    DEFAULT,
    EXACT,
    FAST,
    NO_REPACK,
    OURS,
    trained_context,
    ways_to_run,
    why_left_out,
)
from layoutc.measure.timing import Sample, seconds, take_turns
from layoutc.rewriter.model import Model

TEXTS, _WARMING_TEXTS = 32, 8
_MOST_CHARACTERS = 480  # of a text, which is about 100 tokens of English
_BATCH = 2048  # tokens: room for one of those texts, even at a token for each byte


@dataclass(frozen=True)
class Distance:
    mean: float
    most: float


@dataclass(frozen=True)
class EncoderComparison:
    about: dict[str, Any]
    threads: int
    text: str
    texts: int
    tokens: int
    ranks: bool
    speeds: dict[str, Sample]  # texts a second
    distances: dict[str, Distance]  # from the outputs of llama.cpp without repacking
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        return self.about | {
            "settings": {"threads": self.threads, "text": self.text, "texts": self.texts, "tokens": self.tokens},
            "outputs": "scores" if self.ranks else "embeddings",
            "texts_per_second": samples_json(self.speeds),
            "best_stock": best_stock(self.speeds),
            "distance": {name: vars(each) for name, each in self.distances.items()},
            "notes": self.notes,
        }


@dataclass(frozen=True)
class _Turn:
    speed: float
    outputs: Outputs
    tokens: int
    said: str


def is_encoder(model: Model) -> bool:
    """Older conversions of BERT name no pooling."""
    return bool(_pooling(model)) or any(tensor.name == "token_types.weight" for tensor in model.tensors)


def compare_encoder(
    model: Model, forms: Forms, server: Path, text: Text, threads: int, rounds: int, say: Say
) -> EncoderComparison:
    ranks = _ranks(model)
    width = min(_MOST_CHARACTERS, trained_context(model) * 3 // 4)  # a reranker's query takes the rest
    texts, ways = _texts(text, width), _contenders(model, forms, threads, ranks)

    def turn(name: str) -> _Turn:
        say(f"Timing: {name}")
        with serving(server, ways[name], ranks) as running:
            running.outputs(texts[:_WARMING_TEXTS])
            replies: list[tuple[Outputs, int]] = []
            speed = len(texts) / seconds(lambda: replies.append(running.outputs(texts)))
            return _Turn(speed, *replies[0], running.said)

    first, notes = {name: turn(name) for name in ways}, []  # layoutc compiles and calibrates in this round
    if reason := why_left_out(FAST, first[FAST].said):
        del first[FAST]
        notes.append(reason)
    if broken := next((name for name, each in first.items() if not np.isfinite(each.outputs).all()), None):
        raise LayoutcError(f"{model.path}: its outputs are not numbers ({broken}). Try another file.")
    turns = take_turns({name: functools.partial(turn, name) for name in first}, rounds)
    return EncoderComparison(
        about(model, first[EXACT].said, version_of(server, "serve")),
        threads,
        text.name,
        len(texts),
        first[DEFAULT].tokens,
        ranks,
        {name: Sample(tuple(each.speed for each in its)) for name, its in turns.items()},
        _distances({name: each.outputs for name, each in first.items()}),
        notes,
    )


def _pooling(model: Model) -> object:
    return model.metadata.get(f"{model.architecture}.pooling_type")


def _ranks(model: Model) -> bool:
    """Older conversions name no pooling, and are known by their classifier."""
    if pooling := _pooling(model):
        return pooling == PoolingType.RANK
    return any(tensor.name.startswith("cls.") for tensor in model.tensors)


def _texts(text: Text, width: int) -> Sequence[str]:
    texts = textwrap.wrap(" ".join(text.content[: 4 * TEXTS * width].split()), width)[:TEXTS]
    if not texts:
        raise LayoutcError(f"{text.name}: it holds no text. Give --text a few pages.")
    return texts


def _contenders(model: Model, forms: Forms, threads: int, ranks: bool) -> dict[str, Contender]:
    options: tuple[str, ...] = ("-c", str(_BATCH), "-b", str(_BATCH), "-ub", str(_BATCH), "-np", "4", "--kv-unified")
    options += () if ranks or _pooling(model) else ("--pooling", "mean")
    flash = {True: (*options, "-fa", "on"), False: (*options, "-fa", "off")}
    return ways_to_run(forms, threads, flash, [FAST], can_stay_plain=True)


def _distances(outputs: Mapping[str, Outputs]) -> dict[str, Distance]:
    """The server gives embeddings of length 1."""
    lengths = {name: np.linalg.norm(each - outputs[NO_REPACK], axis=1) for name, each in outputs.items()}
    return {name: Distance(each.mean(), each.max()) for name, each in lengths.items() if name in (DEFAULT, *OURS)}
