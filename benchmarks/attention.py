"""Whole models deep in a conversation, with and without layoutc."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import click
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader

from benchmarks import peer_files
from benchmarks.timing import Sample, heading, machine, main, progress, rounds_option, table, take_turns, verdict
from layoutc.measure.bench_llama import LABELS, LAYOUTC, NO_FLASH, PLAIN, RUNTIME_REPACK, Contender
from layoutc.measure.peaks import host_peaks
from layoutc.rewriter import rewrite
from layoutc.rewriter.stores import scratch_folder
from layoutc.runtime.building import compiled
from layoutc.runtime.hardware.allowance import usable_cpus
from layoutc.runtime.hardware.cpu import host_target
from layoutc.runtime.toolchain import find_compiler

PROMPT, GENERATED = 128, 16
PHASES = ("prefill_tps", "decode_tps")
PEERS = (PLAIN, RUNTIME_REPACK, NO_FLASH)
_BATCH = 512  # llama-bench's default; a depth is a multiple of it
_CACHED = ("attn_k", "attn_v", "attn_kv_a_mqa")  # the weights whose products the cache holds
Figures = Mapping[str, Mapping[str, Sample]]  # by contender, then by phase


@dataclass(frozen=True)
class Scene:
    model: str
    depth: int
    cache: str = "f16"
    goals: Mapping[str, tuple[float, ...]] = field(default_factory=dict)  # against llama.cpp's best: must, and aim


SCENES = {
    "f16": Scene("llama-1b-shape", 4096, goals={"prefill_tps": (2.0, 2.5), "decode_tps": (1.25,)}),
    "q8_0": Scene("llama-1b-shape", 2048, "q8_0", {"prefill_tps": (4.0,), "decode_tps": (2.2,)}),
    "empty": Scene("llama-1b-shape", 0),
    "deep": Scene("llama-1b-shape", 16384),
    "heads-of-128": Scene("wide-heads-shape", 4096),
    "ungrouped": Scene("smollm2-1.7b", 4096),
    "mla": Scene("mla-shape", 4096),
    "empty-small": Scene("smollm2-135m", 0),
    "empty-ungrouped": Scene("smollm2-1.7b", 0),
    "empty-mla": Scene("mla-shape", 0),
}


def instant_depth() -> Path:
    source = Path(__file__).with_name("instant_depth.c").read_text()
    flags = ["-shared", f"-DSKIPPED={_BATCH}", f"-I{peer_files.source_dir() / 'ggml/include'}"]
    return compiled((source,), lambda: source, find_compiler(), flags, ".so")


def contenders(
    scene: Scene, model: Path, rewritten: Path, threads: int, environment: Mapping[str, str], rival: Path | None
) -> dict[str, Contender]:
    options = ("-ctk", scene.cache, "-ctv", scene.cache)
    peers = PEERS if scene.cache == "f16" else PEERS[:2]  # quantised values need flash attention
    found = {case: Contender(case, model, threads, environment, options) for case in peers}
    found[LAYOUTC] = ours = Contender(LAYOUTC, rewritten, threads, environment, options)
    without = {**environment, "LAYOUTC_ATTENTION": "off"}
    if scene.cache != "f16":
        found["with an f16 cache"] = replace(ours, options=())
    elif not scene.depth:
        found["with ggml's attention"] = replace(ours, environment=without)
    elif rival and scene.goals:
        preloads = f"{environment['LD_PRELOAD']} {rival.absolute()}"
        found[f"with {rival.stem}"] = replace(ours, environment=without | {"LD_PRELOAD": preloads})
    return found


def measure(scene: Scene, threads: int, rounds: int, environment: Mapping[str, str], rival: Path | None) -> Figures:
    model, bench = peer_files.model(scene.model), peer_files.program("llama-bench")
    with scratch_folder(model) as folder:
        rewritten = rewrite(model, folder, target=environment.get("LAYOUTC_TARGET")).paths[0]
        runs = {
            name: functools.partial(each.speeds, bench, PROMPT, GENERATED, scene.depth)
            for name, each in contenders(scene, model, rewritten, threads, environment, rival).items()
        }
        results = take_turns(runs, rounds)
    return {
        name: {key: Sample(tuple(turn[key] for turn in turns)) for key in PHASES} for name, turns in results.items()
    }


def step_bytes(scene: Scene) -> float:
    """What decoding one token must read. These models tie their embedding table, and MLA's values are its keys."""
    reader = GGUFReader(peer_files.model(scene.model))
    shapes = {tensor.name: tensor.shape for tensor in reader.tensors}
    cached = sum(int(shape[1]) for name, shape in shapes.items() if name.split(".")[-2] in _CACHED)
    block_size, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[scene.cache.upper()]]
    return sum(tensor.n_bytes for tensor in reader.tensors) + cached * scene.depth * block_bytes / block_size


def _rows(name: str, figures: Figures, gb_s: float) -> Iterator[list[str]]:
    scene = SCENES[name]
    for phase, label in zip(PHASES, ("prefill", "decode"), strict=True):
        speeds = {contender: each[phase] for contender, each in figures.items()}
        ours, best = speeds[LAYOUTC].median, max(speeds[case].median for case in PEERS if case in speeds)
        notes = [
            f"{ours / each.median:.2f}x of layoutc {other}" for other, each in speeds.items() if other not in LABELS
        ]
        if label == "decode":
            notes.append(f"{ours * step_bytes(scene) / 1e9 / gb_s:.0%} of {gb_s:.1f} GB/s")
        cells = [f"{speeds[case]:.1f}" if case in speeds else "" for case in LABELS]
        title = f"{scene.model}, {scene.cache}, {scene.depth:,}"
        yield [title, label, *cells, *verdict(ours / best, scene.goals.get(phase, ())), "; ".join(notes)]


@click.command(help=__doc__)
@click.argument("names", type=click.Choice(list(SCENES)), nargs=-1)
@click.option("--target", type=click.Choice(["avx2"]), help="Hold both sides to this. Default: the CPU's best.")
@click.option("--threads", type=click.IntRange(1), default=usable_cpus, help="Default: every CPU.")
@click.option("--rival", type=click.Path(exists=True, path_type=Path), help="Other attention, as a library to preload.")
@click.option("--real-depth", is_flag=True, help="Compute the conversation so far, which takes ten times as long.")
@rounds_option(7)
def command(
    names: Sequence[str], target: str | None, threads: int, rival: Path | None, real_depth: bool, rounds: int
) -> None:
    environment = {"LD_PRELOAD": "" if real_depth else str(instant_depth())}
    if target:
        environment |= {"LAYOUTC_TARGET": target, "LD_LIBRARY_PATH": str(peer_files.backend_dir(target))}
    gb_s = host_peaks(refresh=True).read_bandwidth(threads)
    heading(
        f"Long conversations on {target or host_target()}",
        f"{machine()}. Tokens/s from llama-bench, for {PROMPT} and {GENERATED} tokens on {threads} "
        f"threads. Medians of {rounds}, alternated.",
    )

    def rows(name: str) -> Iterator[list[str]]:
        progress(name)
        return _rows(name, measure(SCENES[name], threads, rounds, environment, rival), gb_s)

    columns = ["Model, cache, depth", "Phase", *LABELS.values(), "Against llama.cpp's best", "Must / aim", ""]
    table(columns, (row for name in names or SCENES for row in rows(name)))


if __name__ == "__main__":
    main(command)
