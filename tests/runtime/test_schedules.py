import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace

import pytest

from layoutc.runtime import schedules
from layoutc.runtime.building import kernel_text
from layoutc.runtime.hardware.defaults import default_schedule
from layoutc.runtime.sources import read_layout
from tests.support.obstacles import OBSTACLES, obstruct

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


@pytest.mark.parametrize(
    "damage",
    [
        ("}", ""),
        ("1984", '"x"'),
        ("1984", "-1"),
        ("prefetch", "ahead"),
        ("1984", "9" * 30),
        ('"gemm_tokens": ', '"gemm_tokens": 1000'),
        ('"prefetch_level": ', '"prefetch_level": 1'),
        ("1984", "[" * 5000),
    ],
    ids=lambda damage: damage[1][:20],
)
def test_a_damaged_schedule_counts_as_none(layout, damage):
    path = schedules.remember(layout, TARGET, TUNED)
    path.write_text(path.read_text().replace(*damage))
    assert schedules.schedule_for(layout, TARGET) == default_schedule(TARGET)


@pytest.mark.parametrize("kind", OBSTACLES)
@pytest.mark.parametrize("whole_folder", [False, True])
def test_whatever_is_not_a_regular_file_counts_as_none_and_gives_way(layout, kind, whole_folder):
    empty, path = schedules.fingerprint(), schedules.remember(layout, TARGET, TUNED)
    obstruct(path, kind)
    if whole_folder:
        shutil.rmtree(path.parent)
        OBSTACLES[kind](path.parent)
    code = "from layoutc.runtime.schedules import fingerprint; print(fingerprint())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).strip() == empty
    assert schedules.forget() == 0
    schedules.remember(layout, TARGET, TUNED)
    assert schedules.schedule_for(layout, TARGET) == TUNED


def test_a_shared_cache_keeps_each_users_schedules_apart(layout, tmp_path, tmp_path_factory, monkeypatch):
    schedules.remember(layout, TARGET, replace(TUNED, prefetch=64))
    tmp_path.chmod(0o777)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("one container")))
    assert schedules.schedule_for(layout, TARGET) == default_schedule(TARGET)
    schedules.remember(layout, TARGET, TUNED)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("the next")))
    assert schedules.schedule_for(layout, TARGET) == TUNED


@pytest.mark.parametrize("name", ["schedules", "calibration"])
def test_forgetting_removes_nothing_through_a_link(layout, tmp_path, name):
    (tmp_path / "documents").mkdir()
    (tmp_path / "documents/mine.json").touch()
    (tmp_path / name).symlink_to("documents")
    assert schedules.forget() == 0 and (tmp_path / "documents/mine.json").exists()


def test_the_fingerprint_needs_no_numpy():
    code = "import sys; from layoutc.runtime.schedules import fingerprint; fingerprint(); print('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
