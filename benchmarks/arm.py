"""Our Arm kernels against llama.cpp's, under the cycle model."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace

import click

from benchmarks import peer_arm
from benchmarks.timing import heading, main, table, verdict
from layoutc.compiler.canonical import digest
from layoutc.compiler.language import interleave
from layoutc.compiler.model import Layout
from layoutc.compiler.schedule import Schedule
from layoutc.measure.choices import formats, layouts_named
from layoutc.measure.cycles import modeller
from layoutc.measure.cycles_kernel import FAMILIES, GEMM, GEMV, QUANTIZE, KernelModel, Work, arm_compiler
from layoutc.runtime.hardware.costs import MODELLED_CORES, core_named
from layoutc.runtime.hardware.defaults import default_layout, default_schedule
from layoutc.runtime.sources import read_layout

# The first core of each target is the one that the goals are set on.
CORES = {"neon-dotprod": ("neoverse-n1",), "neon-i8mm": ("neoverse-n2", "neoverse-v1", "neoverse-v2")}
# Speed against llama.cpp's repacked kernels: what must be reached, and the aim.
GOALS = {
    "neon-dotprod": {"Q4_K": {GEMV: (1.1, 1.3), GEMM: (1.4, 1.7)}, "Q6_K": {GEMV: (1.3, 2.0), GEMM: (1.4, 2.0)}},
    "neon-i8mm": {"Q4_K": {GEMV: (1.1, 1.3), GEMM: (1.7, 2.0)}, "Q6_K": {GEMV: (1.3, 2.0), GEMM: (1.4, 2.0)}},
}
GCC_ALLOWANCE = 1.15
_SHORTHAND_CHUNK = {"neon-dotprod": 4, "neon-i8mm": 8}
KERNEL_NAMES = {GEMV: "gemv", GEMM: "gemm"}


def modelled(layout: Layout, target: str, family: str = "clang") -> KernelModel:
    """With the checked-in schedule, whatever `layoutc tune` has remembered on this machine."""
    return KernelModel(layout, target, arm_compiler(family), default_schedule(target))


@dataclass(frozen=True)
class Entry:
    label: str
    layout: Layout
    goals: Mapping[Work, tuple[float, ...]]


def entries(type_name: str, target: str) -> list[Entry]:
    """The shorthand, the layout that `rewrite` picks, and the first example of the docs, which has only a floor."""
    source, chunk, goals = formats()[type_name], _SHORTHAND_CHUNK[target], GOALS[target][type_name]
    shorthand, default = interleave(source, 4, chunk, "shorthand"), default_layout(source, target)
    if digest(shorthand) == digest(default):
        found = [Entry(f"rows 4 chunk {chunk} (default)", default, goals)]
    else:
        found = [Entry(f"rows 4 chunk {chunk}", shorthand, goals), Entry(f"{default.name} (default)", default, goals)]
    example = read_layout("q4k_x4.layout")
    if (type_name, target) == (example.format.name, "neon-i8mm"):
        found.append(Entry(example.name, example, {GEMV: (1.0,), GEMM: (1.0,)}))
    return found


def method() -> str:
    compilers = " and ".join(arm_compiler(family).version for family in FAMILIES)
    return (
        f"Modelled with {modeller()}, not measured on Arm hardware: {GEMM.rows} rows, k = {GEMM.k}, 1 token (gemv) or "
        f"{GEMM.tokens} (gemm), without quantising. Compilers: {compilers}; llama.cpp gets the better of the two."
    )


def report() -> None:
    heading("Arm kernels, modelled cycles", method())
    columns = ["Core", "Type", "Layout", "Kernel", "llama.cpp plain", "repacked", "layoutc", "Against repacked"]
    rows = (row for target in CORES for type_name in GOALS[target] for row in _kernel_rows(type_name, target))
    table([*columns, "Must / aim", "gcc's cycles over clang's"], rows)
    heading("Activation quantiser, modelled cycles per activation", f"{QUANTIZE.tokens} tokens, k = {QUANTIZE.k}.")
    rows = (row for target in CORES for type_name in ("Q4_K", "Q4_0") for row in _quantiser_rows(type_name, target))
    table(["Core", "For weights", "llama.cpp plain", "repacked", "layoutc, clang", "layoutc, gcc", "Gain"], rows)


def _kernel_rows(type_name: str, target: str) -> Iterator[Sequence[object]]:
    cores = CORES[target]
    peers = [peer_arm.peer_cycles(type_name, target, repacked, cores) for repacked in (False, True)]
    for entry in entries(type_name, target):
        for work, goal in entry.goals.items():
            clang, gcc = (modelled(entry.layout, target, family).run(work, cores).cycles for family in FAMILIES)
            for core in cores:
                plain, repacked = (getattr(peer[core], KERNEL_NAMES[work]) for peer in peers)
                ratio, lag = repacked / clang[core], gcc[core] / clang[core]
                cycles = [f"{count:,.0f}" for count in (plain, repacked, clang[core])]
                judged = verdict(ratio, goal if core == cores[0] else ())
                by_gcc = f"{lag - 1:+.0%}" + (" **missed**" if lag > GCC_ALLOWANCE else "")
                yield [core, type_name, entry.label, KERNEL_NAMES[work], *cycles, *judged, by_gcc]


def _quantiser_rows(type_name: str, target: str) -> Iterator[Sequence[object]]:
    cores, layout = CORES[target], default_layout(formats()[type_name], target)
    peers = [peer_arm.peer_cycles(type_name, target, repacked, cores) for repacked in (False, True)]
    ours = [modelled(layout, target, family).unit_cycles(QUANTIZE, cores) for family in FAMILIES]
    for core in cores:
        costs = [peer[core].quantize / QUANTIZE.size for peer in peers] + [cost[core] for cost in ours]
        yield [core, type_name, *(f"{cost:.2f}" for cost in costs), f"{min(costs[:2]) / costs[2]:.2f}x"]


def _quick(model: KernelModel, works: Sequence[Work], cores: Sequence[str]) -> None:
    """Compares with the cycles recorded in the cost table, so that llama.cpp is not needed."""
    print(f"{model.layout.name} on {model.target}, {model.compiler.version}, {model.schedule}")
    for work in map(model.fitted, works):
        result = model.run(work, cores)
        against = functools.partial(_against_peer, model, work)
        cycles = "".join(f"; {core} {count:,}{against(core, count)}" for core, count in result.cycles.items())
        print(f"{work.function}, {work.tokens} tokens: {result.instructions:,} instructions{cycles}")
        print("   ", ", ".join(f"{name} {count}" for name, count in list(result.mix.items())[:14]), flush=True)


def _against_peer(model: KernelModel, work: Work, core: str, cycles: int) -> str:
    recorded, type_name = core_named(core, model.target), model.layout.format.name
    kernel = "quantize" if work.function == "quantize" else KERNEL_NAMES.get(Work(work.function, work.tokens))
    peer = recorded.repacked(type_name) or recorded.plain(type_name)
    return f" ({getattr(peer, kernel) * work.size / cycles:.2f}x llama.cpp)" if peer and kernel else ""


@click.command(help=__doc__)
@click.option(
    "--quick", "names", multiple=True, metavar="FORMAT|FILE", help="Model only this, with its instruction mix."
)
@click.option("--target", type=click.Choice(sorted(set(MODELLED_CORES.values()))), default="neon-i8mm")
@click.option("--compiler", "families", type=click.Choice(FAMILIES), multiple=True, default=FAMILIES[:1])
@click.option("--core", "cores", type=click.Choice(list(MODELLED_CORES)), multiple=True)
@click.option("--count", is_flag=True, help="Count instructions and model no cycles, which is faster.")
@click.option("--shape", type=(int, int), metavar="ROWS CHUNK", help="Use this interleave of the format.")
@click.option("--set", "changes", type=(click.Choice([f.name for f in fields(Schedule)]), int), multiple=True)
@click.option("--tokens", type=click.IntRange(1), multiple=True, help="Model these token counts, not 1 and 32.")
@click.option("--quantize", is_flag=True, help="Model the quantiser.")
def command(
    names: Sequence[str],
    target: str,
    families: Sequence[str],
    cores: Sequence[str],
    count: bool,
    shape: tuple[int, int] | None,
    changes: Sequence[tuple[str, int]],
    tokens: Sequence[int],
    quantize: bool,
) -> None:
    if not names:
        return report()
    cores = () if count else cores or CORES.get(target, ("cortex-a72",))[:1]
    works = [Work("matmul", number) for number in tokens] + [QUANTIZE] * quantize or [GEMV, GEMM]
    schedule = replace(default_schedule(target), **dict(changes))
    for layout in (layout for name in names for layout in layouts_named(name, target)):
        shaped = interleave(layout.source or layout, *shape, layout.format.name.lower()) if shape else layout
        for family in families:
            _quick(KernelModel(shaped, target, arm_compiler(family), schedule), works, cores)


if __name__ == "__main__":
    main(command)
