"""A model's metadata, and what llama.cpp adds to it from the architecture's name."""

import functools
import re
import tomllib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Literal

from layoutc.rewriter.values import Value

MAX_LAYERS = 4096


@dataclass(frozen=True)
class Traits:
    """From architectures.toml. Whatever a file's keys settle by themselves is no trait."""

    known: bool = False
    headless: bool = False  # it gives vectors or sound, not tokens
    cacheless: bool = False  # it reads its whole input at once
    cacheless_unless_causal: bool = False
    lazy_table: bool = False  # a large table of per-layer embeddings stays on disk
    listed_windows: bool = False  # a list says which layers have the window; with no such trait, none has
    windows_everywhere: bool = False  # unless it has that list
    window_period: int = 0  # one layer in this many sees the whole context, unless the file says otherwise
    first_is_full: bool = False  # that is the first of each period, not the last
    default_window: int = 0
    fixed_window: int = 0  # replaces any window but 0
    windowed_depth: int = 0  # only a model of this many layers has windows
    keeps_every_cell: bool = False  # its window saves no memory
    own_caches: int = 0  # later layers read these layers' caches
    state_only: bool = False
    state_everywhere: bool = False  # beside attention
    attention_period: int = 0  # one layer in this many attends, and the others keep a state
    one_job_a_layer: bool = False  # a feed-forward layer has neither
    state: Literal["", "channels", "delayed", "linear"] = ""  # its shape, where the keys do not tell
    compressed: bool = False  # a window of keys, and one key for several earlier positions
    indexers: Literal["", "everywhere", "thinned", "after_dense"] = ""  # which layers have one
    pooled_index_rows: int = 1
    draft: bool = False  # it runs only beside another model
    borrows_caches: bool = False  # that model's
    routing_cache: bool = False  # one more head, which chooses among adapters


@dataclass(frozen=True)
class Settings:
    """The metadata under an architecture's prefix. A value that is missing or makes no sense reads as 0."""

    metadata: Mapping[str, Value]

    @functools.cached_property
    def architecture(self) -> str:
        name = self.metadata.get("general.architecture")
        return name if isinstance(name, str) else "unnamed"

    @functools.cached_property
    def traits(self) -> Traits:
        return _traits().get(self.architecture, Traits())

    def raw(self, key: str) -> Value | None:
        return self.metadata.get(f"{self.architecture}.{key}")

    def count(self, key: str, layer: int = 0, missing: int = 0) -> int:
        value = self.raw(key)
        if isinstance(value, tuple):
            value = value[layer] if layer < len(value) else 0
        return missing if value is None else int(value) if isinstance(value, int) and value > 0 else 0

    def lists(self, key: str, layer: int) -> bool:
        value = self.raw(key)
        return isinstance(value, tuple) and layer in value

    @property
    def blocks(self) -> int:
        return min(self.count("block_count"), MAX_LAYERS)

    @property
    def layers(self) -> int:
        """Without the multi-token-prediction layers at the end, which only a draft runs."""
        return max(self.blocks - self.count("nextn_predict_layers"), 0)

    @property
    def has_memory(self) -> bool:
        may_lack = self.traits.cacheless_unless_causal or self.count("decision.block_count")
        return not (self.traits.cacheless or (may_lack and not self.count("attention.causal", missing=1)))

    @property
    def has_head(self) -> bool:
        """A model that pools its outputs gives vectors."""
        return not (self.traits.headless or self.count("pooling_type"))


def split_name(name: str) -> tuple[int | None, str]:
    """`blk.3.attn_q.weight` is (3, "attn_q.weight")."""
    match = re.fullmatch(r"blk\.([0-9]+)\.(.*)", name, re.DOTALL)
    return (int(match[1]), match[2]) if match else (None, name)


@functools.cache
def _traits() -> Mapping[str, Traits]:
    table = tomllib.loads(files(__package__).joinpath("architectures.toml").read_text("utf-8"))
    table |= {trait: dict.fromkeys(names.split(), True) for trait, names in table.pop("lists").items()}
    by_name: defaultdict[str, dict[str, Any]] = defaultdict(lambda: {"known": True})
    for trait, values in table.items():
        for name, value in values.items():
            by_name[name][trait] = value
    return {name: Traits(**traits) for name, traits in by_name.items()}
