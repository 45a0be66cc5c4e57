"""The traps that need a hand-built graph, and the faults that users reported of other tools, on both ggml versions."""

import os
import re
import shutil
import sys
from math import prod
from pathlib import Path

import numpy as np
import pytest

from benchmarks import listed_nodes
from layoutc import rewriter
from layoutc.compiler.language.builtin import source_layout
from layoutc.compiler.reference import random_blocks
from layoutc.compiler.targets import target_named
from layoutc.runtime.bridge.launch import bridged_environment
from layoutc.runtime.hardware.cpu import host_target, runnable_targets
from layoutc.runtime.hardware.defaults import fewest_mapped_tokens, float_formats
from layoutc.runtime.toolchain import find_program
from tests.bridge import float_scenarios, head_scenarios
from tests.bridge.scenarios import DENSE, EXPERTS, FEW_BITS, TENSORS
from tests.support import llama
from tests.support.bridge import assert_says, mock, needs_vectors, run, said, token_errors, way_of
from tests.support.folders import ROOT
from tests.support.gguf_files import Tensor, write_gguf
from tests.support.harness import compiler_named

pytestmark = pytest.mark.llama
FAST_HEAD = {"LAYOUTC_FAST_HEAD": 1}


def write_files(folder, shapes):
    """The plain file, and the same rewritten for this CPU and for one whose tiles have 4 rows."""
    rng = np.random.default_rng(0)
    tensors = [
        Tensor(name, type, shape, random_blocks(source_layout(type), prod(shape[1:]), shape[0], rng, True).tobytes())
        for name, (type, shape) in shapes.items()
    ]
    plain = write_gguf(folder / "plain.gguf", [*tensors, Tensor("output.weight", "F32")])
    return {"plain": plain} | {
        name: rewriter.rewrite(plain, folder / f"{name}.gguf", target=target, include=[".*"]).paths[0]
        for name, target in (("host", host_target()), ("other", "neon-dotprod"))
    }


def write_heads(folder, type):
    return write_files(folder, {head_scenarios.HEAD: (type, (head_scenarios.K, head_scenarios.ROWS))})


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("graphs"), TENSORS)


@pytest.fixture
def scenario(files, tmp_path):
    def play(name, *args, build="native", files=files, file="host", module="scenarios", env=None, cpu=None, **options):
        env = {"LD_PRELOAD": bridged_environment()["LD_PRELOAD"], "PYTHONPATH": ROOT, **(env or {})}
        env.setdefault("LAYOUTC_PLAIN", "auto" if file == "plain" else "off")  # otherwise the plain file is the oracle
        env["LD_PRELOAD"] += f":{cpu or llama.library_dir(build) / 'libggml-cpu.so'}"
        env |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": 1}  # many threads may share two cores
        command = [sys.executable, "-m", f"tests.bridge.{module}", name, files["plain"], files[file], *args]
        return run(*command, env=env, cwd=tmp_path, **options)

    return play


@pytest.mark.parametrize(
    "name",
    [
        "leftover_batches",
        "last_rows",
        "same_numbers_as_ggml",
        "skipped_experts",
        "batched_and_strided_activations",
        "stacked_weights",
        "look_ups",
        "hinted",
        "graphs_stay_stock",
        "through_a_backend",
        "unchosen_branch",
        "shared_activations",
        "shared_by_experts",
        "inputs_alive_together",
        "input_changed_in_place",
        "input_outlives_its_graph",
    ],
)
def test_right_answers(scenario, build, name):
    (line,) = said(scenario(name, build=build))
    assert line.startswith(f"layoutc: using {host_target()} kernels for ")


@needs_vectors
@pytest.mark.parametrize(
    "name",
    ["leftover_batches", "last_rows", "batched_and_strided_activations", "stacked_weights"],
)
def test_right_answers_on_bytes_left_alone(scenario, name):
    assert way_of(scenario(name, file="plain")) == "mapped"


