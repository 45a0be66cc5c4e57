"""`rewrite` and `restore` against a flushed copy, their peak memory, and the time to plan a 400 GB set of shards."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import gguf
import numpy as np

from benchmarks import timing
from layoutc.measure.metered import run_metered
from layoutc.report.presets import preset_named
from layoutc.report.workload import Header
from layoutc.rewriter.container import PREAMBLE, Record, round_up
from layoutc.rewriter.limits import MIB
from layoutc.rewriter.tensors import Tensor
from layoutc.rewriter.values import encode_key

SLACK_SECONDS, MOST_COPIES, MOST_MIB, MOST_PLAN_SECONDS = 0.5, 1.5, 300, 2.0
SHARDS = 9
LAYOUTC = (sys.executable, "-m", "layoutc")
Kind = gguf.GGUFValueType


def preset(name: str) -> Header:
    header = preset_named(name)
    assert header is not None
    return header


def model_keys(header: Header) -> list[bytes]:
    """With a vocabulary as long as a real one, since walking it is most of the work of reading a header."""
    keys = [
        encode_key(key, Kind.STRING if isinstance(value, str) else Kind.UINT32, value)
        for key, value in header.metadata.items()
        if isinstance(value, int | str)
    ]
    lists = {"tokenizer.ggml.tokens": 128_256, "tokenizer.ggml.merges": 280_147}
    return keys + [encode_key(key, Kind.STRING, [f"t{n}" for n in range(count)]) for key, count in lists.items()]


def write_file(path: Path, keys: list[bytes], tensors: Sequence[Tensor], sparse: bool) -> None:
    records, size = [], 0
    for tensor in tensors:
        records.append(Record(tensor.name, tensor.shape, tensor.type.id, size).encode(tensor.type.id))
        size += round_up(tensor.size, gguf.GGUF_DEFAULT_ALIGNMENT)
    with path.open("wb") as file:
        file.writelines([PREAMBLE.pack(b"GGUF", 3, len(records), len(keys)), *keys, *records])
        end = round_up(file.tell(), gguf.GGUF_DEFAULT_ALIGNMENT) + size
        rng = np.random.default_rng(0)
        while not sparse and file.tell() < end:
            file.write(rng.bytes(16 * MIB))
        file.truncate(end)
        os.fsync(file)


def write_dense_model(path: Path, gigabytes: float) -> None:
    """Llama-3.2-1B's layers in the Q4_K_M mix, over and over, filled with random bytes."""
    header = preset("llama-3.2-1b")
    layers = [tensor for tensor in header.tensors if tensor.name.startswith("blk.")]
    tensors = [tensor for tensor in header.tensors if tensor not in layers and tensor.size < gigabytes * 1e9 / 2]
    size, count = sum(tensor.size for tensor in tensors), 0
    while size < gigabytes * 1e9:
        lap, index = divmod(count, len(layers))
        _, layer, part = layers[index].name.split(".", 2)
        tensors.append(replace(layers[index], name=f"blk.{lap * len(layers) + int(layer)}.{part}"))
        size, count = size + tensors[-1].size, count + 1
    write_file(path, model_keys(header), tensors, sparse=False)


