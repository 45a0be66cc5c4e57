"""llama.cpp's Arm kernels under the cycle model, compiled from its own source.

Which kernel serves which type follows its dispatch for CPUs without SVE.
"""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peer_files import NATIVE, source_dir
from layoutc.compiler.attention.cache_types import CacheTypes
from layoutc.measure import cycles, cycles_kernel
from layoutc.measure.attention import Shape, program_cycles
from layoutc.measure.cycles_kernel import FAMILIES, GEMM, GEMV, QUANTIZE, Work, arm_compiler
from layoutc.report.workload import TYPES_BY_NAME
from layoutc.runtime.cache import cached

# The type of the activations that each type of weights meets.
ACTIVATIONS = {
    **dict.fromkeys(("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "TQ1_0", "TQ2_0"), "Q8_K"),
    **dict.fromkeys(("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"), "Q8_K"),
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "MXFP4", "NVFP4", "Q1_0", "Q2_0"), "Q8_0"),
    **dict.fromkeys(("Q4_1", "Q5_1"), "Q8_1"),
}
FLOAT_TYPES = ("F16", "BF16", "F32")
_DOTPROD_TILES = {
    **dict.fromkeys(("Q4_K", "Q5_K", "Q6_K"), "8x4"),
    **dict.fromkeys(("Q4_0", "Q8_0", "IQ4_NL", "MXFP4", "Q1_0"), "4x4"),
}
_REPACKED_TILES = {
    "neon": {},
    "neon-dotprod": _DOTPROD_TILES,
    "neon-i8mm": _DOTPROD_TILES
    | dict.fromkeys(("Q4_K", "Q5_K", "Q6_K"), "8x8")
    | dict.fromkeys(("Q4_0", "Q8_0", "Q1_0"), "4x8"),
}
_TWO_ROWS_WITH_I8MM = ("Q4_0", "Q4_1", "Q8_0", "Q4_K", "Q6_K")
# The types that tinyBLAS takes, each with its type of activations. A build with i8mm leaves tinyBLAS out.
_TINYBLAS = {
    "neon": {"F16": "F32", "F32": "F32"},
    "neon-dotprod": {"F32": "F32", "Q4_0": "Q8_0", "Q8_0": "Q8_0"},
    "neon-i8mm": {},
}
_ARCHITECTURE = {"neon": "armv8-a", "neon-dotprod": "armv8.2-a+dotprod+fp16", "neon-i8mm": "armv8.6-a+i8mm+fp16"}
_HARNESS = Path(__file__).with_suffix(".c")
# The objects mention much of ggml that these kernels never reach.
_UNREACHED = ("-Wl,--gc-sections", "-Wl,--unresolved-symbols=ignore-all")


@dataclass(frozen=True)
class PeerCycles:
    """For the standard work of the model, the better of clang's and gcc's."""

    gemv: float
    gemm: float
    quantize: float


def repacks(type_name: str, target: str) -> bool:
    return type_name in _REPACKED_TILES[target]


def peer_cycles(type_name: str, target: str, repacked: bool, cores: Sequence[str]) -> dict[str, PeerCycles]:
    def best(work: Work, tokens: int) -> dict[str, float]:
        """These kernels repeat one loop for every few tokens, so fewer tokens are traced and the cycles scaled."""
        arguments = Work(work.function, tokens).arguments
        runs = [cycles.model(_program(type_name, target, repacked, family), arguments, cores) for family in FAMILIES]
        return {core: min(run.cycles[core] for run in runs) * work.tokens / tokens for core in cores}

    period = 16 if repacked else 12 if type_name in _TINYBLAS[target] else 2
    gemv, gemm = best(GEMV, 1), best(GEMM, period)
    quantize = dict.fromkeys(cores, 0.0) if type_name in FLOAT_TYPES else best(QUANTIZE, 4)
    return {core: PeerCycles(gemv[core], gemm[core], quantize[core]) for core in cores}


def op_program(harness: Path, defines: Sequence[str], target: str, family: str) -> Path:
    """A harness that includes peer_pool.h, and calls one of ggml's ops."""
    names = ("ggml.c", "ggml-quants.c", "ggml-cpu/ggml-cpu.c", "ggml-cpu/quants.c")
    kernels = ("ggml-cpu/ops.cpp", "ggml-cpu/vec.cpp", "ggml-cpu/arch/arm/quants.c")
    pool = [f"-Wl,--wrap=ggml_{name}" for name in ("barrier", "threadpool_chunk_set", "threadpool_chunk_add")]
    objects = [_object(name, target, family) for name in (*names, *kernels)]
    return cycles_kernel.link(arm_compiler(family), harness, objects, [*_flags(target), *defines, *pool, *_UNREACHED])


