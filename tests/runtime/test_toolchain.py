import importlib.util
import os
import shlex
from pathlib import Path

import pytest

from layoutc.runtime.hardware.cpu import host_architecture
from layoutc.runtime.toolchain import CompileError, Compiler, NoCompilerError, find_compiler, find_program
from tests.support.harness import compiler_named


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Puts nothing on the PATH but the compilers that a test makes, each of which is really gcc."""
    real = f'PATH={shlex.quote(os.environ["PATH"])} exec {compiler_named("host")} "$@"'
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("LAYOUTC_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)

    def make(*names, body=real):
        for name in names:
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)

    return make


def found():
    return Path(find_compiler().command[0]).name


def test_the_newest_working_clang_comes_before_gcc(programs):
    programs("cc")
    assert found() == "cc"
    programs("gcc")
    assert found() == "gcc"
    programs("clang-9", "clang-21", "clang-format-30")
    programs("clang-23", body="exit 1")
    assert found() == "clang-21"


def test_a_compiler_that_writes_nothing_is_passed_over(programs):
    programs("clang", body="exit 0")
    programs("gcc")
    assert found() == "gcc"


def test_cc_may_have_spaces_and_arguments(programs, monkeypatch):
    programs("clang", "my cc")
    monkeypatch.setenv("CC", "'my cc' -DANSWER=42")
    assert "#define ANSWER 42" in find_compiler().run(["-E", "-dM", "-xc", os.devnull])


@pytest.mark.parametrize("value", ["missing", "broken", "'unclosed"])
def test_a_cc_that_does_not_work_is_reported_and_not_replaced(programs, monkeypatch, value):
    programs("gcc")
    programs("broken", body="exit 3")
    monkeypatch.setenv("CC", value)
    with pytest.raises(NoCompilerError, match=r"CC.*unset"):
        find_compiler()


def test_no_compiler_names_the_ways_out(programs):
    with pytest.raises(NoCompilerError, match=r"clang or gcc.*CC.*\[zig\]"):
        find_compiler()


def test_a_native_cc_is_not_used_for_the_other_architecture(programs, monkeypatch):
    programs("gcc")
    monkeypatch.setenv("CC", "gcc")
    with pytest.raises(NoCompilerError, match=r"gcc-(aarch64|x86-64)-linux-gnu"):
        find_compiler("aarch64" if host_architecture() == "x86_64" else "x86_64")


def test_identity_changes_with_an_upgrade(programs):
    programs("gcc")
    compiler = find_compiler()
    before = compiler.identity
    programs("gcc", body="newer")
    assert compiler.identity != before


def test_a_failure_quotes_the_compiler(tmp_path):
    (tmp_path / "bad.c").write_text("#error the cause\n")
    with pytest.raises(CompileError, match="the cause"):
        find_compiler().run(["-fsyntax-only", tmp_path / "bad.c"])


def test_versioned_tools(programs):
    assert find_program("llvm-mca") is None
    programs("llvm-mca", "llvm-mca-9", "llvm-mca-19")
    assert Path(find_program("llvm-mca")).name == "llvm-mca-19"


@pytest.mark.toolchains
def test_zig_needs_no_home_and_writes_no_debugging_information(tmp_path, monkeypatch):
    zig, source = compiler_named("zig"), tmp_path / "one.c"
    source.write_text("int one(void) { return 1; }")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(source / "home"))
    zig.run(["-O2", "-c", source, "-o", tmp_path / "one.o"])
    assert b".debug_info" not in (tmp_path / "one.o").read_bytes()


@pytest.mark.parametrize("body", ["kill -9 $$", "echo 'cc1: out of memory allocating 392328 bytes' >&2; exit 1"])
def test_a_compiler_without_memory_is_not_called_too_old(programs, tmp_path, body):
    programs("gcc", body=body)
    with pytest.raises(CompileError, match="raise the limit") as caught:
        Compiler((str(tmp_path / "gcc"),)).run([])
    assert "gcc 12" not in str(caught.value)
