"""What a model reads and computes for a token, from its header alone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import prod

from layoutc.errors import LayoutcError, printable
from layoutc.report.caches import Memory, memory_of
from layoutc.report.layers import layers_of
from layoutc.report.settings import Settings
from layoutc.report.uses import Kind, Usage, Use
from layoutc.rewriter.identify import is_projector
from layoutc.rewriter.tensors import TYPES, Tensor
from layoutc.rewriter.values import Value

TYPES_BY_NAME = {kind.name: kind for kind in TYPES.values()}


@dataclass(frozen=True)
class Header:
    """A file's header or a preset's, with each tensor in the layout that layoutc would run it in."""

    name: str
    metadata: Mapping[str, Value]
    tensors: tuple[Tensor, ...]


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

    @property
    def is_in_floats(self) -> bool:
        """All that is ours of it."""
        return self.is_interleaved and all(kind.is_floats for kind in self.groups if kind.layout)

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
    usage = Usage(settings, layers, header.tensors)
    kinds = tuple(map(usage.kind_of, header.tensors))
    groups: defaultdict[Kind, Totals] = defaultdict(Totals)
    for tensor, kind in zip(header.tensors, kinds, strict=True):
        matrices = round(prod(tensor.shape[2:]) * kind.chosen * kind.passes)
        groups[kind] += Totals(
            kind.passes, tensor.size, prod(tensor.shape), tensor.k * matrices, tensor.rows * matrices
        )
    notes = list(memory.notes)
    if any(kind.use is Use.EXPERTS and kind.chosen == 1 for kind in groups) and not settings.raw("expert_used_count"):
        notes.append("The file does not say how many experts a token uses, so all are counted.")
    if usage.has_decoder_stack:
        notes.append("Its encoder reads the prompt, and is taken to cost what its decoder would.")
    on_disk = sum(tensor.size for tensor in header.tensors if usage.stays_on_disk(tensor))
    writes, drafts = settings.has_head and settings.has_memory, usage.is_draft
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
