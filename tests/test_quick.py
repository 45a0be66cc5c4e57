"""`pytest --quick` fails a test that reaches for more than Python and a C compiler, even where that is installed."""

import os
import shutil
from unittest import mock

import pytest

from tests.support import harness, llama, needs


@pytest.fixture
def quick(tmp_path):
    installed, path = tmp_path / "installed", tmp_path / "path"
    for folder in (installed, path):
        folder.mkdir()
    for name in ("gcc", "as", "clang-22", "qemu-aarch64", "llvm-mca-22", "aarch64-linux-gnu-gcc", "llama-bench"):
        (installed / name).touch(0o755)
    with mock.patch.dict(os.environ, PATH=str(installed)):
        needs.withhold(path)
        yield [program.name for program in sorted(installed.iterdir()) if shutil.which(program.name)]


def test_only_the_hosts_tools_stay_on_the_path(quick):
    assert quick == ["as", "gcc"]


@pytest.mark.parametrize(
    ("marker", "reach"),
    [
        ("qemu", lambda: harness.emulator("cortex-a72")),
        ("llama", lambda: llama.build_dir("conda")),  # which the full run may skip
        ("models", lambda: llama.model("gpt2")),
        ("toolchains", lambda: harness.llvm("nm")),
    ],
)
def test_the_failure_names_the_marker(quick, marker, reach):
    with pytest.raises(pytest.fail.Exception, match=f"pytest.mark.{marker}"):
        reach()
