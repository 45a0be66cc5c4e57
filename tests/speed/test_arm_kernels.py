"""Guards the speed of the Arm kernels with counts and modelled cycles, which are deterministic. Nothing is timed."""

import json

import pytest

from benchmarks import arm, fast, peer_arm, regression_guards
from layoutc.measure.choices import formats
from layoutc.measure.cycles_kernel import GEMM, GEMV
from layoutc.runtime.hardware.costs import core_named
from layoutc.runtime.hardware.defaults import default_layout

pytestmark = [pytest.mark.qemu, pytest.mark.toolchains]

RECORDED = json.loads(regression_guards.TABLE.read_text())
JUDGED = [(target, name) for target, goals in arm.GOALS.items() for name in goals]


@pytest.mark.parametrize("case", regression_guards.CASES)
def test_instruction_counts_do_not_regress(case):
    family = case.split()[0]
    slack = 1.02 if regression_guards.compiler_version(family) == RECORDED[family] else 1.2
    counts = regression_guards.counts(case)
    over = {name: count for name, count in counts.items() if count > RECORDED[case][name] * slack}
    assert not over, f"recorded: {RECORDED[case]}; if it is worth it, run python -m benchmarks.regression_guards"


@pytest.mark.parametrize(("target", "type_name"), JUDGED)
def test_modelled_speed_against_llama_cpp(target, type_name):
    core = arm.CORES[target][0]
    peer = core_named(core).repacked(type_name)
    for entry in arm.entries(type_name, target):
        for work, (must, *_) in entry.goals.items():
            kernel = arm.KERNEL_NAMES[work]
            ours = arm.modelled(entry.layout, target).unit_cycles(work, [core])[core]
            assert getattr(peer, kernel) / ours >= must, f"{entry.label}, {kernel}"


@pytest.mark.parametrize(("target", "type_name"), JUDGED)
def test_gcc_stays_close_to_clang(target, type_name):
    core, layout = arm.CORES[target][0], default_layout(formats()[type_name], target)
    for work in (GEMV, GEMM):
        clang, gcc = (arm.modelled(layout, target, cc).run(work, [core]).cycles[core] for cc in ("clang", "gcc"))
        assert gcc / clang <= arm.GCC_ALLOWANCE, arm.KERNEL_NAMES[work]


@pytest.mark.parametrize("type_name", ["Q4_0", "Q4_K"])
def test_gemm_does_not_stall_an_in_order_core(type_name):
    core, target = "cortex-a55", "neon-dotprod"
    models = (arm.modelled(default_layout(formats()[type_name], target), target, cc) for cc in ("clang", "gcc"))
    clang, gcc = (model.unit_cycles(GEMM, [core])[core] for model in models)
    assert clang <= core_named(core).repacked(type_name).gemm and gcc / clang <= arm.GCC_ALLOWANCE


@pytest.mark.parametrize(("target", "type_name"), JUDGED)
def test_the_cost_table_describes_todays_kernels(target, type_name):
    core, layout = arm.CORES[target][0], default_layout(formats()[type_name], target)
    recorded, model = core_named(core).layout(layout), arm.modelled(layout, target)
    now = [model.unit_cycles(work, [core])[core] for work in (GEMV, GEMM)]
    assert now == pytest.approx([recorded.gemv, recorded.gemm], rel=0.1), "run python -m benchmarks.costs"


@pytest.mark.parametrize(("type_name", "core"), [("Q6_K", "neoverse-n1"), ("Q8_0", "neoverse-n2")])
def test_fast_gemm_is_near_the_peak(type_name, core):
    assert fast.share_of_peak(type_name, core, fast=True) >= fast.FLOOR


def test_scales_that_fit_a_byte_leave_exact_gemm_near_the_peak():
    assert fast.share_of_peak("Q3_K", "neoverse-n1", fast=False) >= fast.FLOOR


@pytest.mark.llama
def test_the_recorded_peer_is_what_its_source_gives():
    cycles = peer_arm.peer_cycles("Q4_K", "neon-dotprod", False, ["neoverse-n1"])["neoverse-n1"]
    recorded = core_named("neoverse-n1").plain("Q4_K")
    assert [cycles.gemv / GEMV.size, cycles.gemm / GEMM.size] == pytest.approx([recorded.gemv, recorded.gemm], rel=0.05)
