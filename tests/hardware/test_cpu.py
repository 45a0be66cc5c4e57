"""CPU detection, on this host and on emulated or described ones."""

import platform
import subprocess

import pytest

from layoutc.bridge.core import KERNEL_HEADER, core_files, registry_text
from layoutc.compiler.targets import TARGET_NAMES, target_named
from layoutc.compiler.targets.target import X86Feature
from layoutc.hardware import cpu
from tests.support.harness import arm_python, compile_c, compiler_named

FEATURES = {feature for name in TARGET_NAMES for feature in target_named(name).needs}


@pytest.fixture
def fresh_detection():
    cpu.host_features.cache_clear()
    yield
    cpu.host_features.cache_clear()


LIST_RUNNABLE = """
int main(void) {
    for (const struct lc_target *target = lc_targets; target->name; target++) {
        const struct lc_feature *feature = target->features;
        while (feature->name && lc_cpu_has(feature)) feature++;
        if (!feature->name) puts(target->name);
    }
}
"""


def test_python_and_the_bridge_find_the_same_targets():
    """On x86 one reads the kernel's list, and the other asks CPUID."""
    detection = next(path for path in core_files() if path.name == "cpu.c")
    source = detection.read_text() + registry_text({name: [] for name in TARGET_NAMES}) + LIST_RUNNABLE
    program = compile_c(source, compiler_named("host"), [f"-I{detection.parent}", f"-I{KERNEL_HEADER.parent}"], ".exe")
    assert tuple(subprocess.check_output(program, text=True).split()) == cpu.runnable_targets()
    assert cpu.runnable_targets()[0] == cpu.host_target() and cpu.runnable_targets()[-1] == "portable"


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
    assert arm_python(core, "from layoutc.hardware import cpu; print(*cpu.runnable_targets())").strip() == targets


@pytest.mark.toolchains
def test_cpuid_bits_are_the_c_compilers():
    bits = [(each.name.upper(), each.bit) for each in sorted(FEATURES, key=str) if isinstance(each, X86Feature)]
    source = "#include <cpuid.h>\n" + "".join(f'_Static_assert(bit_{name} == 1u << {bit}, "");\n' for name, bit in bits)
    assert len(bits) == 8 and compile_c(source, compiler_named("clang", "x86_64"), ["-c"], ".o").exists()


@pytest.mark.parametrize(
    ("flags", "targets"),
    [
        ("avx avx2 fma f16c avx_vnni", "avx-vnni avx2 portable"),
        ("avx2 fma f16c avx512f avx512bw avx512vl avx512_vnni", "avx512-vnni avx2 portable"),
        ("avx2 fma f16c avx512f avx512bw avx512vl", "avx2 portable"),
        ("avx avx2 f16c", "portable"),
    ],
)
def test_x86_cpus_as_linux_describes_them(monkeypatch, fresh_detection, flags, targets):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(cpu, "_x86_flags", flags.split)
    assert cpu.runnable_targets() == tuple(targets.split())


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
