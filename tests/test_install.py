"""The wheel, as a user gets it: built through the source package, and installed away from the checkout."""

import ast
import re
import shutil
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support import llama
from tests.support.bridge import assert_says, run
from tests.support.folders import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDERS = PROJECT["tool"]["setuptools"]["package-dir"]  # by the name that each is installed under


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, since a build leaves files behind. It has the other top-level packages, which must stay out."""
    folder = tmp_path_factory.mktemp("source")
    for name in (*FOLDERS.values(), "benchmarks", "scripts", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def build_wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", bridged=False, cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    return wheel


def install(wheel, folder):
    """Gives the new environment's bin folder. It borrows our dependencies, so that nothing is downloaded."""
    venv.create(folder, symlinks=True)
    pip = (sys.executable, "-m", "pip", "--python", folder / "bin/python")
    run(*pip, "install", "--no-deps", "--no-index", wheel, bridged=False)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


@pytest.mark.llama
def test_the_wheel_holds_the_package_alone_and_works_in_an_empty_folder(tmp_path, source):
    package = {
        f"{name.replace('.', '/')}/{path.relative_to(source / folder)}"
        for name, folder in FOLDERS.items()
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    wheel = build_wheel(source)
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == package
        assert any(name.endswith(".dist-info/licenses/LICENSE") for name in archive.namelist())

    programs, empty = install(wheel, tmp_path / "venv"), tmp_path / "empty"
    empty.mkdir()

    def user(program, *args):
        env = {"LAYOUTC_CACHE": tmp_path / "cache", "PYTHONPATH": ""}
        return run(programs / program, *args, bridged=False, cwd=empty, env=env)

    assert Path(user("python", "-c", "import layoutc; print(layoutc.__file__)").stdout).is_relative_to(tmp_path)
    compiled = user("layoutc", "compile", "q4k_x4.layout", "--target", "portable")
    assert "checked against the reference" in compiled.stdout
    user("python", "-m", "layoutc.rewriter.sample", "sample.gguf")
    assert "tokens/s" in user("layoutc", "rewrite", "sample.gguf", "--device", "rpi5").stdout
    work = ("-m", "sample.layoutc.gguf", "-p", "8", "-n", "2", "-r", "1", "-t", "1")
    result = user("layoutc", "run", "--", llama.program("llama-bench"), *work)
    assert_says(result, "using", "kernels")
    assert "tg2" in result.stdout


def test_the_dependencies_are_what_the_package_imports():
    imported = set()
    for path in (path for folder in FOLDERS.values() for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    declared = PROJECT["project"]["dependencies"]
    assert imported - sys.stdlib_module_names - {"layoutc"} == {re.match(r"\w+", each)[0] for each in declared}