@needs_vectors
@pytest.mark.parametrize(
    "name", ["read", "looked_up", "viewed", "aliased", "written", "written_in_a_graph", "raced", "observed_later"]
)
def test_other_users_of_an_interleaved_plain_tensor_meet_its_own_bytes(scenario, name):
    assert "interleaved" in way_of(scenario(name, file="plain", module="plain_scenarios"))


def test_codebooks_and_ternary_weights_give_the_sums_of_ggmls_own_decoding(scenario, tmp_path):
    files = write_files(tmp_path, {name: (type, (256, 512)) for name, type in FEW_BITS.items()})
    assert_says(scenario("few_bits", files=files), "using")


@pytest.mark.parametrize("name", ["raw_reads", "no_tokens", "tag_on_an_op_result"])
def test_what_needs_no_kernel_node(scenario, build, name):
    assert said(scenario(name, build=build)) == []


@pytest.mark.parametrize("target", runnable_targets())
def test_a_file_for_another_cpu_runs_on_every_target(scenario, target):
    assert_says(scenario("leftover_batches", file="other", env={"LAYOUTC_TARGET": target}), f"using {target} kernels")


@pytest.mark.parametrize("file", ["host", "other"])
@pytest.mark.parametrize("name", ["thread_counts", "every_row_once"])
def test_threads(scenario, name, file):
    assert_says(scenario(name, file=file), "using")


@pytest.mark.parametrize("name", ["fixed_ranges", "thread_counts"])
def test_numa(scenario, name):
    assert_says(scenario(name, env=mock("NUMA")), "using")


@pytest.fixture(scope="module")
def bound_inside(tmp_path_factory):
    """All of ggml in one library, whose calls of its own functions cannot be interposed."""
    library, built = tmp_path_factory.mktemp("symbolic") / "libggml.so", llama.build_dir("native") / "ggml/src"
    objects = (path for part in ("base", "cpu") for path in (built / f"CMakeFiles/ggml-{part}.dir").rglob("*.o"))
    flags = ["-shared", "-fopenmp", "-Wl,-Bsymbolic"]
    run(find_program("clang++"), *objects, *flags, "-o", library, bridged=False)
    return library


@pytest.mark.toolchains
@pytest.mark.parametrize("name", ["leftover_batches", "through_a_backend", "shared_by_experts"])
def test_a_back_end_that_goes_past_our_entry_point_gives_right_answers(scenario, bound_inside, name):
    assert_says(scenario(name, cpu=bound_inside), "using")


@pytest.mark.toolchains
def test_a_scheduler_that_ggml_drives_itself_gives_right_answers(scenario, bound_inside):
    assert_says(scenario("unseen_scheduler", bound_inside, cpu=bound_inside), "using")


@pytest.mark.toolchains
def test_a_graph_plan_is_served_or_refused(scenario, bound_inside):
    assert_says(scenario("through_a_backend", "planned"), "using")
    assert_says(scenario("through_a_backend", "planned", cpu=bound_inside, ok=False), DENSE, "graph plan")


def test_blas_is_never_given_interleaved_weights(scenario):
    folder = llama.library_dir("conda")
    if not (folder / "libggml-blas.so").exists():
        pytest.skip("this build of llama.cpp has no BLAS back end")
    both = {"build": "conda", "cpu": f"{folder}/libggml-cpu.so:{folder}/libggml-blas.so"}
    assert_says(scenario("beside_blas", **both), "using")
    assert_says(scenario("beside_blas", "pinned", ok=False, **both), DENSE, "BLAS")


