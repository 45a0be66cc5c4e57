import subprocess
import sys
from dataclasses import replace

import pytest

from layoutc.hardware.defaults import default_schedule
from layoutc.runtime import schedules
from layoutc.runtime.building import kernel_text
from layoutc.runtime.sources import read_layout

TARGET = "neon-i8mm"
TUNED = replace(default_schedule(TARGET), prefetch=1984)


@pytest.fixture
def layout(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYOUTC_CACHE", str(tmp_path))
    return read_layout("q4k_x4.layout")


def test_a_schedule_is_remembered_for_one_layout_and_target_until_forgotten(layout):
    empty = schedules.fingerprint()
    schedules.remember(layout, TARGET, TUNED)
    assert schedules.schedule_for(replace(layout, name="renamed"), TARGET) == TUNED
    assert schedules.schedule_for(layout, "avx2") == default_schedule("avx2")
    assert schedules.schedule_for(layout.source, TARGET) == default_schedule(TARGET)
    first = schedules.fingerprint()
    schedules.remember(layout, TARGET, replace(TUNED, prefetch=0))
    assert len({empty, first, schedules.fingerprint()}) == 3
    assert schedules.forget() == 1
    assert (schedules.fingerprint(), schedules.schedule_for(layout, TARGET)) == (empty, default_schedule(TARGET))


def test_builds_use_the_remembered_schedule(layout):
    before = kernel_text(layout, TARGET).source
    schedules.remember(layout, TARGET, TUNED)
    assert before != kernel_text(layout, TARGET).source == kernel_text(layout, TARGET, TUNED).source


@pytest.mark.parametrize("damage", [("}", ""), ("1984", '"x"'), ("1984", "-1"), ("prefetch", "ahead")])
def test_a_damaged_schedule_counts_as_none(layout, damage):
    path = schedules.remember(layout, TARGET, TUNED)
    path.write_text(path.read_text().replace(*damage))
    assert schedules.schedule_for(layout, TARGET) == default_schedule(TARGET)


def test_the_fingerprint_needs_no_numpy():
    code = "import sys; from layoutc.runtime.schedules import fingerprint; fingerprint(); print('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
