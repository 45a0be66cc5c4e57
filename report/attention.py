"""The KV cache and attention's work, from a model's metadata, as llama.cpp lays them out."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from layoutc.rewriter.tensors import Tensor
from layoutc.rewriter.values import Value

MAX_LAYERS = 4096

# One layer in this many sees the whole context, and the others a window. A file may say otherwise.
_WINDOW_PERIOD = {"gemma2": 2, "gpt-oss": 2, "gemma3n": 5, "gemma3": 6, "plamo3": 8} | dict.fromkeys(
    ("afmoe", "cohere2", "exaone4", "exaone-moe", "llama4", "olmo2", "smallthinker"), 4
)
_WINDOW_IGNORED = ("llama", "phi3", "qwen2", "qwen2moe", "qwen3", "qwen3moe", "starcoder2")
_RECURRENT = ("ssm_", "shortconv", "time_mix")


@dataclass(frozen=True)
class Attention:
    """One layer. The counts are per position of the context."""

    cached: int  # elements of keys and values
    multiply_adds: int  # for one new token
    window: int | None
    shared: bool = False  # it reads an earlier layer's cache


@dataclass(frozen=True)
class Settings:
    """The metadata under an architecture's prefix. A value that is missing or makes no sense reads as 0."""

    metadata: Mapping[str, Value]

    @property
    def architecture(self) -> str:
        name = self.metadata.get("general.architecture")
        return name if isinstance(name, str) else "unnamed"

    def raw(self, key: str) -> Value | None:
        return self.metadata.get(f"{self.architecture}.{key}")

    def count(self, key: str, layer: int = 0) -> int:
        value = self.raw(key)
        if isinstance(value, tuple):
            value = value[layer] if layer < len(value) else 0
        return int(value) if isinstance(value, int) and value > 0 else 0

    @property
    def layers(self) -> int:
        """Those that decoding runs: llama.cpp skips the multi-token-prediction layers at the end."""
        return max(min(self.count("block_count"), MAX_LAYERS) - self.count("nextn_predict_layers"), 0)


def split_name(name: str) -> tuple[int | None, str]:
    """`blk.3.attn_q.weight` is (3, "attn_q.weight")."""
    match = re.fullmatch(r"blk\.([0-9]+)\.(.*)", name, re.DOTALL)
    return (int(match[1]), match[2]) if match else (None, name)


def attention_layers(settings: Settings, tensors: Sequence[Tensor]) -> tuple[Counter[Attention], list[str]]:
    """How many layers there are of each kind, and what had to be assumed."""
    parts: defaultdict[int | None, set[str]] = defaultdict(set)
    for tensor in tensors:
        layer, part = split_name(tensor.name)
        parts[layer].add(part)
    recurrent = {layer for layer, names in parts.items() if any(name.startswith(_RECURRENT) for name in names)}
    attending = [
        layer
        for layer in range(settings.layers)
        if layer not in recurrent or parts[layer] & {"attn_q.weight", "attn_k.weight"}
    ]
    layers = Counter(kind for layer in attending if (kind := _layer(settings, layer, parts[layer])).cached)
    notes = []
    if recurrent:
        notes.append(f"The state of its {len(recurrent)} recurrent or convolution layers is not counted.")
    elif not layers:
        notes.append("The file does not describe its attention heads, so no KV cache or attention is counted.")
    if settings.count("attention.kv_lora_rank") and any(map(_is_expanded, parts.values())):
        notes.append("It has no attn_k_b, so llama.cpp caches whole keys and values; a newer conversion caches less.")
    if settings.count("attention.sliding_window") and _window_pattern(settings) is None:
        window = settings.count("attention.sliding_window")
        notes.append(f"The file does not say which layers use its {window}-token window, so all are taken to.")
    return layers, notes


def _layer(settings: Settings, layer: int, parts: set[str]) -> Attention:
    heads = settings.count("attention.head_count", layer)
    given = settings.raw("attention.head_count_kv") is not None
    kv_heads = settings.count("attention.head_count_kv", layer) if given else heads
    window = _window(settings, layer)
    latent = settings.count("attention.kv_lora_rank")
    if latent and not _is_expanded(parts):
        # All heads share one latent vector, which serves as both key and value.
        key = latent + settings.count("rope.dimension_count")
        return Attention(key, heads * (key + latent), window)

    def length(key: str) -> int:
        usual = settings.count(key) or settings.count("embedding_length") // max(heads, 1)
        return (window and settings.count(f"{key}_swa")) or usual

    width = length("attention.key_length") + length("attention.value_length")
    shared = layer >= settings.layers - settings.count("attention.shared_kv_layers")
    return Attention(kv_heads * width, heads * width, window, shared)


def _is_expanded(parts: set[str]) -> bool:
    return "attn_kv_b.weight" in parts and "attn_k_b.weight" not in parts


def _window_pattern(settings: Settings) -> Value | None:
    if settings.architecture in _WINDOW_IGNORED:
        return 1
    given = settings.raw("attention.sliding_window_pattern")
    return given if isinstance(given, int | tuple) else _WINDOW_PERIOD.get(settings.architecture)


def _window(settings: Settings, layer: int) -> int | None:
    pattern = _window_pattern(settings)
    if isinstance(pattern, tuple):
        slides = bool(settings.count("attention.sliding_window_pattern", layer))
    else:
        slides = not isinstance(pattern, int) or pattern <= 0 or layer % pattern != pattern - 1
    return settings.count("attention.sliding_window") or None if slides else None
