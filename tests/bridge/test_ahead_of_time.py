"""`layoutc bridge`: libraries for boards, and C for static and app builds."""

import re
import shutil
from pathlib import Path

import pytest

from layoutc import rewriter
from layoutc.compiler.targets import TARGET_NAMES
from layoutc.hardware.cpu import host_target
from layoutc.rewriter.model import open_model
from layoutc.runtime.bridge import core
from layoutc.runtime.bridge.library import OLD_GLIBC, build_library, write_source
from layoutc.runtime.toolchain import Compiler, find_program
from tests.support import llama
from tests.support.bridge import HERE, assert_close, assert_says, driver, logits, run, said
from tests.support.harness import QEMU_CPUS, STRICT, compiler_named, emulator, llvm
from tests.support.rewriting import layout_file

ARM_TARGETS = ("neon-i8mm", "neon-dotprod", "neon")


@pytest.fixture(scope="module")
def arm(tmp_path_factory, moe):
    """A model rewritten for the newest Arm cores, and one library for all of them."""
    folder = tmp_path_factory.mktemp("arm")
    model = rewriter.rewrite(moe.plain, folder / "arm.gguf", target="neon-i8mm", include=["token_embd"]).paths[0]
    build_library(open_model(model).layouts, ARM_TARGETS, folder / "liblayoutc.so")
    return model, folder / "liblayoutc.so"


def on_board(cpu, model, library, *variables):
    settings = [word for each in (f"LD_PRELOAD={library}", *variables) for word in ("-E", each)]
    return *emulator(cpu), *settings, driver("aarch64", compiler_named("gcc", "aarch64")), model


@pytest.mark.parametrize("target", ARM_TARGETS)
def test_each_arm_core_gets_its_best_kernels(tmp_path, moe, arm, target):
    ours, result = logits(tmp_path, *on_board(QEMU_CPUS[target], *arm), bridged=False)
    assert_close(ours, logits(tmp_path, driver(), moe.plain, bridged=False)[0])
    assert_says(result, f"using {target} kernels")


def test_a_target_can_be_forced_but_not_past_the_cpu(tmp_path, arm):
    forced = "LAYOUTC_TARGET=neon-dotprod"
    _, result = logits(tmp_path, *on_board(QEMU_CPUS["neon-i8mm"], *arm, forced), bridged=False)
    assert_says(result, "using neon-dotprod kernels")
    result = run(*on_board("cortex-a53", *arm, forced), tmp_path / "out", bridged=False, ok=False)
    assert_says(result, "lacks dotprod", "unset LAYOUTC_TARGET")


def test_a_library_for_a_newer_core_names_what_is_missing(tmp_path, arm):
    build_library(open_model(arm[0]).layouts, ["neon-i8mm"], tmp_path / "i8mm.so")
    result = run(*on_board("cortex-a76", arm[0], tmp_path / "i8mm.so"), tmp_path / "out", bridged=False, ok=False)
    assert_says(result, "lacks i8mm", "layoutc bridge")


def test_it_needs_only_an_old_glibc(arm):
    versions = re.findall(r"GLIBC_([\d.]+)", llvm("nm", "-D", "--undefined-only", arm[1]))
    assert max(tuple(map(int, each.split("."))) for each in versions) <= tuple(map(int, OLD_GLIBC.split(".")))


def test_the_command_holds_the_defaults_and_the_models_named(tmp_path, cli, sample):
    """Both of the other layouts have one name, so only their digests tell them apart."""
    models = {"default": rewriter.rewrite(sample.plain, tmp_path / "default.gguf", target="neon-i8mm").paths[0]}
    for name, chunk in (("named", 8), ("other", 16)):
        layouts = [layout_file(tmp_path, "Q4_K", 8, chunk)]
        models[name] = rewriter.rewrite(sample.plain, tmp_path / f"{name}.gguf", layouts=layouts).paths[0]
    assert "LD_PRELOAD=./lib.so" in cli("bridge", models["named"], "--target", "portable", "-o", "lib.so").stdout

    bare = {"bridged": False, "env": {"LD_PRELOAD": tmp_path / "lib.so", "PATH": ""}}
    expected, _ = logits(tmp_path, driver(), sample.plain)
    for name in ("default", "named"):
        assert_close(logits(tmp_path, driver(), models[name], **bare)[0], expected)
    result = run(driver(), models["other"], tmp_path / "out", ok=False, **bare)
    assert_says(result, "blk.0.attn_q.weight", f"layoutc bridge {models['other']}")


