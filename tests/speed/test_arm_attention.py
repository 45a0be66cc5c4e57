"""Guards the speed of attention on Arm with modelled cycles, which are deterministic. Nothing is timed."""

import pytest

from benchmarks import arm_attention
from layoutc.compiler.attention.cache_types import CacheTypes
from layoutc.measure.attention import MODELLED

pytestmark = [pytest.mark.qemu, pytest.mark.toolchains]

F16 = CacheTypes("f16", "f16")


# Prefill is held to the project's floor. For decode, the floor against llama.cpp would be about 25% of the peak.
@pytest.mark.parametrize(("phase", "least"), [("prefill", arm_attention.PREFILL_SHARES[0]), ("decode", 0.36)])
@pytest.mark.parametrize("family", ["clang", "gcc"])
def test_the_share_of_the_peak(family, phase, least):
    cycles = arm_attention.our_cycles(F16, MODELLED[phase], family)
    shares = [MODELLED[phase].multiply_adds / count / arm_attention.PEAK for count in cycles.values()]
    assert least <= min(shares) <= max(shares) < 1


@pytest.mark.parametrize("phase", MODELLED)
def test_a_quantised_cache_is_the_faster(phase):
    floats, blocks = (arm_attention.our_cycles(t, MODELLED[phase], "clang") for t in (F16, CacheTypes("q8_0", "q8_0")))
    assert all(blocks[core] < 0.92 * floats[core] for core in floats)
