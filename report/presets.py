"""Headers of models that are not on disk: a well-known shape, in one of llama-quantize's mixes of types."""

import functools
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from importlib.resources import files

from layoutc.errors import LayoutcError
from layoutc.report.settings import Settings, split_name
from layoutc.report.workload import TYPES_BY_NAME, Header
from layoutc.rewriter.model import is_tied
from layoutc.rewriter.tensors import Tensor
from layoutc.rewriter.values import Value

DEFAULT_MIX = "Q4_K_M"
_CONVOLUTION = 3  # tokens

# A mix's main type, and the richer one that it gives to the more sensitive tensors.
MIXES = {
    "IQ1_M": ("IQ1_M", "Q2_K"),
    "IQ2_XXS": ("IQ2_XXS", "Q2_K"),
    "IQ2_M": ("IQ2_S", "IQ3_S"),
    "IQ3_M": ("IQ3_S", "Q4_K"),
    "Q2_K": ("Q2_K", "Q3_K"),
    "Q3_K_S": ("Q3_K", "Q3_K"),
    "Q3_K_M": ("Q3_K", "Q4_K"),
    "Q4_K_S": ("Q4_K", "Q5_K"),
    "Q4_K_M": ("Q4_K", "Q6_K"),
    "Q5_K_S": ("Q5_K", "Q5_K"),
    "Q5_K_M": ("Q5_K", "Q6_K"),
} | {name: (name, name) for name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS", "Q6_K", "Q8_0")}
MIXES |= {name: (name, name) for name in ("Q1_0", "Q2_0", "TQ1_0", "TQ2_0", "F16", "BF16")}

# For rows that are no multiple of 256.
_SMALL_BLOCKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_SMALL_BLOCKS |= {name: "IQ4_NL" for name in TYPES_BY_NAME if name.startswith("IQ")}
_Shapes = Iterator[tuple[str, tuple[int, ...]]]


@dataclass(frozen=True)
class Preset:
    layers: int
    width: int
    heads: int
    kv_heads: int
    vocabulary: int
    architecture: str = "llama"
    ffn: int = 0
    head_size: int = 0  # 0: width / heads
    tied: bool = False
    window: int = 0
    convolution_layers: tuple[int, ...] = ()  # they have a short convolution in place of attention
    dense_layers: int = 0  # before the first with experts
    experts: int = 0
    experts_used: int = 0
    shared_experts: int = 0
    expert_ffn: int = 0
    query_rank: int = 0
    latent_rank: int = 0
    rope_size: int = 0

    @property
    def head(self) -> int:
        return self.head_size or self.width // self.heads

    def header(self, name: str, mix: str) -> Header:
        kv_heads = tuple(0 if layer in self.convolution_layers else self.kv_heads for layer in range(self.layers))
        settings: dict[str, Value] = {
            "block_count": self.layers,
            "embedding_length": self.width,
            "expert_used_count": self.experts_used,
            "attention.head_count": self.heads,
            "attention.head_count_kv": kv_heads,
            "shortconv.l_cache": _CONVOLUTION if self.convolution_layers else 0,
            "attention.key_length": self.head,
            "attention.value_length": self.head,
            "attention.sliding_window": self.window,
            "attention.kv_lora_rank": self.latent_rank,
            "rope.dimension_count": self.rope_size,
        }
        metadata = {f"{self.architecture}.{key}": value for key, value in settings.items()}
        tensors = tuple(Tensor(f"{suffix}.weight", shape, TYPES_BY_NAME["F32"]) for suffix, shape in self._shapes())
        return quantized(Header(name, {"general.architecture": self.architecture, **metadata}, tensors), mix)

    def _shapes(self) -> _Shapes:
        for table in ("token_embd",) if self.tied else ("token_embd", "output"):
            yield table, (self.width, self.vocabulary)
        yield "output_norm", (self.width,)
        for layer in range(self.layers):
            for suffix, shape in (*self._attention(layer), *self._feed_forward(layer)):
                yield f"blk.{layer}.{suffix}", shape

    def _attention(self, layer: int) -> _Shapes:
        yield "attn_norm", (self.width,)
        if layer in self.convolution_layers:
            yield "shortconv.in_proj", (self.width, 3 * self.width)
            yield "shortconv.out_proj", (self.width, self.width)
            return
        if self.latent_rank:
            yield "attn_q_a", (self.width, self.query_rank)
            yield "attn_q_b", (self.query_rank, self.heads * (self.head + self.rope_size))
            yield "attn_kv_a_mqa", (self.width, self.latent_rank + self.rope_size)
            yield "attn_k_b", (self.head, self.latent_rank, self.heads)
            yield "attn_v_b", (self.latent_rank, self.head, self.heads)
        else:
            for suffix, heads in (("attn_q", self.heads), ("attn_k", self.kv_heads), ("attn_v", self.kv_heads)):
                yield suffix, (self.width, heads * self.head)
        yield "attn_output", (self.heads * self.head, self.width)

    def _feed_forward(self, layer: int) -> _Shapes:
        def gated(variant: str, hidden: int, *stack: int) -> _Shapes:
            yield f"ffn_gate{variant}", (self.width, hidden, *stack)
            yield f"ffn_up{variant}", (self.width, hidden, *stack)
            yield f"ffn_down{variant}", (hidden, self.width, *stack)

        yield "ffn_norm", (self.width,)
        if not self.experts or layer < self.dense_layers:
            yield from gated("", self.ffn)
            return
        yield "ffn_gate_inp", (self.width, self.experts)
        yield from gated("_exps", self.expert_ffn, self.experts)
        if self.shared_experts:
            yield from gated("_shexp", self.expert_ffn * self.shared_experts)


@functools.cache
def presets() -> Mapping[str, Preset]:
    table = tomllib.loads(files(__package__).joinpath("presets.toml").read_text("utf-8"))
    return {name: Preset(**fields) for name, fields in table.items()}


def preset_named(text: str) -> Header | None:
    """Reads `llama-3.1-8b` or `llama-3.1-8b:Q8_0`."""
    name, _, mix = text.lower().partition(":")
    if name not in presets():
        return None
    mix = mix.upper() or DEFAULT_MIX
    if mix not in MIXES:
        raise LayoutcError(f"{text}: a preset cannot be made in that type. Choose one of {', '.join(MIXES)}.")
    return presets()[name].header(f"{name}:{mix}", mix)


def quantized(header: Header, mix: str) -> Header:
    """The model much as llama-quantize would write it, all plain. Its special cases by architecture are left out."""
    head = "token_embd.weight" if is_tied(header.tensors) else "output.weight"
    layers = Settings(header.metadata).layers

    def retyped(tensor: Tensor) -> Tensor:
        if tensor.rows == 1 or not tensor.name.endswith(".weight") or "ffn_gate_inp" in tensor.name:
            return replace(tensor, layout=None)
        usual, finer = MIXES[mix]
        name = finer if _is_sensitive(tensor.name, mix, layers) else usual
        if tensor.name == head and name not in ("Q8_0", "F16", "BF16"):
            name = "Q5_K" if mix.startswith(("IQ1", "IQ2")) else "Q6_K"
        choices = (TYPES_BY_NAME[name], TYPES_BY_NAME[_SMALL_BLOCKS.get(name, name)], tensor.type)
        return Tensor(tensor.name, tensor.shape, next(kind for kind in choices if tensor.k % kind.block_size == 0))

    return replace(header, tensors=tuple(map(retyped, header.tensors)))


def _is_sensitive(name: str, mix: str, layers: int) -> bool:
    layer, suffix = split_name(name)
    if layer is None:
        return False
    if mix in ("Q2_K", "Q3_K_M"):
        return suffix.startswith(("attn_v.", "ffn_down", "attn_output"))
    eighth = layers // 8
    if mix.startswith("IQ"):
        always = ("attn_v.", "attn_output") if mix in ("IQ2_M", "IQ3_M") else ("attn_v.",)
        return suffix.startswith(always) or (layer < eighth and suffix.startswith("ffn_down"))
    chosen = layer < eighth or (mix.endswith("_M") and (layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2))
    return chosen and suffix.startswith(("attn_v.", "ffn_down"))