@pytest.mark.sweep
@pytest.mark.toolchains
def test_no_race_with_more_threads_than_cores(scenario, files, tmp_path, cli):
    """ggml, the bridge and the kernels are all built with ThreadSanitizer."""
    gcc, library = compiler_named("gcc"), tmp_path / "lib.so"
    (tmp_path / "heads").mkdir()
    heads = write_heads(tmp_path / "heads", "Q4_K")
    options = "--target", host_target(), "--fast-head", "-o", library
    cli("bridge", files["host"], files["plain"], heads["plain"], *options, env={"CC": f"{gcc} -fsanitize=thread"})
    runtime = run(*gcc.command, "-print-file-name=libtsan.so", bridged=False).stdout.strip()
    env = {"LD_PRELOAD": f"{runtime}:{library}", "TSAN_OPTIONS": "halt_on_error=1", "LAYOUTC_CACHE": tmp_path}
    products = ("last_rows", "skipped_experts", "shared_activations", "shared_by_experts", "look_ups", "calibrating")
    cases = [(name, "scenarios") for name in products]
    cases += [(name, "fusion_scenarios") for name in ("gates", "skipped_slots", "sums", "norms", "attention_between")]
    for name, module in cases:
        assert_says(scenario(name, module=module, build="tsan", env=env, bridged=False), "using")
    for name in ("delta_nets", "scans", "convolutions", "rotations", "random_graphs"):
        plain = {"LAYOUTC_PLAIN": "auto"}
        scenario(name, 5, module="operator_scenarios", build="tsan", env=env | plain, bridged=False)
    scenario("raced", file="plain", module="plain_scenarios", build="tsan", env=env, bridged=False)
    scenario("few_tokens", files=heads, module="head_scenarios", build="tsan", env=env | FAST_HEAD, bridged=False)
    with pytest.raises(AssertionError, match="data race"):
        scenario("racing", module="fusion_scenarios", build="tsan", env=env, bridged=False)


EXCLUDE, ORIGINAL = "--exclude", "layoutc restore"


@pytest.mark.parametrize(
    ("misuse", "words"),
    {
        "view": (DENSE, "VIEW", EXCLUDE),
        "whole view": (DENSE, "MUL_MAT", EXCLUDE),
        "reshape": (DENSE, "RESHAPE", EXCLUDE),
        "cast": (DENSE, "CPY", EXCLUDE),
        "when reserved": (DENSE, "CPY", EXCLUDE),
        "gradient": (DENSE, "OUT_PROD", EXCLUDE),
        "right operand": (DENSE, "MUL_MAT", EXCLUDE),
        "reshaped at load": (DENSE, "reshapes", EXCLUDE),
        "f16 activations": (DENSE, "F32 rows", EXCLUDE),
        "transposed activations": (DENSE, "contiguous", EXCLUDE),
        "expert 6": (EXPERTS[0], "expert 6"),
        "expert -2": (EXPERTS[0], "expert -2"),
        "row 48": (DENSE, "row 48"),
        "row -1": (DENSE, "row -1"),
        "repack buffer": (DENSE, "--override-tensor"),
        "read a view": (DENSE, "views", ORIGINAL),
        "read in 2-D": (DENSE, "reads", ORIGINAL),
        "copy": (DENSE, "copies", ORIGINAL),
        "write back": (DENSE, "replaces", ORIGINAL),
        "write back later": (DENSE, "replaces", ORIGINAL),
        "write back in 2-D": (DENSE, "replaces", ORIGINAL),
        "add to a file": (DENSE, "write it to a file", ORIGINAL),
        "write its own file": ("would write", ORIGINAL),
    }.items(),
)
def test_any_other_use_stops(scenario, tmp_path, build, misuse, words):
    assert_says(scenario("misuse", misuse, build=build, ok=False), *words)
    assert not any(tmp_path.iterdir())


def test_a_program_that_goes_round_the_bridge_cannot_open_the_file(scenario, build):
    result = scenario("past_the_bridge", llama.library_dir(build) / "libggml-base.so", build=build)
    assert "invalid ggml type" in result.stderr or "past the bridge" in said(result)[0]


def test_a_gpu_is_refused_only_where_weights_are_interleaved(scenario, build):
    assert_says(scenario("shared_activations", build=build, env=mock("GPU"), ok=False), DENSE, "MockGPU", "-dev none")
    assert said(scenario("plain_graph", build=build, env=mock("GPU"))) == []


@pytest.mark.parametrize(("drift", "words"), [("LARGER_TENSOR", "another size"), ("MOVED_FIELD", "other fields")])
def test_a_ggml_whose_structures_differ_is_refused(scenario, drift, words):
    assert_says(scenario("look_ups", env=mock(drift), ok=False), DENSE, words, ORIGINAL)


