"""The bridge beyond glibc: really on musl, and with what differs on Android built for this host."""

import subprocess

import pytest

from layoutc.compiler.targets import TARGET_NAMES
from layoutc.runtime.bridge import core
from layoutc.runtime.bridge.launch import bridged_environment
from layoutc.runtime.bridge.registry import registry_text
from layoutc.runtime.hardware.cpu import host_architecture, host_target
from layoutc.runtime.toolchain import Compiler
from tests.support.bridge import assert_close, assert_says, driver, like_termux, linked_driver, logits
from tests.support.harness import STRICT, compiler_named

pytestmark = pytest.mark.toolchains


@pytest.mark.sweep
@pytest.mark.llama
@pytest.mark.models
@pytest.mark.parametrize("fast", [0, 1])
def test_a_library_for_musl_runs(tmp_path, cli, moe, fast):
    """The prompt is long enough for the kernels that need the most scratch. musl gives a thread 128 KiB of stack."""
    cli("bridge", moe.rewritten, "--target", host_target(), "-o", "lib.so", env={"CC": "musl-gcc"})
    settings = {"DRIVER_PROMPT": 200, "LAYOUTC_FAST": fast}
    program, preloaded = driver("musl", Compiler(("musl-gcc",))), settings | {"LD_PRELOAD": tmp_path / "lib.so"}
    ours, result = logits(tmp_path, program, moe.rewritten, env=preloaded, bridged=False)
    assert_says(result, "using", "kernels")
    assert_says(result, "using", "attention")
    assert_close(ours, logits(tmp_path, driver(), moe.rewritten, env=settings)[0])


@pytest.mark.sweep
@pytest.mark.llama
@pytest.mark.models
def test_the_source_links_into_a_static_program_for_musl(tmp_path, cli, moe):
    cli("bridge", moe.rewritten, "--target", host_target(), "--source", "bridge")
    zig = compiler_named("zig").command[0]
    compilers = (f"{zig};{language};-target;{host_architecture()}-linux-musl" for language in ("cc", "c++"))
    unwanted = {"CMAKE_LINK_DEPENDS_USE_LINKER": "OFF", "CMAKE_DISABLE_FIND_PACKAGE_OpenMP": "ON"}
    program, settings = linked_driver(tmp_path, "musl", *compilers, **unwanted), {"DRIVER_PROMPT": 200}
    ours, result = logits(tmp_path, program, moe.rewritten, env=settings, bridged=False)
    assert_says(result, "using", "kernels")
    assert_close(ours, logits(tmp_path, driver(), moe.rewritten, env=settings)[0])


@pytest.mark.parametrize("mode", ["-DLAYOUTC_ON_DEMAND", "-DLAYOUTC_WRAP"])
def test_the_c_builds_for_musl(tmp_path, mode):
    registry = registry_text(TARGET_NAMES)
    core.link(Compiler(("musl-gcc",)), tmp_path / "lib.so", registry, [*STRICT, "-O0", mode])
    needed = subprocess.check_output(["readelf", "-dW", tmp_path / "lib.so"], text=True)
    assert "[libc.so]" in needed


@pytest.mark.llama
def test_without_posix_spawn_kernels_are_still_built_on_demand(tmp_path, sample):
    compiler = like_termux(compiler_named("gcc"), tmp_path)
    registry = registry_text([host_target()])
    core.link(compiler, tmp_path / "lib.so", registry, ["-DLAYOUTC_ON_DEMAND", *core.ANDROID_FLAGS])
    env = bridged_environment({}) | {"LD_PRELOAD": tmp_path / "lib.so", "LAYOUTC_KERNELS": tmp_path / "kernels"}
    ours, _ = logits(tmp_path, driver(), sample.rewritten, env=env, bridged=False)
    assert (ours == logits(tmp_path, driver(), sample.rewritten)[0]).all() and list((tmp_path / "kernels").iterdir())
