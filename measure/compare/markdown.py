"""A comparison as Markdown, aligned so that it reads as well in a terminal as in a bug report."""

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from layoutc.errors import printable
from layoutc.measure.compare.answers import Answers
from layoutc.measure.compare.comparison import Comparison, best_stock
from layoutc.measure.compare.encoders import EncoderComparison
from layoutc.measure.compare.settings import DEFAULT, EXACT, NO_REPACK, OURS
from layoutc.measure.compare.speeds import SPEEDS
from layoutc.measure.timing import Sample
from layoutc.words import plural, rate_text, size_text

_WIDTH = 100
_NOISY = 0.15
_Row = list[str]
_ANSWERS = {
    "kl_divergence": ("KL divergence", ".4f"),
    "same_top_token_percent": ("Same top token, %", ".1f"),
    "perplexity": ("Perplexity", ".2f"),
}


def markdown(result: Comparison) -> str:
    ours = [name for name in OURS if name in result.starts]
    rows = [*_speed_rows(result, ours), *_cost_rows(result, ours)]
    rows += _answer_rows(result.answers, ours) if result.answers else ()
    return _page(_verdict(result), ours, rows, _notes(result))


def encoder_markdown(result: EncoderComparison) -> str:
    ours, stock = [name for name in OURS if name in result.speeds], best_stock(result.speeds)
    gain, what = result.speeds[EXACT].median / result.speeds[stock].median, "score" if result.ranks else "embedding"
    rows = [_row("Texts a second", result.speeds, stock, ours, rate_text)]
    for label, key in ((f"Mean distance between {what}s", "mean"), ("Greatest distance", "most")):
        cells = {name: f"{getattr(each, key):.5f}" for name, each in result.distances.items()}
        rows.append([label, cells[DEFAULT], DEFAULT, *(each for name in ours for each in (cells[name], ""))])
    notes = [
        _machine(result.about, result.threads),
        f"llama-server reads {plural(result.texts, 'text')} of {_code(result.text)}, {result.tokens:,} tokens in all. "
        f"Medians of {plural(len(result.speeds[EXACT].values), 'alternated round')}, ± half their range.",
        f"A distance is from the {what} that llama.cpp gives the same text without repacking. "
        + ("" if result.ranks else "Embeddings have length 1, so unrelated texts lie about 1.4 apart. ")
        + "The llama.cpp column shows how far its own repacking moves them, where it repacks this model.",
        *result.notes,
    ]
    name = _code(result.about["model"])
    return _page(
        f"With layoutc, {name} reads texts {gain:.2f} times as fast as llama.cpp at its best.", ours, rows, notes
    )


def _page(verdict: str, ours: Sequence[str], rows: Sequence[_Row], notes: Iterable[str]) -> str:
    heading = ["", "llama.cpp", "with", *(cell for name in ours for cell in (name, "ratio"))]
    return "\n\n".join([_wrapped(verdict), _table(heading, rows), "\n".join(_wrapped(note, "- ") for note in notes)])


def _verdict(result: Comparison) -> str:
    def span(key: str) -> str:
        gains = [each[key][EXACT].median / each[key][best_stock(each[key])].median for each in result.contexts.values()]
        return " to ".join(dict.fromkeys(f"{gain:.2f}" for gain in (min(gains), max(gains))))

    return (
        f"With layoutc, {_code(result.about['model'])} reads a prompt (prefill) {span('prefill_tps')} times as fast as "
        f"llama.cpp at its best, and writes (decode) {span('decode_tps')} times as fast."
    )


def _speed_rows(result: Comparison, ours: Sequence[str]) -> Iterator[_Row]:
    for context, figures in result.contexts.items():
        for phase, key in zip(("Prefill", "Decode"), SPEEDS, strict=True):
            label = f"{phase} at context {context:,}, tokens/s"
            yield _row(label, figures[key], best_stock(figures[key]), ours, rate_text)


