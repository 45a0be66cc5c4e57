"""What a comparison asks of llama.cpp, and the ways in which it runs the model."""

from dataclasses import dataclass, replace
from pathlib import Path

from layoutc.compiler.attention.cache_types import CacheTypes
from layoutc.errors import LayoutcError
from layoutc.measure.bench_llama import LAYOUTC, PLAIN, RUNTIME_REPACK, Contender, can_switch_repacking
from layoutc.measure.compare.forms import Forms
from layoutc.rewriter.model import Model

DEFAULT, NO_REPACK, EXACT, FAST = "default", "--repack 0", "layoutc", "layoutc --fast"
FAST_HEAD, PLAIN_FILE = "layoutc --fast-head", "layoutc, plain file"
OURS = (EXACT, FAST, FAST_HEAD, PLAIN_FILE)
LONG_CONTEXT, PROMPT = 2048, 256
_FLOAT_CACHES = ("f16", "bf16", "f32")


@dataclass(frozen=True)
class Settings:
    threads: int
    cache: CacheTypes
    prompt: int
    generated: int
    contexts: tuple[int, ...]  # tokens that are in the cache already
    rounds: int
    chunks: int  # of the text

    @property
    def cache_options(self) -> tuple[str, ...]:
        return "-ctk", self.cache.key, "-ctv", self.cache.value


def trained_context(model: Model) -> int:
    length = model.metadata.get(f"{model.architecture}.context_length")
    return length if isinstance(length, int) and length > 0 else 1 << 30


def lengths_for(
    model: Model, prompt: int | None, generated: int, contexts: tuple[int, ...]
) -> tuple[int, tuple[int, ...]]:
    """The prompt and the contexts. Past its trained length a model may abort, so the defaults stay within that."""
    trained = trained_context(model)
    prompt = prompt or max(min(PROMPT, trained // 2), 1)
    room = trained - max(prompt, generated)
    if max(contexts, default=0) > room:
        raise LayoutcError(
            f"{model.path}: it holds at most {trained:,} tokens. Shorten --context, --prompt or --generate."
        )
    return prompt, tuple(sorted({0, *(contexts or [min(LONG_CONTEXT, room)])}))


def contenders(forms: Forms, bench: Path, settings: Settings) -> dict[str, Contender]:
    """Flash attention is named on both sides: older builds of llama-bench leave it off, unlike their servers."""

    def way(case: str, flash: bool = True, switch: str = "") -> Contender:
        model = forms.rewritten if case == LAYOUTC else forms.plain
        options = (*settings.cache_options, "-fa", str(int(flash)))
        switches = {name: str(int(name == switch)) for name in ("LAYOUTC_FAST", "LAYOUTC_FAST_HEAD")}
        return Contender(case, model, settings.threads, switches, options)

    stock = {DEFAULT: way(RUNTIME_REPACK)} | ({NO_REPACK: way(PLAIN)} if can_switch_repacking(bench) else {})
    if settings.cache.value in _FLOAT_CACHES:  # quantised values need flash attention
        stock |= {f"{name} -fa off".removeprefix(f"{DEFAULT} "): way(each.case, False) for name, each in stock.items()}
    ours = {
        EXACT: way(LAYOUTC),
        FAST: way(LAYOUTC, switch="LAYOUTC_FAST"),
        FAST_HEAD: way(LAYOUTC, switch="LAYOUTC_FAST_HEAD"),
    }
    return stock | ours | ({PLAIN_FILE: replace(ours[EXACT], model=forms.plain)} if forms.differ else {})
