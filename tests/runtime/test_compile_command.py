"""`layoutc compile` and `layoutc doctor`."""

import shutil
import subprocess

import pytest

from layoutc.compiler.targets import TARGET_NAMES
from layoutc.errors import LayoutcError
from layoutc.runtime.check import check_kernels
from layoutc.runtime.emulated import EmulatedKernels, find_emulator
from layoutc.runtime.hardware.cpu import host_target, runnable_targets
from layoutc.runtime.hardware.defaults import default_layout
from layoutc.runtime.sources import read_layout
from tests.support import llama

TWO = "layout a = interleave Q8_0 rows 2 chunk 4; layout b of Q8_0 rows 4 { d: [r] d; qs: [k r] q; }"


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_a_builtin_layout_compiles_in_an_empty_folder(cli, tmp_path):
    result = cli("compile", "q4k_x4.layout")
    lines = result.stdout.splitlines()
    assert "warning" not in result.stderr and "It suits neon-i8mm" in result.stdout
    assert files_in(tmp_path / "generated") == sorted(["q4k_x4.h", *(f"{name}/q4k_x4.c" for name in TARGET_NAMES)])
    assert "freely" in (tmp_path / "generated/q4k_x4.h").read_text()
    for target in TARGET_NAMES:
        (line,) = (line for line in lines if f"/{target}/" in line)
        emulated = target.startswith("neon") and target not in runnable_targets() and bool(find_emulator())
        assert ("checked against the reference" if target in runnable_targets() or emulated else "not checked") in line
        assert line.endswith("under qemu") == emulated


@pytest.mark.qemu
def test_the_check_under_qemu_can_fail():
    layout = read_layout("q4k_x4.layout")
    kernels = EmulatedKernels(layout, "neon-i8mm", find_emulator(), fast=True)
    check_kernels(kernels)
    kernels.layout = default_layout(layout.source, "neon", 4)
    with pytest.raises(LayoutcError, match="pack differs"):
        check_kernels(kernels)


def test_a_format_stands_for_each_targets_default(cli, tmp_path):
    cli("compile", "q8_0", "--target", "neon-i8mm", "--target", "neon-dotprod", "--target", "neon", "--no-check")
    sources = [path for path in files_in(tmp_path / "generated") if path.endswith(".c")]
    assert sources == ["neon-dotprod/q8_0_r4c4.c", "neon-i8mm/q8_0_r8c8.c", "neon/q8_0_r8c4.c"]
    assert cli("explain", "Q8_0", "--target", "neon-i8mm").stdout.startswith("q8_0_r8c8")


@pytest.mark.toolchains
def test_the_header_serves_cpp(cli, tmp_path):
    cli("compile", "q4k_x4.layout", "--target", "portable", "--no-check", "-o", ".")
    (tmp_path / "main.cpp").write_text('#include "q4k_x4.h"\nint main() { return q4k_x4_act_size(1, 256) < 256; }')
    for step in ("cc -c portable/q4k_x4.c", "c++ -Wall -Wextra -pedantic -Werror main.cpp q4k_x4.o", "./a.out"):
        subprocess.run(step.split(), cwd=tmp_path, check=True)


def test_several_layouts_for_chosen_targets(cli, tmp_path):
    (tmp_path / "two.layout").write_text(TWO)
    result = cli("compile", "two.layout", "--target", "neon", "--target", "neon", "-o", "new/folder", "--no-check")
    assert files_in(tmp_path / "new/folder") == ["a.h", "b.h", "neon/a.c", "neon/b.c"]
    assert "warning: b on neon" in result.stderr and "warning" not in result.stdout
    assert "against the reference" not in result.stdout


def test_without_a_compiler_it_writes_the_files_and_says_that_they_are_unchecked(cli, tmp_path):
    result = cli("compile", "q4k_x4.layout", "--target", "portable", "-o", ".", env={"CC": "false"})
    assert "not checked: CC does not build" in result.stdout and "against the reference" not in result.stdout
    assert files_in(tmp_path) == ["portable/q4k_x4.c", "q4k_x4.h"]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["q4k_4x.layout"], 1, "q4k_x4.layout"),
        (["bad.layout"], 1, "bad.layout:1:"),
        (["."], 1, "directory"),
        (["q4k_x4.layout", "-o", "bad.layout/inside"], 1, "not a folder"),
        (["q4k_x4.layout", "--target", "sve"], 2, "neon-dotprod"),
    ],
)
def test_bad_input_writes_nothing(cli, tmp_path, arguments, status, cause):
    (tmp_path / "bad.layout").write_text("layout bad of Q8_0 rows 2 { d: [r] d; }")
    result = cli("compile", *arguments, status=status)
    assert cause in result.stderr and not result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["bad.layout"]


def test_a_file_that_cannot_be_written_stops_them_all(cli, tmp_path):
    (tmp_path / "portable").write_text("in the way")
    result = cli("compile", "q4k_x4.layout", "--target", "portable", "-o", ".", "--no-check", status=1)
    assert "portable/q4k_x4.c: cannot be written" in result.stderr
    assert files_in(tmp_path) == ["portable"]


@pytest.mark.llama
def test_doctor_on_a_complete_machine(cli):
    lines = cli("doctor", llama.program("llama-bench")).stdout.splitlines()
    for topic in (host_target(), "cache", "C compiler", "qemu-aarch64", "llvm-mca", "llama-bench"):
        assert any(line.startswith("ok") and topic in line for line in lines), topic


def test_doctor_on_a_bare_machine(cli, tmp_path):
    (tmp_path / "file").touch()
    report = cli("doctor", env={"PATH": tmp_path, "CC": "false", "LAYOUTC_CACHE": tmp_path / "file/cache"}).stdout
    for topic in ("cache", "C compiler", "qemu-aarch64", "llvm-mca"):
        assert f"no  {topic}" in report
    assert "rewrite and restore work without" in report


def test_doctor_fails_for_a_program_that_is_not_llama_cpp(cli):
    assert "no  llama.cpp" in cli("doctor", shutil.which("true"), status=1).stdout


@pytest.mark.parametrize(
    ("mode", "mark", "words"), [("", "ok", "for every model"), ("off", "no", "not used"), ("1", "no", "set it to")]
)
def test_doctor_knows_the_mode_of_attention(cli, mode, mark, words):
    (line,) = (
        line
        for line in cli("doctor", env={"LAYOUTC_ATTENTION": mode}).stdout.splitlines()
        if line[4:].startswith("attention")
    )
    assert line.startswith(f"{mark}  attention") and words in line
