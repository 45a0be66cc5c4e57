"""Finds the llama.cpp builds and the real models that scripts/ keeps in $LAYOUTC_DEV_CACHE."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from tests.support.folders import DEV_CACHE, ROOT
from tests.support.needs import require

SOURCE = DEV_CACHE / "llama.cpp"
BUILDS = ("native", "conda")  # f5e6915 and b9222, both for this host


def build_dir(build):
    """conda-forge has no builds for some hosts, and the others must be there."""
    require("llama")
    folder = DEV_CACHE / build
    if not (folder / "ready").exists():
        stop = pytest.skip if build in ("conda", "ollama", "whisper") else pytest.fail
        stop(f"the {build} build of llama.cpp is missing: run scripts/setup_llama_cpp.sh {build}")
    return folder


def program(name, build="native"):
    return build_dir(build) / "bin" / name


def compiler():
    """The clang++ that built it."""
    return re.search(r"CMAKE_CXX_COMPILER:\w+=(.*)", (build_dir("native") / "CMakeCache.txt").read_text())[1]


def library_dir(build="native"):
    return build_dir(build) / ("lib" if build == "conda" else "bin")


def include_dirs(build="native"):
    """Where llama.h and ggml.h are."""
    folder = build_dir(build)
    return [folder / "include"] if build == "conda" else [SOURCE / "include", SOURCE / "ggml/include"]


def architectures():
    """A small F32 model with random weights for each that llama.cpp can save, by name."""
    return {path.stem: path for path in sorted((DEV_CACHE / "archs").glob("*.gguf"))}


def model(name, quant="Q4_K_M") -> Path:
    """A real model, made on first use. It is shared between tests: never write to it or beside it."""
    require("models")
    path = DEV_CACHE / "models" / f"{name}-{quant}.gguf"
    if not path.exists():
        build_dir("native")
        with FileLock(DEV_CACHE / "models.lock"):
            subprocess.run([sys.executable, ROOT / "scripts/make_model.py", name, "--quant", quant], check=True)
    return path
