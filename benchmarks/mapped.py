"""Our kernels for weights in their source order, against llama.cpp's plain ones. It finds defaults.toml's [mapped]."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import click

from benchmarks import arm, peer_host
from benchmarks.timing import alternate, heading, machine, main, rounds_option, table, targets_option
from layoutc.compiler.language.builtin import source_layout
from layoutc.compiler.model import Layout
from layoutc.grammars import source_texts
from layoutc.measure.bench import HostKernel, Shape, uncached
from layoutc.measure.cycles_kernel import Work
from layoutc.runtime.hardware.costs import core_for_target
from layoutc.runtime.hardware.defaults import default_schedule

ARM_TARGETS = ("neon-dotprod", "neon-i8mm", "neon")
NAMES = tuple(source_texts())
TOKENS = (1, 2, 4, 8, 32, 128)
_IN_CACHE = 512  # rows
_CLEAR_GAIN = 1.02


def timed_gain(source: Layout, target: str, rounds: int, tokens: int) -> float:
    """A single token must gain both from memory and from the cache."""
    shapes = [Shape(_IN_CACHE, 2048, tokens), *[uncached(source)] * (tokens == 1)]
    with contextlib.ExitStack() as stack:
        peer = peer_host.Peer(stack, source.format.name, target, repacked=False)
        makers = {"ours": HostKernel(source, target, default_schedule(target)).call, "peer": peer.call}

        def gain(shape: Shape) -> float:
            calls = {name: functools.partial(shape.rate, make(shape)) for name, make in makers.items()}
            rates = alternate(calls, rounds)
            return rates["ours"].median / rates["peer"].median

        return min(map(gain, shapes))


def modelled_gain(source: Layout, target: str, tokens: int) -> float:
    """From two tokens on, llama.cpp is granted the rate that the cost table gives it for 32."""
    core = core_for_target(target)
    peer = core.plain(source.format.name)
    assert peer
    ours = arm.modelled(source, target).unit_cycles(Work("matmul", tokens), [core.name])[core.name]
    return (peer.gemv if tokens == 1 else min(peer.gemv, peer.gemm)) / ours


def _row(name: str, gain: Callable[[int], float], steady_peer: bool) -> list[str]:
    """Against a peer that has one kernel for all batches, it stops once two sizes in a row gain."""
    gains: dict[int, float] = {}
    for tokens in TOKENS:
        gains[tokens] = gain(tokens)
        if steady_peer and len(gains) > 1 and min(list(gains.values())[-2:]) >= _CLEAR_GAIN:
            break
    return [name, *(f"{gains[tokens]:.2f}x" if tokens in gains else "" for tokens in TOKENS), _fewest(gains)]


def _fewest(gains: Mapping[int, float]) -> str:
    last_loss = max((tokens for tokens, gain in gains.items() if gain < _CLEAR_GAIN), default=0)
    return str(min((tokens for tokens in gains if tokens > last_loss), default="none"))


def _table(rows: Iterable[list[str]]) -> None:
    table(["Type", *(f"Tokens: {each}" if each == 1 else str(each) for each in TOKENS), "Fewest"], rows)


@click.command(help=__doc__)
@click.option("--only", "parts", type=click.Choice(["host", *ARM_TARGETS]), multiple=True)
@click.option("--format", "names", type=click.Choice(NAMES), multiple=True, help="Default: all of them.")
@targets_option
@rounds_option(7)
def command(parts: Sequence[str], names: Sequence[str], targets: Sequence[str], rounds: int) -> None:
    sources = {name: source_layout(name) for name in names or NAMES}
    for target in targets if "host" in parts or not parts else ():
        heading(f"Bytes left alone on {target}", f"{machine()}. One thread, k = 2048. Medians of {rounds}.")
        _table(_row(name, functools.partial(timed_gain, each, target, rounds), False) for name, each in sources.items())
    for target in (each for each in ARM_TARGETS if each in parts or not parts):
        heading(f"Bytes left alone on {core_for_target(target).name} ({target}), modelled", arm.method())
        _table(_row(name, functools.partial(modelled_gain, each, target), True) for name, each in sources.items())


if __name__ == "__main__":
    main(command)
