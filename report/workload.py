"""What a model reads and computes for a token, from its header alone."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from math import prod

from layoutc.compiler.model import Layout
from layoutc.errors import LayoutcError, printable
from layoutc.report.caches import Memory, memory_of
from layoutc.report.layers import layers_of
from layoutc.report.settings import Settings, split_name
from layoutc.rewriter.identify import is_projector
from layoutc.rewriter.model import is_tied
from layoutc.rewriter.roles import Role, role_of
from layoutc.rewriter.tensors import TYPES, Tensor
from layoutc.rewriter.values import Value

TYPES_BY_NAME = {kind.name: kind for kind in TYPES.values()}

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
class Header:
    """A file's header or a preset's, with each tensor in the layout that layoutc would run it in."""

    name: str
    metadata: Mapping[str, Value]
    tensors: tuple[Tensor, ...]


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
    def multiplied(self) -> float:
        """Times its weights, by one token."""
        return self.passes * self.chosen if self.use in (Use.MATMUL, Use.HEAD, Use.EXPERTS) else 0


@dataclass(frozen=True)
class Totals:
    tensors: int = 0
    size: int = 0
    weights: int = 0
    inputs: int = 0  # activations in, for one token
    outputs: int = 0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(frozen=True)
class Workload:
    header: Header
    groups: Mapping[Kind, Totals]
    kinds: tuple[Kind, ...] = ()  # one for each tensor
    memory: Memory = field(default_factory=Memory)
    on_disk: int = 0  # bytes that llama.cpp does not load, or reads by the row
    replies: bool = True  # by itself, a token at a time
    warnings: tuple[str, ...] = ()  # what may make the whole forecast wrong
    assumptions: tuple[str, ...] = ()

    @property
    def described(self) -> bool:
        """More is known of it than its size."""
        return bool(self.kinds)

    @property
    def size(self) -> int:
        return sum(totals.size for totals in self.groups.values())

    @property
    def parameters(self) -> int:
        return sum(totals.weights for totals in self.groups.values())

    @property
    def is_interleaved(self) -> bool:
        return any(kind.layout for kind in self.groups)

    def weight_bytes(self, tokens: float = 1) -> float:
        return sum(totals.size * kind.read(tokens) for kind, totals in self.groups.items())

    @property
    def multiply_adds(self) -> float:
        return sum(totals.weights * kind.multiplied for kind, totals in self.groups.items())


def workload_of(header: Header) -> Workload:
    if is_projector(header.metadata.get):
        raise LayoutcError(f"{printable(header.name)}: this is a projector, and only language models are forecast")
    settings = Settings(header.metadata)
    layers = layers_of(settings, header.tensors)
    memory = memory_of(settings, layers)
    loaded, busy = {layer.block for layer in layers}, [layer.block for layer in layers if not layer.idle]
    passes, last = Counter(busy), busy[-1] if busy else None
    names = {tensor.name for tensor in header.tensors}
    heads = (
        f"blk.{last}.nextn.shared_head_head.weight",
        "output.weight",
        *["token_embd.weight"] * is_tied(header.tensors),
    )
    head = next((name for name in heads if name in names and settings.has_head), None)
    idle = _TOWERS + ("enc.",) * any(name.startswith("dec.") for name in names)

    def predicts(block: int | None) -> bool:
        return block is not None and block >= settings.layers and bool(settings.count("nextn_predict_layers"))

    def stays_on_disk(tensor: Tensor) -> bool:
        block, _ = split_name(tensor.name)
        lazy = settings.traits.lazy_table and tensor.name == _LAYER_TABLE and tensor.size > _LAZY_BYTES
        return lazy or (predicts(block) and block not in loaded)

    def kind_of(tensor: Tensor) -> Kind:
        block, part = split_name(tensor.name)
        absorbed = part == "attn_kv_b.weight" and f"blk.{block}.attn_k_b.weight" in names
        unused = (
            (predicts(block) and block not in passes) or absorbed or tensor.name.startswith((*idle, "output.weight"))
        )
        use = Use.HEAD if tensor.name == head else Use.UNUSED if unused else _use(tensor, part)
        times = 1 if block is None else max(passes[block], 1)
        final = use is Use.HEAD or (bool(head) and times == 1 and block == last and part.startswith("ffn_"))
        chosen = _chosen(tensor, settings) if use is Use.EXPERTS else 1
        return Kind(tensor.type.name, use, tensor.layout, _is_repackable(tensor, use), final, times, chosen)

    kinds = tuple(map(kind_of, header.tensors))
    groups: defaultdict[Kind, Totals] = defaultdict(Totals)
    for tensor, kind in zip(header.tensors, kinds, strict=True):
        matrices = round(prod(tensor.shape[2:]) * kind.chosen * kind.passes)
        groups[kind] += Totals(
            kind.passes, tensor.size, prod(tensor.shape), tensor.k * matrices, tensor.rows * matrices
        )
    notes = list(memory.notes)
    if any(kind.use is Use.EXPERTS and kind.chosen == 1 for kind in groups) and not settings.raw("expert_used_count"):
        notes.append("The file does not say how many experts a token uses, so all are counted.")
    if "enc." in idle:
        notes.append("Its encoder reads the prompt, and is taken to cost what its decoder would.")
    on_disk = sum(tensor.size for tensor in header.tensors if stays_on_disk(tensor))
    writes, drafts = settings.has_head and settings.has_memory, settings.traits.draft or predicts(last)
    warnings = tuple(_warnings(settings, writes, drafts))
    return Workload(header, dict(groups), kinds, memory, on_disk, writes and not drafts, warnings, tuple(notes))


def workload_of_size(size: float) -> Workload:
    """A dense model of which only the bytes are known."""
    kind = Kind("unknown", Use.MATMUL, None, repackable=False, final=False)
    return Workload(Header(f"a {size / 1e9:.3g} GB model", {}, ()), {kind: Totals(size=round(size))})


def _warnings(settings: Settings, writes: bool, drafts: bool) -> Iterator[str]:
    if not settings.traits.known:
        name = printable(settings.architecture[:40])
        yield f"Architecture '{name}' is not known here, so these figures, for a usual decoder, may be far off."
    if drafts:
        yield "This is a draft head, which runs only beside its model: give it to --draft."
    elif not writes:
        yield "This model does not write token by token, so only the figures for prefill apply."


def _use(tensor: Tensor, part: str) -> Use:
    role = role_of(tensor.name)
    if role is Role.LOOKUP or part.endswith((*_TABLES, "_exps.bias")):
        return Use.LOOKUP
    if len(tensor.shape) > 2 and (role is Role.EXPERTS or part.endswith(("exps.weight", *_ADAPTERS))):
        return Use.EXPERTS
    return Use.MATMUL if tensor.rows > 1 and part.endswith(".weight") else Use.ELEMENTWISE


def _chosen(tensor: Tensor, settings: Settings) -> float:
    """Each layer may store, and use, its own number of experts."""
    block, part = split_name(tensor.name)
    key = "attention.value_expert_used_count" if part.startswith("attn_") else "expert_used_count"
    stored = max(tensor.shape[2], 1)
    used = 1 if part.endswith(_ADAPTERS) else settings.count(key, block or 0)
    return min(used or stored, stored) / stored


def _is_repackable(tensor: Tensor, use: Use) -> bool:
    flat = use is Use.EXPERTS or (use in (Use.MATMUL, Use.HEAD) and prod(tensor.shape[2:]) == 1)
    return flat and tensor.rows % (_REPACK_ROWS * (2 if tensor.type.block_size > 32 else 1)) == 0
