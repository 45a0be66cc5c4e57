from pathlib import Path

import pytest

from layoutc.measure import peaks
from layoutc.measure.peaks import Peaks, host_peaks
from layoutc.runtime.hardware.cpu import runnable_targets
from layoutc.runtime.toolchain import Compiler
from tests.support.harness import compiler_named, llvm


@pytest.fixture(autouse=True)
def small_and_private(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYOUTC_CACHE", str(tmp_path))
    monkeypatch.setattr(peaks, "uncached_bytes", lambda threads: 1 << 20)
    monkeypatch.setattr(peaks, "usable_cpus", lambda: 3)


def test_every_thread_count_and_vector_target_is_measured():
    measured = host_peaks()
    assert list(measured.bandwidth) == [1, 2, 3]
    assert set(measured.dot_peak) == set(runnable_targets()) - {"portable"}
    assert min(measured.ghz, *measured.bandwidth.values()) > 0


def test_bandwidth_needs_no_compiler(monkeypatch):
    monkeypatch.setenv("CC", "false")
    measured = host_peaks()
    assert (measured.threads, measured.ghz, measured.dot_peak) == (3, None, {})
    assert measured.read_bandwidth() > 0


def test_limits_are_measured_once_unless_refreshed(monkeypatch):
    readings = iter([Peaks({1: 5.0}, 2.0, {}), Peaks({1: 7.0}, 2.0, {})])
    monkeypatch.setattr(peaks, "measure", lambda: next(readings))
    seen = [host_peaks(refresh).read_bandwidth() for refresh in (False, False, True, False)]
    assert seen == [5, 5, 7, 7]


def test_bandwidth_is_interpolated_between_thread_counts():
    measured = Peaks({1: 10.0, 2: 18.0, 4: 24.0, 8: 22.0}, None, {})
    assert [measured.read_bandwidth(threads) for threads in (1, 3, 64, None)] == [10, 21, 22, 24]


@pytest.mark.toolchains
def test_the_probes_build_for_32_bit_arm(tmp_path):
    """`report` measures such a board too."""
    zig = Compiler((compiler_named("zig").command[0], "cc", "-target", "arm-linux-gnueabihf", "-mcpu=cortex_a7"))
    zig.run(["-O2", "-c", Path(peaks.__file__).with_suffix(".c"), "-o", tmp_path / "probes.o"])
    assert "probe_read" in llvm("nm", tmp_path / "probes.o")
