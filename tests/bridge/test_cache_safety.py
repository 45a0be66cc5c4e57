"""The bridge with a cache that is shared or damaged, and with no temporary folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from layoutc.runtime.bridge import core
from layoutc.runtime.bridge.launch import bridged_environment
from layoutc.runtime.toolchain import find_compiler
from tests.support.bridge import assert_says, build_simulated_cpu, driver, logits, run
from tests.support.harness import compile_c
from tests.support.obstacles import OBSTACLES, obstruct

LAYOUTC_RUN = (sys.executable, "-m", "layoutc", "run", "--")
PATIENCE = ("timeout", 600)  # a FIFO must not hang the tests
NO_TMPFILE = "#include <errno.h>\nvoid *tmpfile(void) { errno = EROFS; return 0; }\n"


@pytest.fixture
def settings(tmp_path):
    return {"LAYOUTC_KERNELS": tmp_path / "kernels", "LAYOUTC_ATTENTION": "off"}


@pytest.mark.llama
@pytest.mark.parametrize("kind", [*OBSTACLES, "link to a copy", "open to others"])
def test_a_kernel_that_is_no_private_regular_file_is_built_again(tmp_path, sample, settings, kind):
    expected, _ = logits(tmp_path, driver(), sample.rewritten, env=settings)
    kernel = next((tmp_path / "kernels").iterdir())
    if kind == "open to others":
        kernel.chmod(0o757)
    elif kind == "link to a copy":
        kernel.symlink_to(kernel.rename(tmp_path / "copy.so"))
    else:
        obstruct(kernel, kind)
    found, result = logits(tmp_path, *PATIENCE, driver(), sample.rewritten, env=settings)
    assert (found == expected).all() and result.stderr.count("layoutc: compiling") == 1
    assert kernel.is_file() and not kernel.is_symlink()


@pytest.mark.llama
def test_a_fifo_in_place_of_the_kernels_folder_gives_way(tmp_path, sample, settings):
    os.mkfifo(tmp_path / "kernels")
    assert_says(logits(tmp_path, *PATIENCE, driver(), sample.rewritten, env=settings)[1], "using", "kernels")


@pytest.mark.llama
def test_no_umask_opens_a_kernel(tmp_path, sample, settings):
    logits(tmp_path, driver(), sample.rewritten, env=settings, umask=0)
    made = [tmp_path / "kernels", *(tmp_path / "kernels").iterdir()]
    assert [path.stat().st_mode & 0o022 for path in made] == [0] * 4


@pytest.mark.llama
def test_building_needs_no_temporary_folder(tmp_path, sample, settings):
    failing = compile_c(NO_TMPFILE, find_compiler(), ["-shared", "-fPIC"], ".so")
    env = settings | {"LD_PRELOAD": f"{bridged_environment()['LD_PRELOAD']}:{failing}", "TMPDIR": "/dev/null/none"}
    assert_says(logits(tmp_path, driver(), sample.rewritten, env=env)[1], "using", "kernels")


@pytest.mark.llama
def test_a_builder_that_reads_nothing_does_not_kill_the_program(tmp_path, sample, settings):
    env = settings | {"LAYOUTC_PYTHON": shutil.which("false")}
    assert_says(run(driver(), sample.rewritten, tmp_path / "out", env=env, ok=False), "could be built")


@pytest.mark.slow
@pytest.mark.llama
def test_containers_share_a_volume_that_anyone_can_write(tmp_path, sample, cli):
    """Each has a new temporary folder. Those of mode 777 are like Kubernetes' emptyDir."""
    volume, expected = tmp_path / "volume", logits(tmp_path, driver(), sample.rewritten)[0]
    volume.mkdir()
    volume.chmod(0o777)
    show = ("sh", "-c", 'echo "$LD_PRELOAD"; echo "$LAYOUTC_KERNELS"; "$@"', "sh")
    for start, (mode, more) in enumerate([(0o1777, 3), (0o777, 1), (0o1777, 0), (0o777, 0)]):
        temporary = tmp_path / f"tmp{start}"
        temporary.mkdir()
        temporary.chmod(mode)
        env = {"LAYOUTC_CACHE": volume, "TMPDIR": temporary, "LAYOUTC_ATTENTION": "auto" if start else "off"}
        env |= {"XDG_RUNTIME_DIR": temporary, "XDG_CACHE_HOME": temporary}
        found, result = logits(tmp_path, *LAYOUTC_RUN, *show, driver(), sample.rewritten, env=env, bridged=False)
        assert result.stderr.count("layoutc: compiling") == more and (start == 0 or (found == expected).all())
        safe = temporary / f"layoutc-{os.geteuid()}" if mode == 0o1777 else "/proc"
        assert [Path(line).is_relative_to(safe) for line in result.stdout.splitlines()[:2]] == [True, True]
    assert f"other users can change {volume}" in cli("doctor", env=env, status=None).stdout


@pytest.mark.slow
def test_a_detached_program_keeps_the_bridge_of_a_shared_cache(tmp_path, cli):
    """Its LD_PRELOAD must still lead somewhere once `layoutc run` has ended."""
    for name, mode in (("volume", 0o777), ("tmp", 0o777), ("home", 0o700)):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(mode)
    env = {"LAYOUTC_CACHE": tmp_path / "volume", "TMPDIR": tmp_path / "tmp", "XDG_CACHE_HOME": tmp_path / "home"}
    assert Path(cli("run", "--", "printenv", "LD_PRELOAD", env=env | {"XDG_RUNTIME_DIR": ""}).stdout.strip()).is_file()


@pytest.fixture(scope="module")
def calibrate(tmp_path_factory):
    program = tmp_path_factory.mktemp("calibration") / "program"
    build_simulated_cpu(program)

    def simulate(cache, graphs):
        command = [program, "1", str(graphs), "1.2", "0"]
        return set(subprocess.check_output(command, env={"LAYOUTC_CACHE": cache}, text=True, timeout=60).splitlines())

    return simulate


@pytest.mark.parametrize("kind", OBSTACLES)
@pytest.mark.parametrize("whole_folder", [False, True])
def test_a_calibration_that_is_no_regular_file_is_found_again(tmp_path, calibrate, kind, whole_folder):
    best, folder = calibrate(tmp_path, 16), tmp_path / "calibration"
    for path in list(folder.iterdir()):
        obstruct(path, kind)
    if whole_folder:
        shutil.rmtree(folder)
        OBSTACLES[kind](folder)
    assert calibrate(tmp_path, 1) != best
    assert calibrate(tmp_path, 16) == calibrate(tmp_path, 1) == best


@pytest.mark.parametrize(
    "name", ["base/checksum", "entry/files", "registry/on_demand", "autotuner/records", "graph/plan"]
)
def test_the_cache_is_used_with_little_stack(tmp_path, name):
    flags = ["-O2", "-DLAYOUTC_ON_DEMAND", "-fstack-usage", *core.include_flags()]
    find_compiler().run([*flags, "-c", core.FOLDER / f"{name}.c", "-o", tmp_path / "part.o"])
    frames = [line.split("\t") for line in (tmp_path / "part.su").read_text().splitlines()]
    assert frames and [where for where, size, _ in frames if int(size) > 1536] == []