def _cost_rows(result: Comparison, ours: Sequence[str]) -> Iterator[_Row]:
    """Both settings, since the one that is fastest often takes the most."""
    peaks = result.contexts[max(result.contexts)]["peak_mib"]
    for label, samples, spec in (("Peak memory, MiB", peaks, "{:,.0f}"), ("Start, seconds", result.starts, "{:.2f}")):
        for stock in filter(samples.__contains__, (DEFAULT, NO_REPACK)):
            yield _row(label, samples, stock, ours, spec.format)


def _row(
    label: str, samples: Mapping[str, Sample], stock: str, ours: Sequence[str], text: Callable[[float], str]
) -> _Row:
    def cell(sample: Sample) -> str:
        return text(sample.median) + (f" ±{sample.spread:.0%}" if len(sample.values) > 1 else "")

    pairs = ((cell(samples[name]), f"{samples[name].median / samples[stock].median:.2f}x") for name in ours)
    return [label, cell(samples[stock]), stock, *(each for pair in pairs for each in pair)]


def _answer_rows(answers: Answers, ours: Sequence[str]) -> Iterator[_Row]:
    for key, (label, spec) in _ANSWERS.items():
        cells = {name: f"{each.mean:{spec}} ±{each.error:{spec}}" for name, each in answers.figures[key].items()}
        yield [label, cells.get(DEFAULT, "-"), DEFAULT, *(each for name in ours for each in (cells.get(name, "-"), ""))]


def _machine(about: Mapping[str, Any], threads: int) -> str:
    return (
        f"{_code(about['cpu'])}, {about['system']}, {size_text(about['ram_bytes'])} of memory, "
        f"{plural(threads, 'thread')}, no GPU. llama.cpp {_code(about['llama_cpp'])}; "
        f"layoutc {about['layoutc']}: {'; '.join(map(_code, about['kernels']))}."
    )


def _notes(result: Comparison) -> Iterator[str]:
    settings = result.settings
    yield _machine(result.about, settings.threads)
    yield (
        f"{settings.prompt:,} tokens read and {settings.generated:,} written, with a KV cache of {settings.cache}. "
        f"Medians of {plural(settings.rounds, 'alternated round')}, ± half their range. Memory is at the longest "
        "context. A start loads a cached file and writes one token."
    )
    if answers := result.answers:
        yield (
            f"The last three rows compare {answers.tokens:,} predictions for {_code(answers.text)} with those of "
            "llama.cpp without repacking, ± a standard error. A KL divergence of 0 is no change. The llama.cpp "
            "column shows how far its own repacking moves them, where it repacks this model."
        )
    if answers and (head := answers.head):
        kl, same = head["kl_divergence"], head["same_top_token_percent"]
        yield (
            f"`--fast-head` changes only steps of a few tokens. On {answers.head_tokens:,} predictions, token by "
            f"token, its KL divergence from layoutc's exact head is {kl.mean:.4f} ±{kl.error:.4f}, and "
            f"{same.mean:.1f}% have the same top token."
        )
    spreads = (each.spread for figures in result.contexts.values() for key in SPEEDS for each in figures[key].values())
    if max(spreads) > _NOISY:
        yield "The runs differ widely. Close other programs, let the machine cool, or raise `--rounds`."
    yield from result.notes


def _table(heading: _Row, rows: Sequence[_Row]) -> str:
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    left = (0, 2)

    def line(cells: _Row) -> str:
        padded = (f"{cell:{'<' if i in left else '>'}{widths[i]}}" for i, cell in enumerate(cells))
        return f"| {' | '.join(padded)} |"

    rule = ["-" * (width - 1) + ("-" if i in left else ":") for i, width in enumerate(widths)]
    return "\n".join(map(line, [heading, rule, *rows]))


def _code(text: str) -> str:
    """Text from a file stays text, wherever this is pasted. Its spaces must not break the line."""
    plain = printable(text).replace(" ", "\0")
    fence = "`" * (max(map(len, re.findall("`+", plain)), default=0) + 1)
    return f"{fence}\0{plain}\0{fence}" if "`" in plain else f"`{plain}`"


def _wrapped(text: str, bullet: str = "") -> str:
    hanging = " " * len(bullet)
    wrapper = textwrap.TextWrapper(_WIDTH, bullet, hanging, break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(text).replace("\0", " ")