def test_calibration_changes_no_bit_and_is_remembered(scenario):
    remembered = Path(os.environ["LAYOUTC_CACHE"], "calibration")
    shutil.rmtree(remembered, ignore_errors=True)
    for news in ("has found", "is remembered"):
        lines = said(scenario("calibrating", env={"LAYOUTC_VERBOSE": 1}))
        assert sum(news in line for line in lines) >= 3 or host_target() == "portable", lines


def test_fast_rounds_large_batches_alone(scenario):
    assert max(map(float, scenario("fast").stdout.split())) < 1e-5
    result = scenario("fast", env={"LAYOUTC_FAST": 1})
    errors, rounds = list(map(float, result.stdout.split())), host_target() not in ("avx2", "neon", "portable")
    assert_says(result, "--fast", "to int8" if rounds else "changes nothing")
    assert max(errors) < 0.02 and (min(errors) > 1e-5) == rounds, errors
    assert_says(scenario("fast", env={"LAYOUTC_FAST": "yes"}, ok=False), "LAYOUTC_FAST", "1 or 0")


@pytest.fixture
def results(scenario, tmp_path):
    """What one of operator_scenarios.py gives, and the ops that it leaves to ggml."""

    def play(name, threads, bridged=True, file="plain"):
        preloaded = [bridged_environment()["LD_PRELOAD"]] * bridged + [str(listed_nodes.library())]
        result = scenario(
            name, threads, file=file, module="operator_scenarios", env={"LD_PRELOAD": ":".join(preloaded)}
        )
        with np.load(tmp_path / "results.npz") as saved:
            return list(saved.values()), listed_nodes.graphs_in(result.stderr)

    return play


@needs_vectors
@pytest.mark.parametrize(
    ("name", "tolerance", "left"),
    [
        ("delta_nets", 2e-5, {"SQR", "DUP"}),
        ("scans", 2e-5, {"SQR", "DUP"}),
        ("convolutions", 2e-6, {"SQR"}),
        ("rotations", 2e-6, {"SQR", "ROPE"}),
        ("rolled_back_convolutions", 2e-6, {"SQR", "SET_ROWS"}),
        ("moved_positions", 2e-6, {"SQR", "ROPE", "CPY"}),
        ("row_operators", 1e-3, {"SQR"}),  # ggml's GELU has the precision of f16
        ("odd_rows", 1e-3, None),
        ("unmatched", 2e-5, None),
        ("observed", 2e-5, None),
    ],
)
def test_operators_give_ggmls_results_on_any_number_of_threads(results, name, tolerance, left):
    (theirs, stock), (alone, _), (ours, graphs) = results(name, 1, False), results(name, 1), results(name, 7)
    for one, several, expected in zip(alone, ours, theirs, strict=True):
        assert np.array_equal(one, several) and abs(one - expected).max() <= tolerance * abs(expected).max()
    assert "CUSTOM" not in str(stock) and "CUSTOM" in str(graphs)
    if left:  # a result that lies over the ids of the states keeps its gather
        assert {op for graph in graphs for op in graph} - {"CUSTOM", "GET_ROWS"} == left
        assert sum("GET_ROWS" in graph for graph in graphs) <= len(graphs) / 10
        assert all(graph.count("ROPE") <= 2 for graph in graphs)


@needs_vectors
def test_operators_in_the_older_llama_cpp(scenario, tmp_path):
    def play(mode):
        env = {"LAYOUTC_PLAIN": mode, "LAYOUTC_VERBOSE": 1}
        result = scenario("older", 3, build="conda", module="operator_scenarios", env=env)
        with np.load(tmp_path / "results.npz") as saved:
            return list(saved.values()), sum("are fused" in line for line in said(result))

    (theirs, none), (ours, fusions) = play("off"), play("auto")
    assert (none, fusions) == (0, 3)
    assert all(abs(one - other).max() <= 2e-5 * abs(other).max() for one, other in zip(ours, theirs, strict=True))


