"""How far a model's predictions move, by llama-perplexity, from those of llama.cpp without repacking."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import isfinite
from pathlib import Path

from layoutc.errors import LayoutcError, printable
from layoutc.measure.bench_llama import PLAIN, Contender
from layoutc.measure.compare.settings import DEFAULT, EXACT, FAST_HEAD, NO_REPACK, OURS, Settings
from layoutc.text_files import read_text

CHUNK = 512  # tokens, of which the second half are scored
_SHORTEST_CHUNK = 128
_FEWEST_SCORED = 100  # llama-perplexity gives no statistics for fewer
_MOST_BYTES = 64 << 20
_LONG_TOKEN = 16  # characters: no more of a text than this allows for is tokenised
_LONGEST_QUOTE = 200
_FOLDERS = re.compile(r"""[^\s'"]*/(.*/)?""")  # to the last slash, since their names may hold spaces
_LABELS = {"kl_divergence": "Mean +KLD", "same_top_token_percent": "Same top p", "perplexity": r"Mean PPL\(Q\)"}


@dataclass(frozen=True)
class Text:
    name: str
    content: str


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float  # standard


@dataclass(frozen=True)
class Answers:
    text: str
    tokens: int  # that were scored
    figures: dict[str, dict[str, Estimate]]  # by what was measured, then by contender
    head_tokens: int = 0
    head: dict[str, Estimate] | None = None  # FAST_HEAD against EXACT, by what was measured


class NotScored(Exception):
    """llama-perplexity failed, which costs only the answers. The message goes into a bug report, so it has no path."""

    def __init__(self, how: str, name: str, output: str = "") -> None:
        last = _FOLDERS.sub("", output.strip().rpartition("\n")[2])
        said = printable(last[:_LONGEST_QUOTE]).replace("`", "'")
        super().__init__(f"llama-perplexity {how} with `{name}`." + (f" It said: `{said}`" if said else ""))


def text_from(path: Path | None) -> Text:
    if path is None:
        from pydoc_data.topics import topics

        return Text("Python's language reference", "\n".join(topics[name] for name in sorted(topics)))
    try:
        return Text(path.name, read_text(path, _MOST_BYTES))
    except LayoutcError as error:
        raise LayoutcError(f"{path}: {error}. Give --text a plain text file.") from None


def _scored(chunk: int) -> int:
    return chunk - 1 - chunk // 2


def _fewest_chunks(chunk: int) -> int:
    return _FEWEST_SCORED // max(_scored(chunk), 1) + 1


@dataclass(frozen=True)
class Scorer:
    program: Path
    contenders: Mapping[str, Contender]
    settings: Settings
    scratch: Path
    say: Callable[[str], object]

    def answers(self, text: Text, chunk: int) -> Answers:
        try:
            return self._compared(text, chunk)
        finally:
            (self.scratch / "logits").unlink(missing_ok=True)

    def _compared(self, text: Text, chunk: int) -> Answers:
        self.say(f"Reading {text.name}: {NO_REPACK}")
        (self.scratch / "text").write_text(text.content[: (self.settings.chunks + 2) * CHUNK * _LONG_TOKEN], "utf-8")
        output = self._reference(chunk)
        if short := re.search(r"tokenizes to only (\d+) tokens", output):  # it wants two whole chunks
            if (chunk := int(short[1]) // 2) < _SHORTEST_CHUNK:
                raise LayoutcError(
                    f"{text.name}: it is too short. Give --text at least {2 * _SHORTEST_CHUNK} tokens, not {short[1]}."
                )
            output = self._reference(chunk)
        chunks = int(_found(r"perplexity over (\d+) chunks", output, NO_REPACK)[1])
        figures: dict[str, dict[str, Estimate]] = {key: {} for key in _LABELS}
        for name in (name for name in (DEFAULT, *OURS) if name in self.contenders and name != FAST_HEAD):
            self.say(f"Reading {text.name}: {name}")
            output = self._divergence(name, chunk)
            for key, label in _LABELS.items():
                figures[key][name] = self._estimate(label, output, name)
        answers = Answers(text.name, chunks * _scored(chunk), figures)
        return self._with_head(answers, chunk) if FAST_HEAD in self.contenders else answers

    def _with_head(self, answers: Answers, chunk: int) -> Answers:
        """A batch keeps the head exact, so the text goes in token by token. That is slow, so less of it does."""
        self.say(f"Reading {answers.text} token by token: {EXACT}, and then {FAST_HEAD}")
        chunks = _fewest_chunks(chunk)
        self._run(EXACT, self.contenders[EXACT], chunk, "-ub", 1, *self._text_options(chunks))
        output = self._divergence(FAST_HEAD, chunk, "-ub", 1)
        head = {key: self._estimate(_LABELS[key], output, FAST_HEAD) for key in _LABELS if key != "perplexity"}
        return replace(answers, head_tokens=chunks * _scored(chunk), head=head)

    def _divergence(self, name: str, chunk: int, *work: object) -> str:
        return self._run(name, self.contenders[name], chunk, *work, "--kl-divergence")

    def _reference(self, chunk: int) -> str:
        plain = replace(next(iter(self.contenders.values())), case=PLAIN)
        return self._run(NO_REPACK, plain, chunk, *self._text_options(max(self.settings.chunks, _fewest_chunks(chunk))))

    def _text_options(self, chunks: int) -> tuple[object, ...]:
        return "-f", self.scratch / "text", "--no-escape", "--chunks", chunks

    def _run(self, name: str, contender: Contender, chunk: int, *work: object) -> str:
        shared = "-c", chunk, "-b", chunk, *self.settings.cache_options, "--kl-divergence-base", self.scratch / "logits"
        try:
            return contender.perplexity(self.program, *map(str, (*shared, *work)))
        except LayoutcError as error:
            raise NotScored("failed", name, str(error)) from error

    def _estimate(self, label: str, output: str, name: str) -> Estimate:
        mean, error = map(float, _found(rf"{label} *: +(\S+) ± +(\S+)", output, name).groups())
        if not isfinite(mean):
            if name not in OURS:
                raise NotScored("gave predictions that are not numbers", name)
            raise LayoutcError(f"{self.program}: the model's predictions are not numbers ({name}). Try another file.")
        return Estimate(max(mean, 0), error if isfinite(error) else 0)  # stored logits have 16 bits, so 0 may read -0


def _found(pattern: str, output: str, name: str) -> re.Match[str]:
    if found := re.search(pattern, output):
        return found
    raise NotScored("gave no figures", name, output)
