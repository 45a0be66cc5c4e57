"""Promises about the C itself: instructions, memory safety, dependencies, symbols."""

import re
import subprocess

import pytest

from layoutc.compiler.language.builtin import builtin_layouts, source_layouts
from layoutc.compiler.schedule import Schedule
from layoutc.compiler.targets import TARGET_NAMES, target_named
from layoutc.runtime.building import C_FLAGS, kernel_object, kernel_text
from layoutc.runtime.hardware.cpu import host_target, runnable_targets
from layoutc.runtime.toolchain import find_compiler
from tests.support.folders import ROOT
from tests.support.harness import QEMU_CPUS, Machine, compile_c, compiler_named, instructions, llvm
from tests.support.kernel_checks import check_layout, check_token_counts, layout_named

X86_TARGETS = [name for name in TARGET_NAMES if target_named(name).architecture == "x86_64"]
REAL_TARGETS = sorted({*runnable_targets(), *QEMU_CPUS})  # which run as their own instructions, not through SIMDe


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize("compiler", ["clang", "gcc"])
@pytest.mark.parametrize(
    ("target", "wanted"), [("neon", set()), ("neon-dotprod", {"sdot"}), ("neon-i8mm", {"sdot", "smmla"})]
)
def test_disassembly_holds_the_targets_dot_instructions_and_no_others(target, wanted, compiler):
    with Machine(layout_named("Q4_K", target), target, compiler) as machine:
        assert instructions(machine.library) & {"sdot", "smmla"} == wanted


@pytest.mark.toolchains
@pytest.mark.parametrize("compiler", ["clang", "gcc", "zig"])
def test_avx_vnni_is_built_in_its_own_encoding(compiler):
    """AVX-512 has the same instruction, in an encoding that these CPUs lack: it starts with the byte 62."""
    kernel = kernel_object(layout_named("Q4_K", "avx-vnni"), "avx-vnni", compiler_named(compiler, "x86_64"), "")
    code = re.findall(r"^ *[0-9a-f]+: (\w\w)[0-9a-f ]*\t(?:\{vex\}\s+)?(\w+)", llvm("objdump", "-d", kernel), re.M)
    assert ("c4", "vpdpbusd") in code
    assert not [name for first_byte, name in code if first_byte == "62" or name == "vpmaddubsw"]


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize("target", REAL_TARGETS)
def test_needs_nothing_but_memory_functions(target):
    """No allocation, no threads, no libm."""
    with Machine(layout_named("Q4_K", target), target) as machine:
        needed = set(re.findall(r"\bU (\w+)", llvm("nm", "--dynamic", machine.library)))
    allowed = {"memcpy", "memset", "memmove", "__stack_chk_fail", "__stack_chk_guard"}
    assert needed <= allowed


@pytest.mark.qemu
@pytest.mark.toolchains
def test_a_core_without_the_instructions_is_noticed():
    """The emulated cores are strict, so passing on them shows that a target keeps to its instruction set."""
    layout = layout_named("Q4_K", "neon-i8mm")
    with Machine(layout, "neon-i8mm", cpu="cortex-a76") as machine, pytest.raises(AssertionError, match="with -4"):
        check_token_counts(machine)


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize(("target", "cpu"), [("neon", "cortex-a53"), ("neon-i8mm", "max,sve128=on")])
def test_phone_cores(target, cpu):
    check_layout(layout_named("Q4_K", target), target, cpu=cpu)


@pytest.mark.toolchains
def test_guard_pages_catch_an_overrun():
    layout = layout_named("Q4_K", "portable")
    with Machine(layout, "portable") as machine, pytest.raises(AssertionError, match="with -11"):
        blank = machine.blank_activations(1, 256)
        machine.call("pack", blank, blank, layout.rows, 256)


@pytest.mark.toolchains
@pytest.mark.parametrize(
    ("target", "format"), [*((name, "Q5_1") for name in REAL_TARGETS), (host_target(), "Q6_K"), ("neon-i8mm", "Q4_K")]
)
def test_under_address_and_undefined_behaviour_sanitizers(target, format):
    check_layout(layout_named(format, target), target, "gcc", sanitize=True)


