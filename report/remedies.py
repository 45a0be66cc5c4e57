"""What would speed decoding more than a layout can, each with its forecast."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from math import inf

from layoutc.errors import LayoutcError
from layoutc.report.gain import Setup
from layoutc.report.headers import header_named, planned
from layoutc.report.presets import quantized
from layoutc.report.scenario import MAX_BATCH, Step
from layoutc.report.workload import Header, Workload, workload_of, workload_of_size
from layoutc.words import size_text

_SMALLER_MIXES = ("Q8_0", "Q4_K_M", "Q3_K_M", "Q2_K", "IQ2_XXS")
NO_GAIN = 1.05  # a smaller speed-up is within any run's noise
_WORTH_REQUANTISING = 0.87  # of the bytes
_SMALLER_SIZE = 0.75  # for a model whose types are unknown
_USUAL_DRAFT = "smollm2-135m:Q4_0"
_LARGEST_DRAFT = 0.25  # of the model's bytes a token; a draft that was not asked for is left out above it


@dataclass(frozen=True)
class Draft:
    """Speculative decoding: a small model proposes tokens, and one step of the large one checks them."""

    model: str | None = None  # a file or a preset; None for a typical one
    length: int = 4
    acceptance: float = 0.7  # the chance that a proposal is kept, if those before it were

    def __post_init__(self) -> None:
        if not (1 <= self.length <= 64 and 0 <= self.acceptance <= 1):
            raise LayoutcError("a draft's length must be between 1 and 64, and its acceptance between 0 and 1")

    @property
    def tokens_per_round(self) -> float:
        """The kept proposals, and one token from the large model."""
        return sum(self.acceptance**kept for kept in range(self.length + 1))


@dataclass(frozen=True)
class Remedy:
    name: str
    change: str
    tps: float
    faster: bool
    fits: bool

    @property
    def helps(self) -> bool:
        return self.faster and self.fits


def remedies(setup: Setup, draft: Draft) -> tuple[Remedy, ...]:
    """Those that were tried, whether they help or not."""
    return (
        *_fast_head(setup),
        *islice((each for each in _fewer_bits(setup) if each.helps), 1),
        _wider_bus(setup),
        *_batching(setup),
        *_speculation(setup, draft),
    )


def _remedy(name: str, change: str, setup: Setup, changed: Setup) -> Remedy:
    tps = changed.decode().tps
    return Remedy(name, change, tps, tps >= NO_GAIN * setup.decode().tps, changed.fits is not False)


def _fast_head(setup: Setup) -> Iterator[Remedy]:
    changed, step = replace(setup, scenario=replace(setup.scenario, fast_head=True)), Step.decode(setup.scenario)
    if saved := setup.bytes_read(step) - changed.bytes_read(step):
        change = f"run --fast-head reads up to {saved / setup.bytes_read(step):.0%} fewer bytes"
        yield _remedy("fast_head", change, setup, changed)


def _fewer_bits(setup: Setup) -> Iterator[Remedy]:
    if not setup.workload.described:
        smaller = workload_of_size(setup.workload.size * _SMALLER_SIZE)
        yield _remedy("fewer_bits", f"a {size_text(smaller.size)} file", setup, replace(setup, workload=smaller))
        return
    for mix in _SMALLER_MIXES:
        header = quantized(setup.workload.header, mix)
        if sum(tensor.size for tensor in header.tensors) <= _WORTH_REQUANTISING * setup.workload.size:
            smaller = _on(setup, header)
            change = f"{mix}, {size_text(smaller.size)}, at lower quality"
            yield _remedy("fewer_bits", change, setup, replace(setup, workload=smaller))


def _wider_bus(setup: Setup) -> Remedy:
    device = setup.machine.device
    doubled = 2 * setup.machine.bandwidth / 1e9
    width = f"{2 * device.memory.bus_bits} bits" if device.memory else "twice as wide"
    machine = replace(setup.machine, device=device.with_bandwidth(doubled))
    return _remedy("wider_bus", f"{width}, {doubled:.1f} GB/s", setup, replace(setup, machine=machine))


def _batching(setup: Setup) -> Iterator[Remedy]:
    batch = max(4, 2 * setup.scenario.batch)
    if batch <= MAX_BATCH:
        batched = replace(setup, scenario=replace(setup.scenario, batch=batch))
        yield _remedy("batch", f"{batch} conversations at once, in total", setup, batched)


def _speculation(setup: Setup, draft: Draft) -> Iterator[Remedy]:
    small = _on(setup, header_named(draft.model or _USUAL_DRAFT))
    if not draft.model and small.weight_bytes() > _LARGEST_DRAFT * setup.workload.weight_bytes():
        return
    drafting = replace(setup, workload=small)
    step = Step.decode(setup.scenario)
    proposing = drafting.time(step, "layoutc") if setup.detailed else drafting.ceiling(step)
    checking = setup.time(Step.decode(setup.scenario, draft.length + 1), "layoutc")
    tps = setup.scenario.batch * draft.tokens_per_round / (draft.length * proposing.seconds + checking.seconds)
    name = small.header.name if draft.model else f"a {small.parameters / 1e6:.0f}M model"
    fits = setup.needed_bytes + drafting.needed_bytes <= (setup.machine.device.ram or inf) * 1e9
    change = f"{name} proposes {draft.length}, {draft.acceptance:.0%} accepted"
    yield Remedy("draft", change, tps, tps >= NO_GAIN * setup.decode().tps, fits)


def _on(setup: Setup, header: Header) -> Workload:
    """Another model, rewritten for the same machine."""
    return workload_of(planned(header, setup.machine.device.target) if setup.detailed else header)