def peer_attention(types: CacheTypes, shape: Shape, target: str, core: str) -> int:
    """Cycles, with the better of clang and gcc."""
    defines = [f"-D{side}=GGML_TYPE_{name.upper()}" for side, name in zip(("KEY", "VALUE"), types, strict=True)]
    programs = (op_program(_HARNESS.with_name("peer_attention.c"), defines, target, family) for family in FAMILIES)
    return min(program_cycles(program, shape, [core])[core] for program in programs)


def _spelt(type_name: str) -> str:
    return type_name.lower().replace("_k", "_K")


def _defines(type_name: str, target: str, repacked: bool) -> dict[str, object]:
    type = TYPES_BY_NAME[type_name]
    weights, act = _spelt(type_name), _spelt(ACTIVATIONS.get(type_name, type_name))
    act_bytes = f"(sizeof(block_{act}) * (BLOCK_SIZE / sizeof ((block_{act} *)0)->qs))"
    defines = {"BLOCK_SIZE": type.block_size, "BLOCK_BYTES": type.block_bytes, "ACT_BYTES": act_bytes}
    if repacked:
        tile = _REPACKED_TILES[target][type_name]
        kernels = {kernel.upper(): f"ggml_{kernel}_{weights}_{tile}_{act}" for kernel in ("gemv", "gemm")}
        return defines | kernels | {"QUANTIZE": f"ggml_quantize_mat_{act}_4x{tile[-1]}"}
    defines["ROWS_AT_ONCE"] = 2 if target == "neon-i8mm" and type_name in _TWO_ROWS_WITH_I8MM else 1
    defines |= {"VEC_DOT": f"ggml_vec_dot_{weights}_{act}", "QUANTIZE": f"quantize_row_{act}"}
    if type_name in FLOAT_TYPES:
        defines |= {"VEC_DOT": f"ggml_vec_dot_{weights}", "ACT_BYTES": type.block_bytes}
    if type_name == "F16":
        defines |= {"VEC_DOT": "ggml_vec_dot_f16_f32", "ACT_BYTES": 4}
    if tinyblas_act := _TINYBLAS[target].get(type_name):
        defines |= {"SGEMM": 1, "TYPE": f"GGML_TYPE_{type_name}", "ACT_TYPE": f"GGML_TYPE_{tinyblas_act}"}
    return defines


@functools.cache
def _program(type_name: str, target: str, repacked: bool, family: str) -> Path:
    # The quantisers for 256-wide blocks are plain C in large files, so one build of those serves every target.
    if repacked:
        objects = [
            _object("ggml-cpu/arch/arm/repack.cpp", target, family),
            _object("ggml-cpu/repack.cpp", "neon", family),
        ]
    elif type_name in FLOAT_TYPES:
        objects = [_object("ggml-cpu/vec.cpp", target, family)]
    else:
        objects = [_object("ggml-cpu/arch/arm/quants.c", target, family), _object("ggml-quants.c", "neon", family)]
    if not repacked and type_name in _TINYBLAS[target]:
        objects.append(_object("ggml-cpu/llamafile/sgemm.cpp", target, family))
    defines = [f"-D{name}={value}" for name, value in _defines(type_name, target, repacked).items()]
    return cycles_kernel.link(arm_compiler(family), _HARNESS, objects, [*_flags(target), *defines, *_UNREACHED])


@functools.cache
def _object(name: str, target: str, family: str) -> Path:
    source, compiler = source_dir() / "ggml/src" / name, arm_compiler(family)
    standard = "-std=gnu++17" if source.suffix == ".cpp" else "-std=gnu11"
    flags = [*_flags(target), standard, "-ffunction-sections", "-fdata-sections"]
    key = ["peer", hashlib.sha256(source.read_bytes()).hexdigest(), compiler.identity, *flags]

    def build(path: Path) -> None:
        compiler.run([*flags, "-c", str(source), "-o", str(path)])

    return cached(key, ".o", build)


def _flags(target: str) -> list[str]:
    includes = [f"-I{source_dir() / 'ggml' / folder}" for folder in ("include", "src", "src/ggml-cpu")]
    includes.append(f"-I{NATIVE / 'ggml/src'}")  # for the version's header, which CMake writes
    return ["-O3", "-DNDEBUG", "-D_GNU_SOURCE", "-w", f"-march={_ARCHITECTURE[target]}", *includes]
