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
from packaging.version import Version

from tests.release.history import commit, git
from tests.support import llama
from tests.support.bridge import assert_says, run
from tests.support.folders import ROOT
from tests.support.gguf_files import write_gguf

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDERS = PROJECT["tool"]["setuptools"]["package-dir"]  # by the name that each is installed under


@pytest.fixture
def source(tmp_path):
    """A copy, since a build leaves files behind. It has the other top-level packages, which must stay out."""
    folder = tmp_path / "source"
    for name in (*FOLDERS.values(), "benchmarks", "scripts", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "_version.py"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore", ".gitattributes", ".git_archival.txt"):
        shutil.copy(ROOT / name, folder)
    git(folder, "init")
    commit(folder)
    return folder


def build_wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", bridged=False, cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    return wheel


def environment(folder):
    """Gives the new environment's bin folder. It borrows our dependencies, so that nothing is downloaded."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


def install(programs, *what):
    pip = (sys.executable, "-m", "pip", "--python", programs / "python")
    run(*pip, "install", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", *what, bridged=False)


@pytest.mark.llama
def test_the_wheel_holds_the_package_alone_and_works_in_an_empty_folder(tmp_path, source):
    package = {
        f"{name.replace('.', '/')}/{path.relative_to(source / folder)}"
        for name, folder in FOLDERS.items()
        for path in (source / folder).rglob("*")
        if path.is_file()
    } | {"layoutc/_version.py"}
    wheel = build_wheel(source)
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == package
        assert any(name.endswith(".dist-info/licenses/LICENSE") for name in archive.namelist())

    programs, empty = environment(tmp_path / "venv"), tmp_path / "empty"
    install(programs, wheel)
    empty.mkdir()

    def user(program, *args):
        env = {"LAYOUTC_CACHE": tmp_path / "cache", "PYTHONPATH": ""}
        return run(programs / program, *args, bridged=False, cwd=empty, env=env)

    assert Path(user("python", "-c", "import layoutc; print(layoutc.__file__)").stdout).is_relative_to(tmp_path)
    assert f"+g{git(source, 'rev-parse', 'HEAD')[:7]}" in user("layoutc", "--version").stdout
    compiled = user("layoutc", "compile", "q4k_x4.layout", "--target", "portable")
    assert "checked against the reference" in compiled.stdout
    user("python", "-m", "layoutc.rewriter.sample", "sample.gguf")
    assert "tokens/s" in user("layoutc", "rewrite", "sample.gguf", "--device", "rpi5").stdout
    work = ("-m", "sample.layoutc.gguf", "-p", "8", "-n", "2", "-r", "1", "-t", "1")
    result = user("layoutc", "run", "--", llama.program("llama-bench"), *work)
    assert_says(result, "using", "kernels")
    assert "tg2" in result.stdout


@pytest.mark.slow
def test_each_commit_upgrades_from_a_git_url_and_keeps_what_is_on_disk(tmp_path, source):
    programs, model, seen = environment(tmp_path / "venv"), write_gguf(tmp_path / "m.gguf"), []
    keys = "from layoutc.runtime.cache import *; print(generator_version(), package_version())"

    def user(*args):
        return run(programs / "python", *args, bridged=False, cwd=tmp_path, env={"PYTHONPATH": ""}).stdout

    for number in range(2):
        head = commit(source)
        install(programs, "-U", f"git+{source.as_uri()}")
        version = Version(user("-m", "layoutc", "--version").split()[-1])
        assert version.local == f"g{head[:9]}" and f"layoutc {version}," in user("-m", "layoutc", "doctor")
        user("-m", "layoutc", "rewrite", model, "-o", f"{number}.gguf", "--device", "rpi5")
        seen.append((Version(version.public), user("-c", keys), (tmp_path / f"{number}.gguf").read_bytes()))
    (older, *made_by_older), (newer, *made_by_newer) = seen
    assert Version("0.1.0") < older < newer and made_by_older == made_by_newer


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