def test_a_device_chooses_the_target(tmp_path, monkeypatch, capsys):
    from layoutc.cli.bridge import command

    monkeypatch.setattr("layoutc.hardware.defaults.default_layouts", lambda target: ())
    command.main(["--device", "rpi5", "-o", str(tmp_path / "lib.so")], standalone_mode=False)
    assert "neon-dotprod kernels, for aarch64" in capsys.readouterr().out
    assert "aarch64" in llvm("objdump", "-f", tmp_path / "lib.so")


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        ((), 2, "either"),
        (("-o", "lib.so", "--source", "out"), 2, "either"),
        (("--target", "neon", "--target", "avx2", "-o", "lib.so"), 1, "one for each"),
        (("--device", "rpi55", "-o", "lib.so"), 1, "rpi5"),
        (("absent.gguf", "-o", "lib.so"), 1, "absent.gguf"),
        (("-o", "model.gguf"), 1, "not a library"),
        (("-o", "absent/lib.so"), 1, "does not exist"),
        (("--source", "."), 1, "not an empty folder"),
    ],
)
def test_bad_requests_change_nothing(tmp_path, cli, args, status, words):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    assert words in cli("bridge", *args, status=status).stderr
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"model.gguf": b"GGUF"}


# Stands for add_subdirectory(llama.cpp), with the objects of the native build, which take minutes to compile.
PROJECT = """
cmake_minimum_required(VERSION 3.14)
project(app C CXX)
find_package(OpenMP)
foreach(name ggml-base ggml-cpu ggml llama)
  file(GLOB_RECURSE objects ${NATIVE}/ggml/src/CMakeFiles/${name}.dir/*.o ${NATIVE}/src/CMakeFiles/${name}.dir/*.o)
  add_library(${name} ${objects})
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
endforeach()
target_link_libraries(ggml-base PUBLIC $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
target_link_libraries(ggml-cpu PUBLIC ggml-base)
target_link_libraries(ggml PUBLIC ggml-cpu ${CMAKE_DL_LIBS})
target_link_libraries(llama PUBLIC ggml)

include(bridge/layoutc.cmake)
layoutc_bridge(llama)

add_executable(driver driver.c)
target_include_directories(driver PRIVATE ${SOURCE}/include ${SOURCE}/ggml/include)
target_link_libraries(driver PRIVATE llama)
set_target_properties(driver PROPERTIES LINKER_LANGUAGE CXX)
"""


@pytest.mark.parametrize(("shared", "target"), [("OFF", host_target()), ("ON", "portable")])
def test_the_source_links_into_a_cmake_build(tmp_path, sample, shared, target):
    """CMake's kernels are in no cache, so only one of the two builds has vector code."""
    foreign = "avx2" if host_target().startswith("neon") else "neon"
    write_source(open_model(sample.rewritten).layouts, [target, foreign], tmp_path / "bridge")
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    shutil.copy(HERE / "driver.c", tmp_path)
    settings = {"NATIVE": llama.build_dir("native"), "SOURCE": llama.SOURCE, "BUILD_SHARED_LIBS": shared}
    settings |= {"CMAKE_C_COMPILER": find_program("clang"), "CMAKE_CXX_COMPILER": find_program("clang++")}
    definitions = (f"-D{name}={value}" for name, value in settings.items())
    run("cmake", "-G", "Ninja", "-B", "build", *definitions, bridged=False, cwd=tmp_path)
    run("cmake", "--build", "build", bridged=False, cwd=tmp_path)

    program = tmp_path / "build/driver"
    assert ("libllama" in run("ldd", program, bridged=False).stdout) == (shared == "ON")
    linked, result = logits(tmp_path, program, sample.rewritten, bridged=False)
    preloaded, _ = logits(tmp_path, driver(), sample.rewritten, env={"LAYOUTC_TARGET": target})
    assert (linked == preloaded).all() and len(said(result)) == 1
    saving = run(program, sample.rewritten, tmp_path / "out", bridged=False, env={"DRIVER_SAVE": 1}, ok=False)
    assert_says(saving, "is interleaved")


@pytest.mark.parametrize("mode", ["-DLAYOUTC_ON_DEMAND", "-DLAYOUTC_WRAP"])
@pytest.mark.parametrize("family", ["gcc", "clang"])
def test_the_c_has_no_warnings(tmp_path, family, mode):
    symbols = dict.fromkeys(TARGET_NAMES, ())
    core.link(compiler_named(family), tmp_path / "lib.so", symbols, [*STRICT, "-Wshadow", "-O0", mode])
    assert (tmp_path / "lib.so").exists()


def test_the_c_builds_for_macos(tmp_path):
    """It has never run there, but it must not rot."""
    zig = Compiler((compiler_named("zig").command[0], "cc", "-target", "aarch64-macos"))
    core.link(zig, tmp_path / "lib.dylib", {"neon": ()}, ["-DLAYOUTC_ON_DEMAND"])
    assert b"__interpose" in Path(tmp_path, "lib.dylib").read_bytes()
