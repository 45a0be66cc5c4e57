"""What a comparison asks of llama.cpp, and the ways in which it runs the model."""

from collections.abc import Mapping, Sequence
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
_SWITCHES = {FAST: "LAYOUTC_FAST", FAST_HEAD: "LAYOUTC_FAST_HEAD"}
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
    flash = {True: (*settings.cache_options, "-fa", "1")}
    if settings.cache.value in _FLOAT_CACHES:  # quantised values need flash attention
        flash[False] = (*settings.cache_options, "-fa", "0")
    return ways_to_run(forms, settings.threads, flash, (FAST, FAST_HEAD), can_switch_repacking(bench))


def ways_to_run(
    forms: Forms, threads: int, options: Mapping[bool, Sequence[str]], switches: Sequence[str], can_stay_plain: bool
) -> dict[str, Contender]:
    """`options` are the program's, with flash attention and perhaps without."""

    def way(name: str, case: str, flash: bool = True) -> Contender:
        environment = {variable: str(int(switch == name)) for switch, variable in _SWITCHES.items()}
        model = forms.rewritten if case == LAYOUTC else forms.plain
        return Contender(case, model, threads, environment, options[flash])

    cases = {DEFAULT: RUNTIME_REPACK} | ({NO_REPACK: PLAIN} if can_stay_plain else {})
    stock = {name: way(name, case) for name, case in cases.items()}
    if False in options:
        stock |= {f"{name} -fa off".removeprefix(f"{DEFAULT} "): way(name, case, False) for name, case in cases.items()}
    ours = {name: way(name, LAYOUTC) for name in (EXACT, *switches)}
    return stock | ours | ({PLAIN_FILE: replace(ours[EXACT], model=forms.plain)} if forms.differ else {})


def why_left_out(name: str, said: str) -> str | None:
    """A note, if what the bridge said shows that this way's switch had no effect."""
    if name == FAST and "--fast changes nothing" in said:
        return "`--fast` changes nothing for this model on this CPU."
    if name == FAST_HEAD and "--fast-head: " not in said:
        return "`--fast-head` leaves this model's head exact."
    return None
