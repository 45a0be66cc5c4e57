"""Kernels that this CPU runs, from whichever compiler it has. Unlike their neighbours, these are quick tests."""

import pytest

from layoutc.runtime.hardware.cpu import host_target
from tests.support.kernel_checks import check_layout, layout_named


@pytest.mark.parametrize(
    ("format", "target"),
    [("Q4_K", host_target()), ("Q6_K", host_target()), ("IQ4_NL", host_target()), ("Q4_0", "portable")],
)
def test_a_default_layout_equals_the_reference(format, target):
    assert not check_layout(layout_named(format, target), target, "host").text.warnings
