"""`run --fast-head`: its price on real models, its speed, and the kernels of bit planes."""

import functools
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import IO

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks import peer_files
from benchmarks.arm import CORES, modelled
from benchmarks.timing import alternate, gain, heading, machine, main, progress, rounds_option, table, take_turns
from layoutc.compiler.language.builtin import source_layout
from layoutc.compiler.planes import coarse_layout
from layoutc.errors import LayoutcError
from layoutc.measure.bench import PREFILL, HostKernel, uncached
from layoutc.measure.bench_llama import LAYOUTC, Contender
from layoutc.measure.compare.answers import text_from
from layoutc.measure.cycles_kernel import GEMM, GEMV
from layoutc.rewriter.stores import scratch_folder
from layoutc.runtime.bridge.launch import bridged_environment
from layoutc.runtime.building import compiled
from layoutc.runtime.hardware.allowance import usable_cpus
from layoutc.runtime.hardware.cpu import host_target
from layoutc.runtime.hardware.defaults import default_layout, head_formats, head_layout
from layoutc.runtime.toolchain import find_compiler
from scripts import make_model
from scripts.make_shape import shape_file

REAL, SHAPES = ("smollm2-135m", "smollm2-1.7b", "granite-moe", "gpt2"), ("gemma-3-1b", "qwen3.5-0.8b")
TOKENS, SHAPE_TOKENS, TIMED_STEPS, BEST, WIDTHS = 2048, 64, 64, 40, (2, 4)
REQUANTISED, OTHER_HEADS = "granite-moe", ("Q4_0", "Q4_K", "Q5_K")  # no model here comes with these
DECODE_GOALS, EXACT_GOALS = (1.15, 1.25), (0.97, 1.0)


@dataclass(frozen=True)
class Price:
    best_are_exact: float  # the share of the true best logits
    same_top_token: float
    kl_divergence: float
    bytes_read: float  # as a share of the head's


def _reader() -> Path:
    source, libraries = Path(__file__).with_name("text_logits.c").read_text(), peer_files.NATIVE / "bin"
    flags = [f"-I{peer_files.source_dir() / each}" for each in ("include", "ggml/include")]
    flags += [f"-L{libraries}", f"-Wl,-rpath,{libraries},--no-as-needed", "-lllama"]
    return compiled(("text logits", source), lambda: source, find_compiler(), flags, ".elf")


def _reading(model: Path, folder: Path, tokens: int, threads: int, width: int = 1) -> list[str]:
    (folder / "text").write_text(text_from(None).content, "utf-8")
    return list(map(str, (_reader(), model, folder / "text", tokens, threads, width)))


def _logits(stream: IO[bytes]) -> Iterator[NDArray[np.float32]]:
    size = int.from_bytes(stream.read(4), "little")
    while row := stream.read(4 * size):
        yield np.frombuffer(row, np.float32)


