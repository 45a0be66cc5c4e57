"""One whole comparison: its steps in order, and its result."""

import platform
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from layoutc import __version__
from layoutc.errors import LayoutcError
from layoutc.measure.bench_llama import Contender, Run
from layoutc.measure.compare.answers import CHUNK, Answers, NotScored, Scorer, Text
from layoutc.measure.compare.forms import Forms
from layoutc.measure.compare.programs import Programs
from layoutc.measure.compare.settings import (
    EXACT,
    NO_REPACK,
    OURS,
    Settings,
    contenders,
    trained_context,
    why_left_out,
)
from layoutc.measure.compare.speeds import SPEEDS, Figures, Timer
from layoutc.measure.timing import Sample
from layoutc.rewriter.model import Model
from layoutc.runtime.hardware.allowance import usable_memory
from layoutc.runtime.hardware.cpu import host_name

Say = Callable[[str], object]


@dataclass(frozen=True)
class Comparison:
    about: dict[str, Any]  # what a bug report needs, and no path
    settings: Settings
    contexts: dict[int, Figures]
    starts: dict[str, Sample]
    answers: Answers | None
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        return self.about | {
            "settings": asdict(self.settings) | {"cache": str(self.settings.cache)},
            "contexts": [_context_json(context, figures) for context, figures in self.contexts.items()],
            "start_seconds": samples_json(self.starts),
            "answers": _answers_json(self.answers) if self.answers else None,
            "notes": self.notes,
        }


def compare(model: Model, forms: Forms, programs: Programs, settings: Settings, text: Text, say: Say) -> Comparison:
    """The answers come first, so that a text that is too short costs little waiting."""
    notes: list[str] = []
    ways = contenders(forms, programs.bench, settings)
    if NO_REPACK not in ways:
        notes.append("This llama-bench cannot turn repacking off, which is sometimes faster, so that was not timed.")
    trials = _try_out(ways, programs.bench, notes, say)
    reasons = {name: why_left_out(name, trial.output) for name, trial in trials.items()}
    ways = {name: ways[name] for name, reason in reasons.items() if not reason}
    notes += filter(None, reasons.values())
    answers = None
    if settings.chunks and programs.perplexity:
        scorer = Scorer(programs.perplexity, ways, settings, forms.scratch, say)
        try:
            answers = scorer.answers(text, min(CHUNK, trained_context(model)))
        except NotScored as failure:
            notes.append(f"The answers were not compared: {failure}")
    elif settings.chunks:
        notes.append("The answers were not compared: this llama.cpp has no llama-perplexity.")
    timer = Timer(programs.bench, ways, settings, say)
    timer.warm_up()
    contexts = {context: timer.at_context(context) for context in settings.contexts}
    described = about(model, trials[EXACT].output, _version(trials[EXACT]))
    return Comparison(described, settings, contexts, timer.starts(), answers, notes)


def best_stock(speeds: Mapping[str, Sample]) -> str:
    return max((name for name in speeds if name not in OURS), key=lambda name: speeds[name].median)


def _try_out(ways: Mapping[str, Contender], bench: Path, notes: list[str], say: Say) -> dict[str, Run]:
    """Those that run. A stock setting may not: a board may lack the memory for repacking."""
    trials: dict[str, Run] = {}
    failures: list[LayoutcError] = []
    for name, contender in ways.items():
        if name in OURS and not trials:
            raise failures[0]
        say(f"Trying: {name}")
        try:
            trials[name] = contender.try_out(bench)
        except LayoutcError as error:
            if name in OURS:
                raise
            failures.append(error)
            notes.append(f"llama.cpp did not run with this setting: `{name}`.")
    return trials


def _version(trial: Run) -> str:
    record = trial.records[0] if trial.records else {}
    return f"{record.get('build_commit', 'unknown')} (build {record.get('build_number', 'unknown')})"


def about(model: Model, output: str, version: str) -> dict[str, Any]:
    """`output` is that of a run under layoutc, and `version` llama.cpp's."""
    lines = (line.partition("layoutc: ")[2] for line in output.splitlines())
    return {
        "model": model.path.name,
        "model_bytes": sum(shard.size for shard in model.shards),
        "cpu": host_name(),
        "ram_bytes": usable_memory(),
        "system": f"{platform.system()} {platform.machine()}",
        "llama_cpp": version,
        "layoutc": __version__,
        "kernels": [line for line in lines if line.startswith("using ") or "% of the " in line],
    }


def _context_json(context: int, figures: Figures) -> dict[str, Any]:
    result: dict[str, Any] = {"context": context} | {key: samples_json(each) for key, each in figures.items()}
    return result | {"best_stock": {key: best_stock(figures[key]) for key in SPEEDS}}


def _answers_json(answers: Answers) -> dict[str, Any]:
    fields = asdict(answers)
    head = {"tokens": answers.head_tokens, **fields["head"]} if answers.head else None
    return {"text": answers.text, "tokens": answers.tokens, **fields["figures"], "fast_head": head}


def samples_json(samples: Mapping[str, Sample]) -> dict[str, Any]:
    return {name: {"median": each.median, "spread": each.spread, "runs": each.values} for name, each in samples.items()}
