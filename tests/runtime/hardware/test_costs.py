import pytest

from layoutc.compiler.language import interleave
from layoutc.compiler.targets import TARGET_NAMES
from layoutc.errors import LayoutcError
from layoutc.measure.choices import formats
from layoutc.measure.cycles_kernel import GEMM, GEMV, KernelModel, arm_compiler
from layoutc.runtime.hardware.costs import CORE_NAMES, core_for_target, core_named
from layoutc.runtime.hardware.defaults import default_layout, default_layouts


@pytest.mark.parametrize("name", CORE_NAMES)
def test_the_table_holds_every_format_and_default_layout(name):
    core = core_named(name)
    assert core.method.startswith("modelled" if core.modelled else "timed")
    for layout in default_layouts(core.target):
        ours, plain = core.layout(layout), core.plain(layout.format.name)
        assert not ours.estimated, f"{layout.name}: run python -m benchmarks.costs"
        assert min(ours.gemv, ours.gemm, plain.gemv, plain.gemm) > 0


def test_llama_cpp_repacks_only_some_types_on_some_cores():
    assert core_named("neoverse-n1").repacked("Q4_K").gemm < core_named("neoverse-n1").plain("Q4_K").gemm
    assert core_named("neoverse-n1").repacked("Q5_0") is None
    assert core_named("cortex-a72").repacked("Q4_K") is None


@pytest.mark.qemu
@pytest.mark.toolchains
def test_another_layout_gets_an_estimate_near_its_modelled_cost():
    core, layout = core_named("neoverse-n1"), interleave(formats()["Q4_K"], 4, 16, "other")
    estimate, model = core.layout(layout), KernelModel(layout, core.target, arm_compiler("clang"))
    assert estimate.estimated
    assert estimate.gemv > core.layout(default_layout(layout.source, core.target)).gemv
    modelled = [model.unit_cycles(work, [core.name])[core.name] for work in (GEMV, GEMM)]
    assert [estimate.gemv, estimate.gemm] == pytest.approx(modelled, rel=0.3)


@pytest.mark.parametrize("target", TARGET_NAMES)
def test_every_target_has_a_core(target):
    core = core_for_target(target)
    cost = core.layout(default_layout(formats()["Q8_0"], target))
    assert (core.target, cost.estimated) == (target, target in ("portable", "avx-vnni"))


def test_avx_vnni_is_priced_as_avx2_until_it_is_timed():
    layout = default_layout(formats()["Q4_K"], "avx-vnni")
    ours, timed = (core_for_target(target).layout(layout) for target in ("avx-vnni", "avx2"))
    assert (ours.gemv, ours.gemm) == (timed.gemv, timed.gemm)


def test_an_unknown_core_lists_the_known_ones():
    with pytest.raises(LayoutcError, match="neoverse-n1"):
        core_named("pentium")
