import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from layoutc.runtime import cache
from layoutc.runtime.cache import cache_dir, cached
from tests.support.obstacles import OBSTACLES, obstruct


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYOUTC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def writing(text):
    return lambda path: path.write_text(text)


def test_builds_once_for_each_key(folder):
    path = cached(["a", 1], ".txt", writing("first"))
    assert path.parent == folder and path.suffix == ".txt"
    assert cached(["a", 1], ".txt", writing("again")).read_text() == "first"
    assert cached(["a1"], ".txt", writing("other")).read_text() == "other"


@pytest.mark.parametrize(
    "damage", [Path.unlink, writing(""), writing("firsT"), lambda path: path.with_suffix(".sum").unlink()]
)
def test_a_damaged_entry_is_rebuilt(damage):
    damage(cached(["key"], ".txt", writing("first")))
    assert cached(["key"], ".txt", writing("second")).read_text() == "second"


@pytest.mark.parametrize("kind", OBSTACLES)
def test_whatever_is_not_a_regular_file_is_damage(kind):
    files = [cached(["key"], ".txt", writing("first")).with_suffix(each) for each in (".txt", ".sum", ".lock")]
    script = "from layoutc.runtime.cache import cached; cached(['key'], '.txt', lambda path: path.write_text('new'))"
    for damaged in (files[:1], files[1:2], files):
        for path in damaged:
            obstruct(path, kind)
        subprocess.run([sys.executable, "-c", script], check=True, timeout=60)  # a FIFO must not hang the tests
        assert all(path.is_file() for path in files) and files[0].read_text() == "new"


def test_a_failed_build_leaves_nothing(folder):
    def fail(path):
        path.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached(["key"], ".txt", fail)
    assert [path for path in folder.iterdir() if path.suffix != ".lock"] == []
    assert cached(["key"], ".txt", writing("whole")).read_text() == "whole"


def test_processes_that_race_build_once_and_all_see_the_whole_file(tmp_path):
    script = """
import time
from layoutc.runtime.cache import cached
def build(path):
    print("built")
    path.write_text("half")
    time.sleep(0.5)
    path.write_text("whole")
print(cached(["key"], ".txt", build).read_text())
"""
    racers = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) for _ in range(4)]
    said = [word for racer in racers for word in racer.communicate()[0].split()]
    assert sorted(said) == ["built", "whole", "whole", "whole", "whole"]


@pytest.mark.parametrize("open_to_others", [False, True])
def test_an_unusable_folder_gives_way_to_a_private_one(folder, tmp_path, monkeypatch, open_to_others):
    folder.write_text("a file is in the way")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    usual = tmp_path / f"layoutc-{os.getuid()}"
    if open_to_others:
        usual.mkdir()
        usual.chmod(0o777)
    assert cached(["key"], ".txt", writing("kept")).read_text() == "kept"
    assert (cache_dir() != usual) == open_to_others
    assert cache_dir().stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("edited", ["scalar/words.py", "kernel.h"])
def test_any_edit_to_the_compiler_changes_the_generator_version(tmp_path, monkeypatch, edited):
    shutil.copytree(cache.folder_of("compiler"), tmp_path / "compiler")
    monkeypatch.setattr(cache, "folder_of", tmp_path.joinpath)
    version = cache.generator_version.__wrapped__
    before = version()
    assert version() == before
    with (tmp_path / "compiler" / edited).open("a") as file:
        file.write("\n")
    assert version() != before
