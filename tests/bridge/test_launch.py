"""`layoutc run`, the call for Python, and what `layoutc doctor` says."""

import os
import shutil
import signal
import sys
from dataclasses import replace
from graphlib import TopologicalSorter
from types import SimpleNamespace

import pytest

from layoutc import rewriter
from layoutc.errors import LayoutcError
from layoutc.rewriter.model import open_model
from layoutc.runtime import schedules
from layoutc.runtime.bridge.core import core_files, include_flags
from layoutc.runtime.bridge.diagnosis import diagnose
from layoutc.runtime.bridge.launch import on_demand_bridge
from layoutc.runtime.cache import package_version
from layoutc.runtime.hardware.cpu import host_architecture, host_target
from layoutc.runtime.toolchain import find_compiler
from tests.support import llama
from tests.support.bridge import (
    LAYOUTC_RUN,
    assert_close,
    assert_says,
    driver,
    logits,
    mock,
    mock_library,
    run,
    said,
    way_of,
)
from tests.support.folders import INSTALLED
from tests.support.harness import compile_c, llvm
from tests.support.rewriting import layout_file


def test_run_becomes_the_command(cli):
    result = cli("run", "--", "sh", "-c", 'echo $PPID "$@"; exit 7', "sh", "--help", "--", "a b", status=7)
    assert (result.stdout, result.stderr) == (f"{os.getpid()} --help -- a b\n", "")
    cli("run", "sh", "-c", "kill -PIPE $$", status=-signal.SIGPIPE)


def test_run_needs_a_command_but_no_compiler(cli):
    cli("run", status=2)
    assert "cannot run 'no-such-program'" in cli("run", "--", "no-such-program", status=1).stderr
    assert "CC" in cli("run", "--", "true", env={"CC": "false"}).stderr


def test_run_keeps_other_preloads_and_nests(cli):
    show = ("sh", "-c", "echo $LD_PRELOAD")
    result = cli("run", "--", *LAYOUTC_RUN, *show, env={"LD_PRELOAD": "libm.so.6"})
    assert result.stdout == f"{on_demand_bridge()[0]}:libm.so.6\n"


@pytest.mark.toolchains
def test_programs_without_ggml_are_untouched():
    assert run("true", env={"LD_BIND_NOW": 1}).stderr == ""
    library = on_demand_bridge()[0]
    assert "ggml" not in llvm("nm", "-D", "--undefined-only", library)
    defined = llvm("nm", "-D", "--defined-only", "--just-symbol-name", library).split()
    assert {name.split("_")[0] for name in defined} == {"ggml", "gguf", "layoutc"}


@pytest.mark.toolchains
def test_the_bridges_files_and_folders_call_each_other_in_no_circle():
    flags = ["-c", "-DLAYOUTC_ON_DEMAND", *include_flags(), f"-DEDITION={package_version()}"]
    sources = {name: path.read_text() for name, path in core_files().items() if path.suffix == ".c"}
    objects = {name: compile_c(text, find_compiler(), flags, ".o") for name, text in sources.items()}

    def symbols(file, kind):
        return llvm("nm", "--extern-only", f"--{kind}-only", "--just-symbol-name", objects[file]).split()

    homes = {symbol: file for file in objects for symbol in symbols(file, "defined")}
    callees = {file: {homes[each] for each in symbols(file, "undefined") if each in homes} for file in objects}
    order = list(TopologicalSorter(callees).static_order())
    assert order.index("parallel/scheduler.c") < order.index("operators/experts.c") < order.index("graph/plan.c")
    layers = ["base", "ggml", "parallel", "autotuner", "model", "registry", "plain", "operators", "graph", "entry"]
    height = {file: layers.index(file.partition("/")[0]) for file in objects}
    assert not [(file, callee) for file in objects for callee in callees[file] if height[callee] > height[file]]


@pytest.mark.llama
def test_only_the_first_use_compiles_and_only_what_the_model_needs(tmp_path, sample):
    """With a layout that is no default, and a cache whose path LD_PRELOAD could not hold."""
    options = {"layouts": [layout_file(tmp_path, "Q4_K", 8, 8)], "exclude": ["attn_v|ffn_down|token_embd"]}
    model = rewriter.rewrite(sample.plain, tmp_path / "own.gguf", **options).paths[0]
    env = {"LAYOUTC_CACHE": tmp_path / "my cache", "PYTHONPROFILEIMPORTTIME": 1}
    (first, cold), (second, warm) = (
        logits(tmp_path, *LAYOUTC_RUN, driver(), model, bridged=False, env=env) for _ in range(2)
    )
    assert_close(first, logits(tmp_path, driver(), sample.plain, bridged=False)[0])
    assert (first == second).all()
    assert cold.stderr.count("layoutc: compiling") == 3 and "layoutc: compiling" not in warm.stderr
    kernels, attention = said(warm)
    assert kernels == f"layoutc: using {host_target()} kernels for mine_q4_k_x8" and "attention for f16" in attention
    imported = {line.split("|")[-1].strip() for line in warm.stderr.splitlines() if line.startswith("import time")}
    assert "click" in imported and not imported & {"numpy", "lark", "gguf", "rich", "cffi"}


