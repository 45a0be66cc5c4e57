"""CPU detection, on this host and on emulated or described ones."""

import platform
import subprocess
import sys
from types import SimpleNamespace

import pytest

from layoutc.compiler.targets import TARGET_NAMES, target_named
from layoutc.compiler.targets.target import X86Feature
from layoutc.runtime.bridge.core import core_files, include_flags
from layoutc.runtime.bridge.registry import registry_text
from layoutc.runtime.hardware import cpu
from tests.support.harness import arm_python, compile_c, compiler_named

FEATURES = {feature for name in TARGET_NAMES for feature in target_named(name).needs}


@pytest.fixture
def fresh_detection():
    cpu.host_features.cache_clear()
    yield
    cpu.host_features.cache_clear()


LIST_RUNNABLE = """
int main(void) {
    for (const struct lc_target *target = lc_matmul_targets; target->name; target++) {
        const struct lc_feature *feature = target->features;
        while (feature->name && lc_cpu_has(feature)) feature++;
        if (!feature->name) puts(target->name);
    }
}
"""


def targets_of_the_bridge(*flags):
    source = core_files()["base/cpu.c"].read_text() + registry_text(TARGET_NAMES) + LIST_RUNNABLE
    flags = [*flags, *include_flags()]
    return tuple(subprocess.check_output(compile_c(source, compiler_named("host"), flags, ".exe"), text=True).split())


def test_python_and_the_bridge_find_the_same_targets():
    assert targets_of_the_bridge() == cpu.runnable_targets()
    assert cpu.runnable_targets()[0] == cpu.host_target() and cpu.runnable_targets()[-1] == "portable"


def test_avx512_without_vnni_keeps_its_wide_attention(monkeypatch):
    monkeypatch.setattr(cpu, "host_features", lambda: target_named("avx512-vnni").features - {"avx512vnni"})
    assert cpu.float_target() == cpu.float_target("avx512-vnni") == "avx512"


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize(
    ("core", "targets"),
    [
        ("cortex-a53", "neon portable"),
        ("cortex-a76", "neon-dotprod neon portable"),
        ("max,sve128=on", "neon-i8mm neon-dotprod neon portable"),
    ],
)
def test_emulated_arm_cores(core, targets):
    assert (
        arm_python(core, "from layoutc.runtime.hardware import cpu; print(*cpu.runnable_targets())").strip() == targets
    )


@pytest.mark.toolchains
def test_cpuid_bits_are_the_c_compilers():
    bits = [(each.name.upper(), each.bit) for each in sorted(FEATURES, key=str) if isinstance(each, X86Feature)]
    source = "#include <cpuid.h>\n" + "".join(f'_Static_assert(bit_{name} == 1u << {bit}, "");\n' for name, bit in bits)
    assert bits and compile_c(source, compiler_named("clang", "x86_64"), ["-c"], ".o").exists()


# CPUID's eax, ebx, ecx and edx, by leaf and subleaf, for a CPU with AVX2 and AVX-VNNI but no AVX-512.
WITH_AVX_VNNI = {(1, 0): (0, 0, 0x7FFAFBFF, 0), (7, 0): (2, 0x239C27EB, 0x98C027BC, 0), (7, 1): (0x00400810, 0, 0, 0)}
FAKE_CPUID_H = """
#define bit_OSXSAVE (1 << 27)
#define __get_cpuid(leaf, a, b, c, d) __get_cpuid_count(leaf, 0, a, b, c, d)
static int __get_cpuid_count(unsigned leaf, unsigned subleaf, unsigned *a, unsigned *b, unsigned *c, unsigned *d) {
    *a = *b = *c = *d = 0;
    %s
    return 1;
}
"""


@pytest.mark.skipif("avx2" not in cpu.runnable_targets(), reason="the bridge asks the real system what it saves")
def test_the_bridge_finds_avx_vnni(tmp_path):
    answer = "if (leaf == {} && subleaf == {}) *a = {}, *b = {}, *c = {}, *d = {};"
    answers = "".join(answer.format(*question, *words) for question, words in WITH_AVX_VNNI.items())
    (tmp_path / "cpuid.h").write_text(FAKE_CPUID_H % answers)
    assert targets_of_the_bridge(f"-I{tmp_path}") == ("avx-vnni", "avx2", "portable")


@pytest.mark.parametrize(
    ("seen", "pages", "targets"),
    [
        ("AVX2 FMA3 F16C", True, "avx-vnni avx2 portable"),
        ("AVX2 FMA3 F16C", False, "avx2 portable"),
        ("AVX2 FMA3 F16C AVX512F AVX512BW AVX512VL AVX512VNNI", False, "avx512-vnni avx2 portable"),
        ("", True, "portable"),
    ],
)
def test_python_finds_avx_vnni_if_it_may_have_an_executable_page(monkeypatch, fresh_detection, seen, pages, targets):
    def registers_for(leaf, subleaf):
        return SimpleNamespace(**dict(zip(("eax", "ebx", "ecx", "edx"), WITH_AVX_VNNI[leaf, subleaf], strict=True)))

    def forbidden(*_):
        raise PermissionError

    table = {name: name in seen.split() for name in cpu._seen_by_numpy()}
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(cpu, "_seen_by_numpy", lambda: table)
    if pages:
        monkeypatch.setattr("archspec.vendor.cpuid.cpuid.CPUID", lambda: SimpleNamespace(registers_for=registers_for))
    else:  # a half-made CPUID would complain as it is collected
        monkeypatch.setattr("archspec.vendor.cpuid.cpuid.CPUID", pytest.fail)
        monkeypatch.setattr("mmap.mmap", forbidden)
    assert cpu.runnable_targets() == tuple(targets.split())


@pytest.mark.qemu
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs this Python")
def test_an_emulated_x86_core_is_not_taken_for_the_host():
    script = "from layoutc.runtime.hardware import cpu; print(*cpu.runnable_targets())"
    assert subprocess.check_output(["qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-c", script]) == b"portable\n"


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
