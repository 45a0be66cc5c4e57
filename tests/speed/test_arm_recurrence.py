"""Guards the speed of the recurrences on Arm with modelled cycles, which are deterministic. Nothing is timed."""

import pytest

from benchmarks.arm_attention import PEAK
from benchmarks.arm_recurrence import HEADS, PROMPT, our_cycles

pytestmark = [pytest.mark.qemu, pytest.mark.toolchains]


@pytest.mark.parametrize(("name", "multiply_adds"), [("Delta net", 3), ("Mamba-2 scan", 2)])
def test_the_chunked_forms_share_of_the_peak(name, multiply_adds):
    shares = [multiply_adds / cycles / PEAK for cycles in our_cycles(HEADS[name], PROMPT, "clang").values()]
    assert 0.7 <= min(shares) <= max(shares) < 1
