"""What llama.cpp does with each tensor of a model, when it computes a token."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from math import prod

from layoutc.compiler.model import Layout
from layoutc.report.layers import Layer
from layoutc.report.settings import Settings, split_name
from layoutc.rewriter.model import is_tied
from layoutc.rewriter.roles import Role, role_of
from layoutc.rewriter.tensors import Tensor

_TOWERS = ("v.", "a.", "mm.")  # vision and audio encoders stored beside the language model
_LAYER_TABLE = "per_layer_token_embd.weight"
_TABLES = (
    *(_LAYER_TABLE, "token_types.weight", "mask_embd.weight", "attn_rel_b.weight", "ffn_gate_tid2eid.weight"),
    *("indexer_compressor_ape.weight", "markov_w1.weight", "selector_predecessor.weight", "selector_successor.weight"),
)
_ADAPTERS = (".lora_a", ".lora_b")  # stacks in the model itself, of which a token uses one
_LAZY_BYTES = 4 << 30
_REPACK_ROWS = 4  # llama.cpp repacks whole groups of rows: 8 of a K type, at least 4 of the others


class Use(Enum):
    MATMUL = "matmul"  # read whole, and multiplied by every token
    HEAD = "head"  # likewise, but only by tokens whose logits are wanted
    EXPERTS = "experts"
    ELEMENTWISE = "elementwise"  # norms and biases: read, and too small to count as work
    LOOKUP = "lookup"  # one row a token, which counts as nothing
    UNUSED = "unused"


@dataclass(frozen=True)
class Kind:
    """Tensors of one kind cost the same per weight."""

    type: str
    use: Use
    layout: Layout | None
    repackable: bool  # by llama.cpp at load, where it has a kernel for the type
    final: bool  # past the last attention, so only tokens whose logits are wanted get here
    passes: int = 1  # in one step
    chosen: float = 1  # the share of a stack of experts that a token uses

    def read(self, tokens: float = 1) -> float:
        """Times its bytes, in one step. Tokens choose experts independently, so a batch reads more of them."""
        return 0 if self.use in (Use.LOOKUP, Use.UNUSED) else self.passes * float(1 - (1 - self.chosen) ** tokens)

    @property
    def is_floats(self) -> bool:
        """Floats that we multiply. In a plain file they stay where they lie."""
        return self.layout is not None and self.layout.format.is_floats

    @property
    def multiplied(self) -> float:
        """Times its weights, by one token."""
        return self.passes * self.chosen if self.use in (Use.MATMUL, Use.HEAD, Use.EXPERTS) else 0


class Usage:
    def __init__(self, settings: Settings, layers: Sequence[Layer], tensors: Sequence[Tensor]) -> None:
        self._settings, self._names = settings, {tensor.name for tensor in tensors}
        busy = [layer.block for layer in layers if not layer.idle]
        self._loaded, self._passes = {layer.block for layer in layers}, Counter(busy)
        self._last = busy[-1] if busy else None
        tied = ["token_embd.weight"] if is_tied(tensors) else []
        heads = (f"blk.{self._last}.nextn.shared_head_head.weight", "output.weight", *tied) if settings.has_head else ()
        self._head = next(filter(self._names.__contains__, heads), None)
        self.has_decoder_stack = any(name.startswith("dec.") for name in self._names)
        self.is_draft = settings.traits.draft or self._predicts(self._last)

    def kind_of(self, tensor: Tensor) -> Kind:
        block, suffix = split_name(tensor.name)
        use = Use.HEAD if tensor.name == self._head else Use.UNUSED if self._is_unused(tensor) else _use(tensor, suffix)
        passes = 1 if block is None else max(self._passes[block], 1)
        closing = self._head is not None and passes == 1 and block == self._last and suffix.startswith("ffn_")
        chosen = _chosen(tensor, self._settings) if use is Use.EXPERTS else 1
        final = closing or use is Use.HEAD
        return Kind(tensor.type.name, use, tensor.layout, _is_repackable(tensor, use), final, passes, chosen)

    def stays_on_disk(self, tensor: Tensor) -> bool:
        block, _ = split_name(tensor.name)
        lazy = self._settings.traits.lazy_table and tensor.name == _LAYER_TABLE and tensor.size > _LAZY_BYTES
        return lazy or (self._predicts(block) and block not in self._loaded)

    def _is_unused(self, tensor: Tensor) -> bool:
        """For a tensor that is not the head in use."""
        block, suffix = split_name(tensor.name)
        if suffix == "attn_kv_b.weight" and f"blk.{block}.attn_k_b.weight" in self._names:
            return True  # its two halves serve in its place
        encoder = ["enc."] if self.has_decoder_stack else []
        elsewhere = (*_TOWERS, "output.weight", *encoder)
        return tensor.name.startswith(elsewhere) or (self._predicts(block) and block not in self._passes)

    def _predicts(self, block: int | None) -> bool:
        settings = self._settings
        return block is not None and block >= settings.layers and bool(settings.count("nextn_predict_layers"))


def _use(tensor: Tensor, suffix: str) -> Use:
    role = role_of(tensor.name)
    if role is Role.LOOKUP or suffix.endswith((*_TABLES, "_exps.bias")):
        return Use.LOOKUP
    if len(tensor.shape) > 2 and (role is Role.EXPERTS or suffix.endswith(("exps.weight", *_ADAPTERS))):
        return Use.EXPERTS
    return Use.MATMUL if tensor.rows > 1 and suffix.endswith(".weight") else Use.ELEMENTWISE


def _chosen(tensor: Tensor, settings: Settings) -> float:
    """Each layer may store, and use, its own number of experts."""
    block, suffix = split_name(tensor.name)
    key = "attention.value_expert_used_count" if suffix.startswith("attn_") else "expert_used_count"
    stored = max(tensor.shape[2], 1)
    used = 1 if suffix.endswith(_ADAPTERS) else settings.count(key, block or 0)
    return min(used or stored, stored) / stored


def _is_repackable(tensor: Tensor, use: Use) -> bool:
    flat = use is Use.EXPERTS or (use in (Use.MATMUL, Use.HEAD) and prod(tensor.shape[2:]) == 1)
    return flat and tensor.rows % (_REPACK_ROWS * (2 if tensor.type.block_size > 32 else 1)) == 0
