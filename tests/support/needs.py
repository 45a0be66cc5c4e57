"""What a test may need beyond Python and the host's C compiler, and how `pytest --quick` keeps all that from it."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

NEEDS = ("qemu", "llama", "models", "toolchains")  # markers, described in pyproject.toml
_QUICK = "LAYOUTC_TESTS_QUICK"
_EXTRA_PROGRAMS = re.compile(r"qemu-|llvm-|llama-|zig$|cmake$|ninja$|.*-linux-gnu\w*-(gcc|g\+\+)")


def require(need):
    """Called on the way to each of them, so that a missing marker fails on a machine that has everything, too."""
    if os.environ.get(_QUICK):
        pytest.fail(f"this test is not a quick one: mark it with @pytest.mark.{need}")


def withhold(folder):
    """From here on, in child processes too. `folder` becomes the PATH, with links to all but the extra programs."""
    os.environ[_QUICK] = "1"
    has_gcc = shutil.which("gcc")  # then clang goes too, since it is also a cross compiler
    for directory in os.get_exec_path():
        for program in Path(directory).absolute().glob("*"):
            if not (_EXTRA_PROGRAMS.match(program.name) or (has_gcc and program.name.startswith("clang"))):
                with suppress(FileExistsError):
                    (folder / program.name).symlink_to(program)
    os.environ["PATH"] = str(folder)
