"""Every built-in format against llama.cpp's better path: timed on this machine, and modelled on Arm cores."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import click
import numpy as np

from benchmarks import arm, peer_arm, peer_host
from benchmarks.timing import Sample, alternate, heading, machine, main, rounds_option, table, targets_option
from layoutc.errors import LayoutcError
from layoutc.measure.bench import PREFILL, Call, HostKernel, Shape, activations, uncached
from layoutc.measure.choices import formats
from layoutc.measure.cycles_kernel import GEMM, GEMV
from layoutc.runtime.hardware.defaults import default_layout, default_schedule, reason_to_stay_plain

_MODELLED = {"neoverse-n1": "neon-dotprod", "neoverse-n2": "neon-i8mm", "cortex-a72": "neon"}
_CHECKED = Shape(64, 2048, 8)


def contenders(stack: contextlib.ExitStack, type_name: str, target: str) -> dict[str, Callable[[Shape], Call]]:
    """Ours and llama.cpp's, after a check that all of them compute the same product."""
    kernel = HostKernel(default_layout(formats()[type_name], target), target, default_schedule(target))
    peers = peer_host.peers(stack, type_name, target)
    ours = kernel.matmul(kernel.weights(_CHECKED), activations(_CHECKED))
    for name, peer in peers.items():
        if not np.linalg.norm(peer.product(_CHECKED) - ours) <= 0.02 * np.linalg.norm(ours):
            raise LayoutcError(f"{type_name} on {target}: our product differs from llama.cpp's {name} one")
    return {**{name: peer.call for name, peer in peers.items()}, "layoutc": kernel.call}


def race(calls: Mapping[str, Call], shape: Shape, rounds: int) -> list[str]:
    """Cells for plain, repacked and ours, in 10^9 multiply-adds a second, and for our gain over the better peer."""
    rates: dict[str, Sample] = alternate(
        {name: functools.partial(shape.rate, call) for name, call in calls.items()}, rounds
    )
    gain = rates["layoutc"].median / max(rate.median for name, rate in rates.items() if name != "layoutc")
    return [*(f"{rates[name]:.1f}" if name in rates else "-" for name in ("plain", "repacked", "layoutc")), _gain(gain)]


def _gain(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio >= 1 else f"**{ratio:.2f}x**"


def _label(type_name: str, target: str) -> str:
    return type_name + (" (left plain)" if reason_to_stay_plain(formats()[type_name], target) else "")


def _host_row(type_name: str, target: str, rounds: int) -> list[str]:
    row = [_label(type_name, target)]
    with contextlib.ExitStack() as stack:
        makers = contenders(stack, type_name, target)
        for shape in (uncached(formats()[type_name]), PREFILL):
            row += race({name: make(shape) for name, make in makers.items()}, shape, rounds)
    return row


def _modelled_rows(names: Sequence[str], core: str, target: str) -> Iterator[list[str]]:
    for name in names:
        ours = arm.modelled(default_layout(formats()[name], target), target)
        ways = (False, True)[: 1 + peer_arm.repacks(name, target)]
        peers = [peer_arm.peer_cycles(name, target, repacked, [core])[core] for repacked in ways]
        row = [_label(name, target)]
        for work, theirs in ((GEMV, [peer.gemv for peer in peers]), (GEMM, [peer.gemm for peer in peers])):
            cycles = ours.unit_cycles(work, [core])[core] * work.size
            row += [*[*(f"{count:,.0f}" for count in theirs), "-"][:2], f"{cycles:,.0f}", _gain(min(theirs) / cycles)]
        yield row


@click.command(help=__doc__)
@click.option("--only", "parts", type=click.Choice(["host", "modelled"]), multiple=True)
@click.option("--format", "names", multiple=True, metavar="NAME", help="Default: all of them.")
@targets_option
@rounds_option(7)
def command(parts: Sequence[str], names: Sequence[str], targets: Sequence[str], rounds: int) -> None:
    names = [click.Choice(list(formats()))(name) for name in names] or list(formats())
    columns = [
        "Type",
        *(cell for work in ("gemv", "gemm") for cell in (f"{work}: plain", "repacked", "layoutc", "Gain")),
    ]
    for target in targets if "host" in parts or not parts else ():
        heading(
            f"Every format on {target}, G multiply-adds a second",
            f"{machine()}. One thread, with quantising, k = 2048; llama.cpp through a ggml graph. gemv reads weights "
            f"far larger than the caches; gemm has {PREFILL.rows} rows and {PREFILL.tokens} tokens. "
            f"Medians of {rounds}.",
        )
        table(columns, (_host_row(name, target, rounds) for name in names))
    for core, target in _MODELLED.items() if "modelled" in parts or not parts else ():
        heading(f"Every format on {core} ({target}), modelled cycles", arm.method())
        table(columns, _modelled_rows(names, core, target))


if __name__ == "__main__":
    main(command)
