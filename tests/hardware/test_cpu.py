"""CPU detection, on this host and on emulated or described ones."""

import platform

import pytest

from layoutc.hardware import cpu
from tests.support.harness import arm_python

AVX2 = {"avx2", "fma", "f16c"}
AVX512 = {"avx512f", "avx512bw", "avx512vl", "avx512vnni"}
ALL_BITS = 2**32 - 1


@pytest.fixture
def fresh_detection():
    cpu.host_features.cache_clear()
    yield
    cpu.host_features.cache_clear()


def test_this_host_agrees_with_the_kernel():
    spelling = {"neon": "asimd", "dotprod": "asimddp", "avx512vnni": "avx512_vnni"}
    with open("/proc/cpuinfo") as file:
        flags = file.read().split()
    known = {"neon", "dotprod", "i8mm"} | AVX2 | AVX512
    assert cpu.host_features() == {name for name in known if spelling.get(name, name) in flags}
    assert cpu.runnable_targets()[0] == cpu.host_target() and cpu.runnable_targets()[-1] == "portable"


@pytest.mark.parametrize(
    ("core", "targets"),
    [
        ("cortex-a53", "neon portable"),
        ("cortex-a76", "neon-dotprod neon portable"),
        ("max,sve128=on", "neon-i8mm neon-dotprod neon portable"),
    ],
)
def test_emulated_arm_cores(core, targets):
    assert arm_python(core, "from layoutc.hardware import cpu; print(*cpu.runnable_targets())").strip() == targets


@pytest.mark.parametrize(
    ("highest_leaf", "leaf_1", "saved", "features"),
    [
        (13, ALL_BITS, 0xE7, AVX2 | AVX512),
        (13, ALL_BITS, 0x07, AVX2),
        (13, ALL_BITS, 0x03, set()),
        (13, ALL_BITS ^ 1 << 27, None, set()),  # xgetbv would itself be an illegal instruction
        (6, ALL_BITS, 0xE7, {"fma", "f16c"}),
    ],
)
def test_x86_features_need_the_operating_system_too(highest_leaf, leaf_1, saved, features):
    leaves = {0: (highest_leaf, 0, 0, 0), 1: (0, 0, leaf_1, 0), 7: (0, ALL_BITS, ALL_BITS, 0)}
    assert cpu.x86_features(leaves.__getitem__, lambda: saved + 0) == features


def test_a_system_that_forbids_executable_pages(monkeypatch, fresh_detection):
    def forbid(*_):
        raise PermissionError

    features = cpu.host_features()
    cpu.host_features.cache_clear()
    monkeypatch.setattr(cpu.mmap, "mmap", forbid)
    assert cpu.host_features() == features


def test_an_apple_m1_as_sysctl_describes_it(monkeypatch, fresh_detection):
    answers = {"hw.optional.neon": b"\1\0\0\0", "hw.optional.arm.FEAT_DotProd": b"\1\0\0\0"}
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(cpu, "sysctl", lambda name: answers.get(name, bytes(4)))
    assert cpu.host_target() == "neon-dotprod"
    assert cpu.why_not_runnable("neon-i8mm") == "this CPU lacks i8mm"


def test_a_32_bit_python_on_a_64_bit_kernel_runs_only_portable_code(monkeypatch, fresh_detection):
    monkeypatch.setattr(cpu.sys, "maxsize", 2**31 - 1)
    assert cpu.runnable_targets() == ("portable",)