def test_a_tuned_schedule_gets_fresh_kernels(tmp_path, monkeypatch, sample):
    def folder():
        return on_demand_bridge()[1]["LAYOUTC_KERNELS"]

    monkeypatch.setattr(schedules, "cache_dir", lambda: tmp_path)
    layout, folders = open_model(sample.rewritten).layouts[0], [folder(), folder()]
    schedules.remember(layout, host_target(), replace(schedules.schedule_for(layout, host_target()), prefetch=64))
    assert folders[0] == folders[1] != folder()


@pytest.mark.slow
def test_an_upgrade_of_any_part_gets_fresh_kernels(tmp_path, cli):
    package = shutil.copytree(INSTALLED, tmp_path / "layoutc")  # found first, in the working folder
    edits = [
        "runtime/hardware/defaults.toml",
        "runtime/building.py",
        "runtime/bridge/on_demand.py",
        "compiler/kernel.h",
    ]
    folders = set()
    for edited in [None, None, *edits]:
        if edited:
            (package / edited).write_text((package / edited).read_text() + "\n")
        folders.add(cli("run", "--", "printenv", "LAYOUTC_KERNELS").stdout)
    assert len(folders) == 1 + len(edits)


@pytest.mark.parametrize(
    "edited",
    [
        "runtime/bridge/c/model/damage.c",
        "runtime/bridge/c/base/base.h",
        "runtime/bridge/c/entry/exports.map",
        "runtime/bridge/core.py",
        "compiler/kernel.h",
    ],
)
def test_an_edit_to_any_source_of_the_bridge_gets_a_fresh_one(tmp_path, monkeypatch, edited):
    package = shutil.copytree(INSTALLED, tmp_path / "layoutc", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setenv("LAYOUTC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("layoutc.runtime.cache.folder_of", package.joinpath)
    monkeypatch.setattr("layoutc.runtime.bridge.launch.package_version", package_version.__wrapped__)
    monkeypatch.setattr("layoutc.runtime.bridge.core.link", lambda compiler, out, *_: out.touch())
    before = on_demand_bridge()[0]
    assert on_demand_bridge()[0] == before
    (package / edited).write_text((package / edited).read_text() + "\n")
    assert on_demand_bridge()[0] != before


def flipped(data, places):
    data = bytearray(data)
    for place in places:
        data[place] ^= 4
    return data


@pytest.mark.llama
def test_a_damaged_or_misplaced_kernel_is_built_again(tmp_path, sample):
    env = {"LAYOUTC_KERNELS": tmp_path / "kernels", "LAYOUTC_ATTENTION": "off"}
    expected, _ = logits(tmp_path, driver(), sample.rewritten, env=env)
    one, other = (tmp_path / "kernels").glob("matmul-*")
    good = one.read_bytes()
    middle = len(good) // 2
    for damaged in (b"", good[:middle], good[:-1], flipped(good, [middle]), flipped(good, [-1]), other.read_bytes()):
        one.write_bytes(damaged)
        found, result = logits(tmp_path, driver(), sample.rewritten, env=env)
        assert (found == expected).all() and result.stderr.count("layoutc: compiling") == 1


@pytest.mark.llama
@pytest.mark.parametrize("broken", [{"CC": "false"}, {"LAYOUTC_PYTHON": "/no/python"}])
def test_a_layout_that_cannot_be_built_stops(tmp_path, sample, broken):
    env = {"LAYOUTC_KERNELS": tmp_path / "kernels", **broken}
    result = run(driver(), sample.rewritten, tmp_path / "out", env=env, ok=False)
    assert_says(result, "token_embd.weight", "could be built", "layoutc doctor")


@pytest.mark.slow
def test_an_unwritable_cache_is_survived(tmp_path, cli):
    (tmp_path / "file").touch()
    env = {"LAYOUTC_CACHE": tmp_path / "file/cache", "TMPDIR": tmp_path}
    result = cli("run", "--", "sh", "-c", "echo $LD_PRELOAD", env=env)
    assert result.stdout.startswith(str(tmp_path / "layoutc-")) and result.stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize("temporary_too", [False, True])
def test_a_cache_on_a_noexec_mount_gives_way_or_is_named(tmp_path, cli, temporary_too):
    (tmp_path / "mounted").mkdir()
    env = {"LAYOUTC_CACHE": tmp_path / "mounted/cache", "TMPDIR": tmp_path / ("mounted" if temporary_too else "")}
    env |= mock("NOEXEC", bridged=False)
    result = cli("run", "--", "printenv", "LAYOUTC_KERNELS", env=env, status=int(temporary_too))  # printenv finds none
    if temporary_too:
        assert "mounted noexec" in result.stderr and "LAYOUTC_CACHE" in result.stderr
    else:
        assert result.stdout.startswith(str(tmp_path / "layoutc-"))
    assert "mounted noexec" in cli("doctor", env=env, status=None).stdout


def test_a_32_bit_system_is_refused_by_name(monkeypatch):
    monkeypatch.setattr("layoutc.runtime.hardware.cpu.sys", SimpleNamespace(maxsize=2**31 - 1, platform="linux"))
    with pytest.raises(LayoutcError, match="32-bit system"):
        on_demand_bridge()


@pytest.mark.llama
def test_a_target_of_another_architecture_is_refused(tmp_path, sample):
    foreign = "avx2" if host_architecture() == "aarch64" else "neon"
    result = run(driver(), sample.rewritten, tmp_path / "out", env={"LAYOUTC_TARGET": foreign}, ok=False)
    assert_says(result, f"LAYOUTC_TARGET={foreign}", "portable")


def python(script, *args, **options):
    env = {"PYTHONPATH": llama.build_dir("bindings"), "LLAMA_CPP_LIB_PATH": llama.library_dir()}
    return run(sys.executable, "-c", script, *args, env=env, **options)


COMPLETE = """
import sys, layoutc.runtime
layoutc.runtime.preload()
layoutc.runtime.preload()
from llama_cpp import Llama
model = Llama(sys.argv[1], n_threads=1, n_threads_batch=1, verbose=True)
print(model("The capital of France is", max_tokens=4, temperature=0)["choices"][0]["text"])
"""


@pytest.mark.llama
@pytest.mark.models
@pytest.mark.parametrize("file", ["plain", "rewritten"])
@pytest.mark.parametrize("bridged", [False, True], ids=["the call alone", "under layoutc run too"])
def test_llama_cpp_python(smollm2, bridged, file):
    """It opens its libraries with RTLD_LOCAL."""
    result = python(COMPLETE, getattr(smollm2, file), bridged=bridged)
    assert "Paris" in result.stdout and (way_of(result) == "interleaved" or host_target() == "portable")


@pytest.mark.llama
def test_the_call_comes_before_the_import():
    result = python("import llama_cpp, layoutc.runtime; layoutc.runtime.preload()", bridged=False, ok=False)
    assert "before importing llama_cpp" in result.stderr


@pytest.mark.llama
def test_two_copies_of_ggml_are_refused(tmp_path, sample):
    base = llama.library_dir() / "libggml-base.so"
    script = "import ctypes, sys, llama_cpp; ctypes.CDLL(sys.argv[2]); llama_cpp.Llama(sys.argv[1], verbose=True)"
    copy = shutil.copyfile(base, tmp_path / "libother.so")
    assert_says(python(script, sample.rewritten, copy, ok=False), "two copies of ggml", "libother.so")


@pytest.mark.llama
def test_doctor_accepts_a_shared_build(build):
    first, attention, *more = diagnose(llama.program("llama-server", build))
    assert first.ok and "will gain on plain and rewritten models" in first.text
    assert attention.ok and "can compute its attention" in attention.text
    has_gpu = any(llama.library_dir(build).glob("libggml-vulkan*"))
    assert ["-dev none" in finding.text for finding in more] == [True] * has_gpu


@pytest.mark.llama
def test_doctor_names_the_attention_of_a_forced_target(cli):
    assert "portable kernels" in cli("doctor", env={"LAYOUTC_TARGET": "portable"}).stdout
    assert "no  attention       LAYOUTC_TARGET" in cli("doctor", env={"LAYOUTC_TARGET": "mmx"}).stdout


@pytest.mark.llama
def test_doctor_says_when_attention_is_out_of_reach(cli):
    library = llama.library_dir() / "libggml-base.so"
    env = {"LD_PRELOAD": f"{mock('OTHER_ATTENTION')['LD_PRELOAD']}:{library}"}
    assert "no  llama.cpp       its flash attention is new" in cli("doctor", library, env=env).stdout


@pytest.mark.llama
def test_doctor_finds_llama_cpp_on_the_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{llama.program('').as_posix()}:{os.environ['PATH']}")
    assert diagnose()[0] == diagnose("llama-server")[0] == diagnose(llama.program("llama-server"))[0]


@pytest.mark.llama
def test_doctor_does_not_blame_llama_cpp_for_a_missing_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CC", "false")
    (finding,) = diagnose(llama.program("llama-server"))
    assert not finding.ok and "could not be checked: CC" in finding.text


@pytest.mark.llama
def test_doctor_says_why_not(tmp_path):
    for name in ("start.sh", "ollama"):
        (tmp_path / name).write_text("#!/bin/sh\n")
    old = compile_c("void ggml_init(void) {}", find_compiler(), ["-shared", "-fPIC"], ".so")
    real = ["-Wl,--no-as-needed", llama.library_dir() / "libggml-base.so", f"-Wl,-rpath,{llama.library_dir()}"]
    for program, words in {
        "true": "--source",
        tmp_path / "start.sh": "script",
        tmp_path / "ollama": "Ollama",
        tmp_path / "absent": "no such program",
        shutil.copyfile(old, tmp_path / "libggml-base.so"): "it lacks",
        shutil.copyfile(mock_library("LARGER_TENSOR", *real), tmp_path / "libggml-base.so.9"): "another size",
    }.items():
        (finding,) = diagnose(program)
        assert not finding.ok and words in finding.text
