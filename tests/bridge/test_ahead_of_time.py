"""`layoutc bridge`: libraries for boards, and C for static and app builds."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from layoutc import rewriter
from layoutc.compiler.attention.cache_types import CacheTypes
from layoutc.compiler.language.builtin import source_layout
from layoutc.compiler.targets import TARGET_NAMES
from layoutc.errors import LayoutcError
from layoutc.rewriter.model import open_model
from layoutc.runtime.bridge import core
from layoutc.runtime.bridge.library import build_library, write_source
from layoutc.runtime.bridge.registry import registry_text
from layoutc.runtime.bridge.systems import OLD_GLIBC
from layoutc.runtime.hardware.cpu import float_target, host_target
from layoutc.runtime.hardware.defaults import default_layout
from layoutc.runtime.toolchain import Compiler, find_program
from tests.support.bridge import assert_close, assert_says, driver, like_termux, linked_driver, logits, run, said
from tests.support.harness import QEMU_CPUS, STRICT, compiler_named, emulator, llvm
from tests.support.rewriting import layout_file

F16_CACHE = [CacheTypes("f16", "f16")]
ARM_TARGETS = ("neon-i8mm", "neon-dotprod", "neon")


@pytest.fixture(scope="module")
def arm(tmp_path_factory, moe):
    """A model rewritten for the newest Arm cores, and one library for all of them."""
    folder = tmp_path_factory.mktemp("arm")
    model = rewriter.rewrite(moe.plain, folder / "arm.gguf", target="neon-i8mm", include=["token_embd"]).paths[0]
    build_library(open_model(model).layouts, ARM_TARGETS, folder / "liblayoutc.so", caches=F16_CACHE)
    return model, folder / "liblayoutc.so"


def on_board(cpu, model, library, *variables):
    settings = [word for each in (f"LD_PRELOAD={library}", *variables) for word in ("-E", each)]
    return *emulator(cpu), *settings, driver("aarch64", compiler_named("gcc", "aarch64")), model


@pytest.mark.qemu
@pytest.mark.llama
@pytest.mark.models
@pytest.mark.toolchains
@pytest.mark.parametrize("target", ARM_TARGETS)
def test_each_arm_core_gets_its_best_kernels(tmp_path, moe, arm, target):
    ours, result = logits(tmp_path, *on_board(QEMU_CPUS[target], *arm), bridged=False)
    assert_close(ours, logits(tmp_path, driver(), moe.plain, bridged=False)[0])
    assert_says(result, f"using {target} kernels")
    assert_says(result, f"using {float_target(target)} attention")


@pytest.mark.qemu
@pytest.mark.llama
@pytest.mark.models
@pytest.mark.toolchains
def test_a_target_can_be_forced_but_not_past_the_cpu(tmp_path, arm):
    forced = "LAYOUTC_TARGET=neon-dotprod"
    _, result = logits(tmp_path, *on_board(QEMU_CPUS["neon-i8mm"], *arm, forced), bridged=False)
    assert_says(result, "using neon-dotprod kernels")
    result = run(*on_board("cortex-a53", *arm, forced), tmp_path / "out", bridged=False, ok=False)
    assert_says(result, "lacks dotprod", "unset LAYOUTC_TARGET")


@pytest.mark.qemu
@pytest.mark.llama
@pytest.mark.models
@pytest.mark.toolchains
def test_a_library_for_a_newer_core_names_what_is_missing(tmp_path, arm):
    build_library(open_model(arm[0]).layouts, ["neon-i8mm"], tmp_path / "i8mm.so")
    result = run(*on_board("cortex-a76", arm[0], tmp_path / "i8mm.so"), tmp_path / "out", bridged=False, ok=False)
    assert_says(result, "lacks i8mm", "layoutc bridge")


@pytest.mark.llama
@pytest.mark.models
@pytest.mark.toolchains
def test_it_needs_only_an_old_glibc(arm):
    versions = re.findall(r"GLIBC_([\d.]+)", llvm("nm", "-D", "--undefined-only", arm[1]))
    assert max(tuple(map(int, each.split("."))) for each in versions) <= tuple(map(int, OLD_GLIBC.split(".")))


@pytest.mark.llama
def test_the_command_holds_the_models_named_and_on_request_the_defaults(tmp_path, cli, sample):
    """Both of the other layouts have one name, so only their digests tell them apart."""
    models = {"default": rewriter.rewrite(sample.plain, tmp_path / "default.gguf", target="neon-i8mm").paths[0]}
    for name, chunk in (("named", 8), ("other", 16)):
        layouts = [layout_file(tmp_path, "Q4_K", 8, chunk)]
        models[name] = rewriter.rewrite(sample.plain, tmp_path / f"{name}.gguf", layouts=layouts).paths[0]
    assert "LD_PRELOAD=./lib.so" in cli("bridge", models["named"], "--target", "portable", "-o", "lib.so").stdout
    alone = {"bridged": False, "env": {"LD_PRELOAD": tmp_path / "lib.so"}}
    assert_says(run(driver(), models["default"], tmp_path / "out", ok=False, **alone), "layoutc bridge")
    cli("bridge", models["named"], "--all", "--target", "portable", "-o", "lib.so")

    bare = {"bridged": False, "env": {"LD_PRELOAD": tmp_path / "lib.so", "PATH": ""}}
    expected, _ = logits(tmp_path, driver(), sample.plain, bridged=False)
    for name in ("default", "named"):
        assert_close(logits(tmp_path, driver(), models[name], **bare)[0], expected)
    result = run(driver(), models["other"], tmp_path / "out", ok=False, **bare)
    assert_says(result, "blk.0.attn_q.weight", f"layoutc bridge {models['other']}")


@pytest.fixture
def bridge(tmp_path, monkeypatch, capsys):
    """The command, in this process and with one small kernel. Gives what it printed."""
    from layoutc.cli.bridge import command

    layouts = [default_layout(source_layout("Q8_0"), "neon")]
    monkeypatch.setattr("layoutc.runtime.hardware.defaults.default_layouts", lambda target: layouts)
    monkeypatch.chdir(tmp_path)
    return lambda *args: command.main(list(args), standalone_mode=False) or capsys.readouterr().out


@pytest.mark.toolchains
def test_a_device_chooses_the_target(tmp_path, bridge):
    assert "neon-dotprod kernels, for aarch64 with glibc" in bridge("--device", "rpi5", "-o", "lib.so")
    assert "elf64-littleaarch64" in llvm("objdump", "-f", tmp_path / "lib.so")


@pytest.mark.toolchains
@pytest.mark.parametrize("choice", [("--device", "m4-max"), ("--target", "neon-dotprod")])
def test_a_mac_gets_a_mac_library_and_its_own_instructions(tmp_path, bridge, choice):
    out = bridge(*choice, "-o", "lib.dylib")
    assert "DYLD_INSERT_LIBRARIES=./lib.dylib llama-server -dev none" in out
    assert "macOS 11.0" in out and "glibc" not in out and "LD_PRELOAD" not in out
    headers = llvm("objdump", "--macho", "--private-headers", tmp_path / "lib.dylib")
    assert not [word for word in ("ARM64", "__interpose", "minos 11.0", "LC_CODE_SIGNATURE") if word not in headers]
    assert "q8_0" not in llvm("nm", "--undefined-only", tmp_path / "lib.dylib")


@pytest.mark.toolchains
@pytest.mark.parametrize(("library", "system"), [("lib.dylib", "macOS"), ("lib.so", "glibc")])
def test_the_suffix_decides_where_no_device_is_named(bridge, library, system):
    assert system in bridge("--target", "neon-dotprod", "-o", library)


@pytest.mark.parametrize(("system", "library"), [("linux", "lib.dylib"), ("macos", "lib.so")])
def test_a_device_file_is_held_to_the_system_that_it_names(tmp_path, bridge, system, library):
    (tmp_path / "new.toml").write_text(f'like = "rpi5"\nsystem = "{system}"\n')
    with pytest.raises(LayoutcError, match=r'put system = "\w+" in its device file'):
        bridge("--device", "new.toml", "-o", library)


@pytest.mark.toolchains
def test_a_phone_gets_a_library_from_a_compiler_for_android(tmp_path, bridge, monkeypatch):
    monkeypatch.setenv("CC", str(like_termux(compiler_named("gcc", "aarch64"), tmp_path)))
    out = bridge("--device", "snapdragon-8-gen-3", "-o", "lib.so")
    assert "Android" in out and "Termux" in out and "glibc" not in out
    dynamic = llvm("readelf", "-d", tmp_path / "lib.so")
    assert "liblog.so" in dynamic and "GLOBAL" in dynamic


@pytest.mark.toolchains
def test_a_compiler_for_linux_is_not_passed_off_as_one_for_macos(tmp_path, bridge, monkeypatch):
    monkeypatch.setenv("CC", str(compiler_named("gcc", "aarch64")))
    with pytest.raises(LayoutcError, match=r"macOS library.*unset CC"):
        bridge("--device", "m4-max", "-o", "lib.dylib")
    assert not list(tmp_path.iterdir())


@pytest.mark.toolchains
def test_a_32_bit_system_is_refused_by_name_but_can_build_for_a_board(tmp_path, bridge, monkeypatch):
    monkeypatch.setattr("layoutc.runtime.hardware.cpu.sys", SimpleNamespace(maxsize=2**31 - 1, platform="linux"))
    monkeypatch.setattr("platform.machine", lambda: "armv7l")
    with pytest.raises(LayoutcError, match=r"32-bit system \(armv7l\)"):
        bridge("-o", "lib.so")
    assert "for aarch64" in bridge("--device", "rpi5", "-o", "lib.so")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        ((), 2, "either"),
        (("-o", "lib.so", "--source", "out"), 2, "either"),
        (("--target", "neon", "--target", "avx2", "-o", "lib.so"), 1, "one for each"),
        (("--device", "rpi55", "-o", "lib.so"), 1, "rpi5"),
        (("--device", "m4-max", "-o", "lib.so"), 1, "runs macOS, so name the library lib.dylib"),
        (("--device", "rpi5", "-o", "lib.dylib"), 1, "is for macOS"),
        (("--device", "snapdragon-8-gen-3", "-o", "lib.so"), 1, "Android library"),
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


@pytest.mark.llama
@pytest.mark.toolchains
@pytest.mark.parametrize(("shared", "target"), [("OFF", host_target()), ("ON", "portable")])
def test_the_source_links_into_a_cmake_build(tmp_path, sample, shared, target):
    """CMake's kernels are in no cache, so only one of the two builds has vector code."""
    foreign = "avx2" if host_target().startswith("neon") else "neon"
    write_source(open_model(sample.rewritten).layouts, [target, foreign], tmp_path / "bridge", caches=F16_CACHE)
    program = linked_driver(
        tmp_path, "native", find_program("clang"), find_program("clang++"), BUILD_SHARED_LIBS=shared
    )
    assert ("libllama" in run("ldd", program, bridged=False).stdout) == (shared == "ON")
    linked, result = logits(tmp_path, program, sample.rewritten, bridged=False)
    preloaded, _ = logits(tmp_path, driver(), sample.rewritten, env={"LAYOUTC_TARGET": target})
    assert (linked == preloaded).all() and [line.split()[3] for line in said(result)] == ["kernels", "attention"]
    saving = run(program, sample.rewritten, tmp_path / "out", bridged=False, env={"DRIVER_SAVE": 1}, ok=False)
    assert_says(saving, "is interleaved")


@pytest.mark.toolchains
@pytest.mark.parametrize("mode", ["-DLAYOUTC_ON_DEMAND", "-DLAYOUTC_WRAP"])
@pytest.mark.parametrize("family", ["gcc", "clang"])
def test_the_c_has_no_warnings(tmp_path, family, mode):
    registry = registry_text(TARGET_NAMES)
    core.link(compiler_named(family), tmp_path / "lib.so", registry, [*STRICT, "-Wshadow", "-O0", mode])
    assert (tmp_path / "lib.so").exists()


@pytest.mark.toolchains
def test_the_c_builds_for_macos(tmp_path):
    """It has never run there, but it must not rot."""
    zig = Compiler((compiler_named("zig").command[0], "cc", "-target", "aarch64-macos"))
    core.link(zig, tmp_path / "lib.dylib", registry_text(["neon"]), ["-DLAYOUTC_ON_DEMAND"])
    assert b"__interpose" in Path(tmp_path, "lib.dylib").read_bytes()
