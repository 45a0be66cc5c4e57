"""The cycle model, on code whose count and latency are known."""

import pytest

from layoutc.errors import LayoutcError
from layoutc.measure import cycles
from layoutc.measure.cycles_kernel import arm_compiler, link

pytestmark = [pytest.mark.qemu, pytest.mark.toolchains]

CHAIN = r"""
#include "cycles.h"
int main(int argc, char **argv) {
    long steps = atol(argv[1]);
    if (steps < 0) return 3;
    if (!steps) return 0;
    trace_mark();
    __asm__ volatile("1: fmul v0.4s, v0.4s, v0.4s\n subs %0, %0, 1\n b.ne 1b" : "+r"(steps) : : "v0", "cc");
    trace_mark();
}
"""


@pytest.fixture(params=["clang", "gcc"])
def chain(request, tmp_path, monkeypatch):
    compiler = arm_compiler(request.param)
    monkeypatch.setenv("LAYOUTC_CACHE", str(tmp_path / "cache"))
    (tmp_path / "chain.c").write_text(CHAIN)
    return link(compiler, tmp_path / "chain.c", [], ["-O2"])


def test_counts_are_exact_and_cycles_follow_each_cores_latency(chain):
    cores = ["neoverse-n1", "cortex-a72"]
    short, long = (cycles.model(chain, [steps], cores) for steps in ("100", "300"))
    assert (short.mix["fmul"], long.mix["fmul"]) == (100, 300)
    assert long.instructions - short.instructions == 600
    assert short.instructions < 310
    assert [long.cycles[core] - short.cycles[core] for core in cores] == [200 * 3, 200 * 5]


def test_a_result_is_modelled_once(chain, monkeypatch):
    first = cycles.model(chain, ["10"], ["neoverse-n2"])
    monkeypatch.setattr(cycles, "_output", lambda *_, **__: pytest.fail("ran a tool again"))
    assert cycles.model(chain, ["10"], ["neoverse-n2"]) == first


@pytest.mark.parametrize(
    ("steps", "core", "said"),
    [("-1", "neoverse-n1", "exit status 3"), ("0", "neoverse-n1", "trace_mark"), ("5", "neoverse-x9", "neoverse-x9")],
)
def test_failures_give_no_figure(chain, steps, core, said):
    with pytest.raises(LayoutcError, match=said):
        cycles.model(chain, [steps], [core])


@pytest.mark.parametrize(
    ("lines", "cycles_each"),
    [
        (["add x1, x0, #1", "add x2, x0, #1", "add v1.4s, v0.4s, v0.4s", "add v2.4s, v0.4s, v0.4s"], 1),
        (["add x1, x0, #1", "add x2, x0, #1", "ldr q1, [x0, #0x10]", "ldr q2, [x0]"], 1),
        (["scvtf v1.4s, v0.4s"], 2),
        (["scvtf v1.4s, v0.4s, #0x4"], 2),
    ],
)
def test_the_n1_follows_arms_guide_where_llvm_does_not(lines, cycles_each):
    short, long = (cycles._schedule(lines * count, "neoverse-n1") for count in (100, 300))
    assert long - short == 200 * cycles_each