def write_sparse_set(folder: Path) -> list[Path]:
    header = preset("deepseek-v3")
    paths = [folder / f"deepseek-{number + 1:05}-of-{SHARDS:05}.gguf" for number in range(SHARDS)]
    count = len(header.tensors)
    for number, path in enumerate(paths):
        keys = [
            *(model_keys(header) if number == 0 else ()),
            encode_key("split.no", Kind.UINT16, number),
            encode_key("split.count", Kind.UINT16, SHARDS),
            encode_key("split.tensors.count", Kind.INT32, count),
        ]
        write_file(path, keys, header.tensors[count * number // SHARDS : count * (number + 1) // SHARDS], sparse=True)
    return paths


def run(*arguments: str | Path) -> None:
    done = subprocess.run([*LAYOUTC, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)


def peak_mib(*arguments: str | Path) -> float:
    done = run_metered([*LAYOUTC, *arguments])
    if done.status:
        sys.exit(done.stderr)
    return done.peak_mib


def flushed_copy(source: Path, output: Path) -> None:
    shutil.copyfile(source, output)
    with output.open("rb+") as file:
        os.fsync(file)


def against_a_copy(folder: Path, gigabytes: float, rounds: int) -> Iterator[Sequence[object]]:
    original, packed, output = (folder / f"{name}.gguf" for name in ("original", "packed", "output"))
    write_dense_model(original, gigabytes)
    commands: dict[str, tuple[str | Path, ...]] = {
        "rewrite": ("rewrite", original, "-o", output),
        "restore": ("restore", packed, "-o", output),
    }
    run("rewrite", original, "-o", packed)  # also fills the caches of compiled repackers and of the host's limits

    def timed(name: str) -> float:
        with (packed if name == "restore" else original).open("rb") as file:
            while file.read(MIB):
                pass
        seconds = timing.seconds(lambda: run(*commands[name]) if name in commands else flushed_copy(original, output))
        output.unlink()
        os.sync()
        return seconds

    times = timing.alternate({name: partial(timed, name) for name in ("copy", *commands)}, rounds)
    allowed = MOST_COPIES * times["copy"].median + SLACK_SECONDS
    for name, arguments in commands.items():
        peak = peak_mib(*arguments)
        output.unlink()
        goals = f"{met(times[name].median <= allowed)} ({allowed:.2f} s)", met(peak < MOST_MIB)
        yield f"{gigabytes:g} GB", name, f"{times[name]:.2f}", f"{times['copy']:.2f}", f"{peak:.0f}", *goals
    original.unlink()
    packed.unlink()


def planning(folder: Path, rounds: int) -> Iterator[Sequence[object]]:
    paths = write_sparse_set(folder)
    size = f"{sum(path.stat().st_size for path in paths) / 1e9:.0f} GB"
    for command in ("rewrite --dry-run", "report", "inspect"):
        work = partial(run, *command.split(), paths[0])
        work()
        sample = timing.Sample(tuple(timing.seconds(work) for _ in range(rounds)))
        yield f"`{command}`", size, f"{sample:.2f}", met(sample.median < MOST_PLAN_SECONDS)


def met(goal: bool) -> str:
    return "met" if goal else "**missed**"


@click.command(help=__doc__)
@click.option("--gb", "sizes", type=float, multiple=True, default=(1, 10), help="It needs three times this on disk.")
@click.option("--folder", type=click.Path(exists=True, file_okay=False), default=".", help="On the disk to measure.")
@timing.rounds_option(5)
def command(sizes: tuple[float, ...], folder: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory(prefix="rewrite-benchmark-", dir=folder) as scratch:
        # An installed package has its bytecode compiled; a checkout may not.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(Path(scratch, "bytecode").resolve())
        timing.heading(
            "Rewriting",
            f"Whole commands, start-up and gain report included; medians of {rounds} alternated runs, each input read "
            f"into the page cache first. The copy is `shutil.copyfile` and `fsync`. {timing.machine()}.",
        )
        time_goal, memory_goal = f"{MOST_COPIES} x copy + {SLACK_SECONDS} s", f"Under {MOST_MIB} MiB"
        timing.table(
            ("File", "Command", "Seconds", "Flushed copy", "Peak MiB", time_goal, memory_goal),
            (row for size in sizes for row in against_a_copy(Path(scratch), size, rounds)),
        )
        timing.heading("Planning", f"A sparse set of {SHARDS} shards with the shapes of DeepSeek-V3 at Q4_K_M.")
        timing.table(("Command", "Set", "Seconds", f"Under {MOST_PLAN_SECONDS:g} s"), planning(Path(scratch), rounds))


if __name__ == "__main__":
    timing.main(command)