@pytest.mark.toolchains
@pytest.mark.parametrize("target", X86_TARGETS)
def test_x86_targets_run_through_simde(target):
    check_layout(layout_named("Q4_K", target), target, simde=True)


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize("target", [host_target(), "neon-i8mm"])
def test_zig_builds_for_this_host_and_for_arm(target):
    check_layout(layout_named("Q4_0", target), target, "zig")


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize(
    "schedule",
    [
        Schedule(gemv_vectors=1, gemm_vectors=1, gemm_tokens=1, panel_bytes=1, prefetch=0),
        Schedule(gemv_vectors=3, gemm_vectors=3, gemm_tokens=3, panel_bytes=4096, prefetch=64),
    ],
)
@pytest.mark.parametrize("target", ["avx2", "neon-i8mm"])
def test_a_schedule_changes_only_the_rounding(target, schedule):
    check_layout(layout_named("Q4_1:16:8", target), target, schedule=schedule)


@pytest.mark.toolchains
@pytest.mark.parametrize("target", ["portable", "neon-i8mm"])
def test_stack_frames_are_bounded(target):
    """A thread's stack is 128 KiB under musl."""
    table = target_named(target)
    flags = [*C_FLAGS, "-O1", *table.flags, "-c", "-Werror=stack-usage=65536"]
    source = kernel_text(layout_named("Q6_K", target), target).source
    assert compile_c(source, compiler_named("gcc", table.architecture), flags, ".o").stat().st_size


@pytest.mark.toolchains
@pytest.mark.parametrize(("target", "format"), [("portable", "IQ1_M"), ("avx512-vnni", "IQ1_M"), ("neon-i8mm", "Q6_K")])
def test_a_caller_that_brings_scratch_needs_little_stack(tmp_path, target, format):
    """OMP_STACKSIZE may leave a compute thread 32 KiB, which the program and libc use too."""
    table, source = target_named(target), tmp_path / "kernel.c"
    source.write_text(kernel_text(layout_named(format, target), target, fast=True).source)
    flags = [*C_FLAGS, *table.flags, "-c", "-fstack-usage"]
    compiler_named("clang", table.architecture).run([*flags, source, "-o", tmp_path / "kernel.o"])
    frames = dict(line.split()[:2] for line in (tmp_path / "kernel.su").read_text().splitlines())
    assert max(int(size) for name, size in frames.items() if not name.endswith("_on_stack")) < 12 * 1024


@pytest.mark.toolchains
def test_prefixes_let_targets_link_together(tmp_path):
    layout, compiler = layout_named("Q8_0:4:4", "portable"), find_compiler()
    targets = {f"t{number}_": target for number, target in enumerate(runnable_targets())}
    (tmp_path / "kernel.h").write_text(kernel_text(layout, "portable").header)
    objects, calls = [], ""
    for prefix, target in targets.items():
        kernel = kernel_object(layout, target, compiler, prefix)
        exported = llvm("nm", "--extern-only", "--defined-only", "--just-symbol-name", kernel).split()
        names = ("act_size", "kernel", "matmul", "pack", "quantize", "unpack")
        assert exported == [f"{prefix}{layout.name}_{name}" for name in names]
        user = tmp_path / f"{prefix}.c"
        user.write_text(
            f'#define LAYOUTC_PREFIX {prefix}\n#include "kernel.h"\n'
            f"int {prefix}works(void) {{ return {prefix}{layout.name}_act_size(1, 32) >= 32; }}\n"
        )
        objects += [kernel, user]
        calls += f"int {prefix}works(void); working += {prefix}works();\n"
    (tmp_path / "main.c").write_text(f"int main(void) {{ int working = 0;\n{calls}return working; }}\n")
    compiler.run(["-Werror", tmp_path / "main.c", *objects, "-o", tmp_path / "main"])
    assert subprocess.run(tmp_path / "main").returncode == len(targets)


def test_the_compiler_and_the_runtime_name_no_format_or_layout():
    sources = source_layouts().values()
    names = {*builtin_layouts(), *(each.name for each in sources), *(each.format.name for each in sources)}
    pattern = re.compile("|".join(map(re.escape, names)), re.IGNORECASE)
    folders = (ROOT / "compiler", ROOT / "runtime", ROOT / "measure")
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    tables = {ROOT / "runtime/hardware" / name for name in ("costs.json", "defaults.toml")}  # data about each format
    files = [path for path in files if path not in tables]
    assert len(files) > 20 and pattern.search("a Q4_K block")
    assert {path.name: found for path in files if (found := pattern.findall(path.name + path.read_text()))} == {}
