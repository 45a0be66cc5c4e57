"""How a model is run, and the passes through it that this takes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from layoutc.compiler.attention.cache_types import parse_cache_types
from layoutc.errors import LayoutcError
from layoutc.report.caches import MICRO_BATCH, Cache
from layoutc.report.workload import TYPES_BY_NAME
from layoutc.rewriter.tensors import TensorType
from layoutc.runtime.hardware.devices import MAX_CORES

Phase = Literal["prefill", "decode"]
PHASES: tuple[Phase, ...] = ("prefill", "decode")
MAX_BATCH = 4096
_MAX_TOKENS = 1 << 24


@dataclass(frozen=True)
class Scenario:
    """How the model is run."""

    threads: int | None = None  # None: one for each big core
    context: int = 512  # tokens in each sequence's KV cache while decoding
    prompt: int = 512
    batch: int = 1  # sequences decoded together
    kv_type: str = "f16"  # or the keys' and the values', as in q8_0/q4_0
    answer: int = 256  # tokens in a reply
    fast: bool = False  # as `run --fast`
    fast_head: bool = False  # as `run --fast-head`
    mapped: bool = False  # a plain file's bytes are left alone, as under LAYOUTC_PLAIN=mapped

    def __post_init__(self) -> None:
        parse_cache_types(self.kv_type)
        ranges = dict.fromkeys(("prompt", "answer"), (1, _MAX_TOKENS)) | {"context": (0, _MAX_TOKENS)}
        for name, (low, high) in (ranges | {"batch": (1, MAX_BATCH), "threads": (1, MAX_CORES)}).items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise LayoutcError(f"{name} must be between {low} and {high:,}, not {value}")

    @cached_property
    def cache_types(self) -> tuple[TensorType, TensorType]:
        key, value = parse_cache_types(self.kv_type)
        return TYPES_BY_NAME[key.upper()], TYPES_BY_NAME[value.upper()]

    def cell_bytes(self, cache: Cache) -> float:
        halves = zip((cache.key, cache.value), self.cache_types, strict=True)
        return cache.heads * sum(length * kind.block_bytes / kind.block_size for length, kind in halves)

    @property
    def longest(self) -> int:
        """The positions that a sequence needs room for."""
        return max(self.context, self.prompt + self.answer)


@dataclass(frozen=True)
class Step:
    """One pass through the model. Its tokens stand, on average, evenly between two positions."""

    tokens: int
    outputs: int  # tokens whose logits are wanted
    sequences: int
    first: int
    last: int

    @classmethod
    def of(cls, phase: Phase, scenario: Scenario) -> "Step":
        return cls.decode(scenario) if phase == "decode" else cls.prefill(scenario)

    @classmethod
    def decode(cls, scenario: Scenario, per_sequence: int = 1) -> "Step":
        tokens = scenario.batch * per_sequence
        return cls(tokens, tokens, scenario.batch, scenario.context, scenario.context)

    @classmethod
    def prefill(cls, scenario: Scenario) -> "Step":
        return cls(min(scenario.prompt, MICRO_BATCH), 1, 1, 0, scenario.prompt)

    @classmethod
    def answering(cls, scenario: Scenario) -> "Step":
        return cls(scenario.batch, scenario.batch, scenario.batch, scenario.prompt, scenario.prompt + scenario.answer)

    def attended(self, window: int | None) -> float:
        """The mean number of positions that a token looks at."""
        if window is None or window >= self.last:
            return (self.first + self.last) / 2
        if window <= self.first:
            return window
        return window - (window - self.first) ** 2 / (2 * (self.last - self.first))

    def cells(self, cache: Cache) -> float:
        return 0 if cache.idle else self.attended(cache.window) / cache.ratio
