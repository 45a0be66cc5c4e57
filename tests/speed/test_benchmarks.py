"""The benchmarks' own logic. Their timings are never judged."""

import contextlib

import numpy as np
import pytest

from benchmarks import formats, peer_host
from benchmarks.timing import verdict
from layoutc.errors import LayoutcError
from layoutc.measure.timing import Sample, alternate, together
from layoutc.runtime.hardware.cpu import host_target


def test_contenders_take_turns_in_an_order_that_reverses():
    order = []
    samples = alternate({name: lambda name=name: order.append(name) or len(order) for name in "ab"}, rounds=3)
    assert "".join(order) == "abbaab"
    assert samples["a"] == Sample((1, 4, 5))


def test_a_sample_shows_its_median_and_half_its_range():
    assert f"{Sample((9, 10, 13)):.1f}" == "10.0 ±20%"
    assert f"{Sample((9,)):.1f}" == "9.0"


def test_every_job_runs_together():
    ran = set()
    together([lambda n=n: ran.add(n) for n in range(5)], 0.001)
    assert ran == set(range(5))


@pytest.mark.parametrize(("ratio", "text"), [(1.39, "1.39x **missed**"), (1.4, "1.40x met"), (2.1, "2.10x aim met")])
def test_verdicts(ratio, text):
    assert verdict(ratio, (1.4, 2.0)) == (text, "1.4x / 2.0x")


@pytest.mark.llama
def test_the_peers_compute_our_product_and_a_wrong_one_is_not_timed(monkeypatch):
    with contextlib.ExitStack() as stack:
        assert {"plain", "layoutc"} <= set(formats.contenders(stack, "Q4_K", host_target()))
        assert list(peer_host.peers(stack, "Q5_1", host_target())) == ["plain"]
        product = peer_host.Peer.product
        monkeypatch.setattr(peer_host.Peer, "product", lambda *args: np.roll(product(*args), 1, axis=1))
        with pytest.raises(LayoutcError, match="differs"):
            formats.contenders(stack, "Q4_K", host_target())