def test_no_barrier_that_is_needed_is_left_out(results):
    alone, _ = results("random_graphs_node_by_node", 1, file="host")
    several, graphs = results("random_graphs", 7, file="host")
    assert all(np.isfinite(one).all() and np.array_equal(one, other) for one, other in zip(alone, several, strict=True))
    theirs, stock = results("random_graphs", 1, False)
    errors = [token_errors(one[0, 0], other[0, 0]).max() for one, other in zip(alone, theirs, strict=True)]
    assert np.median(errors) < 0.05 and sum(map(len, graphs)) < 0.6 * sum(map(len, stock))


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("gates", "gate"),
        ("skipped_slots", "gate"),
        ("sums", "weighted sum"),
        ("norms", "RMS norm"),
        ("other_readers", None),
        ("later_split", None),
        ("observed", None),
        ("attention_between", None),
    ],
)
def test_fusions(scenario, build, name, fused):
    lines = said(scenario(name, module="fusion_scenarios", build=build, env={"LAYOUTC_VERBOSE": 1}))
    assert [fused in line for line in lines if "fused" in line] == [True] * bool(fused)


@needs_vectors
@pytest.mark.parametrize(("type", "file"), [("Q6_K", "plain"), ("Q8_0", "host"), ("Q4_K", "other")])
def test_a_fast_head(scenario, tmp_path, type, file):
    options = {"files": write_heads(tmp_path, type), "file": file, "module": "head_scenarios"}
    for name in ("few_tokens", "other_uses", "odd_inputs"):
        assert_says(scenario(name, env=FAST_HEAD, **options), "--fast-head: ", head_scenarios.HEAD)
    assert_says(scenario("followed", env=FAST_HEAD, **options), "leaves the head exact", "ADD")
    read = re.search(
        r"has read ([\d.]+)%", scenario("hopeless", env=FAST_HEAD | {"LAYOUTC_VERBOSE": 1}, **options).stderr
    )
    assert 100 < float(read[1]) < 107


@needs_vectors
def test_a_head_that_cannot_be_split_says_so(scenario, tmp_path):
    result = scenario("other_uses", files=write_heads(tmp_path, "IQ4_NL"), module="head_scenarios", env=FAST_HEAD)
    assert_says(result, "leaves the head exact", "iq4_nl")


@pytest.fixture
def float_errors(scenario, tmp_path):
    def measure(name, type, mode):
        result = scenario(name, type, file="plain", module="float_scenarios", env={"LAYOUTC_PLAIN": mode})
        return np.load(tmp_path / "errors.npy"), result

    return measure


@pytest.mark.parametrize("type", float_formats(host_target()))
def test_float_weights(scenario, float_errors, type):
    (ours, result), (theirs, _) = float_errors("errors", type, "auto"), float_errors("errors", type, "off")
    assert_says(result, f"kernels for {type.lower()}")
    if ours[0].max() > 1e-4:  # this CPU has a dot instruction for them, which rounds activations as ggml does
        assert_says(result, f"using {target_named(host_target()).extension.name} kernels")
        assert (ours < 1.01 * theirs).all()
    else:
        assert ours[:2].max() < 3e-7 and (ours < 2.5 * theirs).all()
        is_ours = ours[:2] != theirs[:2]
        takes_every_batch = fewest_mapped_tokens(source_layout(type), host_target()) == 1
        assert is_ours.all() if takes_every_batch else is_ours.any()
    assert np.array_equal(ours[2], theirs[2])
    for name in ("any_threads", "hinted"):
        scenario(name, type, file="plain", module="float_scenarios")


@pytest.mark.skipif("F16" not in float_formats(host_target()), reason="F16 stays with ggml on this CPU")
def test_rounding_grows_no_faster_along_a_row_than_ggmls(float_errors):
    ours, theirs = (float_errors("rounding", "F16", mode)[0] * 1e7 for mode in ("auto", "off"))
    for (rows, k), *both in zip(float_scenarios.ROUNDING_SHAPES, theirs, ours, strict=True):
        print(f"| {rows} | {k:,} |", *(f"{a:.1f} / {b:.1f} |" for a, b in zip(*both, strict=True)))
    assert (ours[-2:, 0] <= theirs[-2:, 0]).all() and (ours[-1] / ours[0] <= theirs[-1] / theirs[0]).all()