def _log_probabilities(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    result: NDArray[np.float64] = shifted - np.log(np.exp(shifted).sum())
    return result


def price(model: Path, tokens: int) -> Price:
    """Two programs read the same text in step, one with each head."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        command = _reading(model, folder, tokens, max(usable_cpus() // 2, 1))
        streams = []
        for is_fast in "01":
            environment = bridged_environment() | {"LAYOUTC_FAST_HEAD": is_fast, "LAYOUTC_VERBOSE": "1"}
            log = stack.enter_context((folder / is_fast).open("wb"))
            process = stack.enter_context(
                subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log)
            )
            assert process.stdout
            streams.append(_logits(process.stdout))
        figures = []
        for exact, fast in zip(*streams, strict=True):
            best, wanted = np.argpartition(exact, -BEST)[-BEST:], _log_probabilities(exact)
            divergence = np.sum(np.exp(wanted) * (wanted - _log_probabilities(fast)))
            figures.append((np.mean(fast[best] == exact[best]), fast.argmax() == exact.argmax(), divergence))
        said = (folder / "1").read_text(errors="replace")
    if len(figures) < tokens or not (read := re.search(r"has read ([\d.]+)%", said)):
        raise LayoutcError(f"{model} did not run with --fast-head:\n{said[-1000:]}")
    exact_share, same, kl_divergence = np.mean(figures, axis=0).tolist()
    return Price(exact_share, same, kl_divergence, float(read[1]) / 100)


def _file(name: str) -> Path:
    return shape_file(name) if name in SHAPES else peer_files.model(name)


def _price_row(label: str, model: Path, tokens: int) -> list[str]:
    progress(label)
    found = price(model, tokens)
    shares = f"{found.best_are_exact:.3%}", f"{found.same_top_token:.1%}"
    return [label, *shares, f"{found.kl_divergence:.4f}", f"{found.bytes_read:.1%}"]


def _price_rows(names: Sequence[str]) -> Iterator[list[str]]:
    for name in names:
        yield _price_row(name, model := _file(name), SHAPE_TOKENS if name in SHAPES else TOKENS)
        for format in OTHER_HEADS if name == REQUANTISED else ():
            with scratch_folder(model) as folder:
                options, other = ("--allow-requantize", "--token-embedding-type", format), Path(folder, "other.gguf")
                make_model.run("llama-quantize", *options, model, other, "Q4_K_M")
                yield _price_row(f"{name}, with a {format} head", other, TOKENS)


def _speeds_of_shape(contender: Contender) -> Mapping[int, float]:
    """By the tokens in a step, which are of several sequences, as in a server."""
    one = contender.speeds(peer_files.program("llama-bench"), 1, 64)["decode_tps"]
    return {1: one} | contender.batched(peer_files.program("llama-batched-bench"), WIDTHS, 24)


def _speeds_on_text(contender: Contender) -> Mapping[int, float]:
    """Random tokens would leave a real model unsure. Those of a step follow each other, as a draft's do."""
    environment, speeds = {**bridged_environment(), **contender.environment}, {}
    with tempfile.TemporaryDirectory() as folder:
        for width in (1, *WIDTHS):
            command = _reading(contender.model, Path(folder), TIMED_STEPS * width, contender.threads, width)
            done = subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
            if done.returncode or not (speed := re.search(rb"([\d.]+) tokens a second", done.stderr)):
                raise LayoutcError(f"{contender.model} did not run:\n{done.stderr[-1000:].decode(errors='replace')}")
            speeds[width] = float(speed[1])
    return speeds


def _speed_row(name: str, threads: int, rounds: int) -> list[str]:
    progress(name)
    speeds = _speeds_of_shape if name in SHAPES else _speeds_on_text
    contenders = {on: Contender(LAYOUTC, _file(name), threads, {"LAYOUTC_FAST_HEAD": on}) for on in "01"}
    runs = {on: functools.partial(speeds, each) for on, each in contenders.items()}
    take_turns(runs, 1)  # compiles, and calibrates
    turns = take_turns(runs, rounds)
    exact, fast = ({width: [turn[width] for turn in turns[on]] for width in (1, *WIDTHS)} for on in "01")
    gains = [gain(fast[n], exact[n], DECODE_GOALS if n == 1 and name in SHAPES else ()) for n in exact]
    return [name, f"{median(exact[1]):.1f}", f"{median(fast[1]):.1f}", *gains]


def _kernel_row(format: str, threads: int, rounds: int) -> list[str]:
    source, target = source_layout(format), host_target()
    planes = head_layout(source, target)
    layouts = {"usual": default_layout(source, target), "planes": planes, "coarse": coarse_layout(planes)}
    kernels = {name: HostKernel(layout) for name, layout in layouts.items()}
    shape = uncached(layouts["coarse"], k=1024, threads=threads)
    gemv = alternate({name: kernel.meter(shape, threads) for name, kernel in kernels.items()}, rounds)
    gemm = alternate({name: kernels[name].meter(PREFILL) for name in ("usual", "planes")}, rounds)
    exact = (gain(each["planes"].values, each["usual"].values, EXACT_GOALS) for each in (gemv, gemm))
    return [format, gain(gemv["coarse"].values, gemv["usual"].values), *exact]


def _modelled_row(format: str, target: str) -> list[str]:
    source, cores = source_layout(format), CORES[target][:1]
    usual, planes = default_layout(source, target), head_layout(source, target)
    cases = (usual, GEMV), (coarse_layout(planes), GEMV), (planes, GEMV), (usual, GEMM), (planes, GEMM)
    cycles = (modelled(layout, target).unit_cycles(work, cores)[cores[0]] for layout, work in cases)
    return [cores[0], format, *(f"{each:.4f}" for each in cycles)]


@click.command(help=__doc__)
@click.option("--only", "parts", type=click.Choice(["price", "speed", "kernels", "arm"]), multiple=True)
@click.option("--model", "names", type=click.Choice([*REAL, *SHAPES]), multiple=True, default=[*REAL, *SHAPES])
@click.option("--threads", type=click.IntRange(1), default=usable_cpus, help="Default: every CPU.")
@rounds_option(7)
def command(parts: Sequence[str], names: Sequence[str], threads: int, rounds: int) -> None:
    timed = f"{machine()}. {threads} threads. Medians of {rounds} turns."
    if "price" in parts or not parts:
        heading(
            "The price of --fast-head", f"Against our exact head, on {TOKENS:,} tokens ({SHAPE_TOKENS} for a shape)."
        )
        columns = ["Model", f"Best {BEST} that are exact", "Same top token", "KL divergence", "Bytes of the head read"]
        table(columns, _price_rows(names))
    if "speed" in parts or not parts:
        heading("Decode with --fast-head", f"{timed} Speeds are in tokens/s.")
        columns = ["Model", "Exact", "--fast-head", "Gain", *(f"{width} tokens a step" for width in WIDTHS)]
        table(columns, (_speed_row(name, threads, rounds) for name in names))
    if "kernels" in parts or not parts:
        heading("Kernels of bit planes, against the usual layout", f"{timed} gemv reads from memory.")
        columns = ["Format", "Coarse gemv", "Exact gemv", "Exact gemm"]
        table(columns, (_kernel_row(format, threads, rounds) for format in head_formats()))
    if "arm" in parts or not parts:
        heading("Kernels of bit planes, modelled", "Cycles for each multiply-add, with the weights in cache.")
        columns = ["Core", "Format", "Usual gemv", "Coarse gemv", "Exact gemv", "Usual gemm", "Exact gemm"]
        table(columns, (_modelled_row(format, target) for target in CORES for format in head_formats()))


if __name__ == "__main__":
    main(command)
