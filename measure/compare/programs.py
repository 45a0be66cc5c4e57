"""Finds the programs of the user's llama.cpp that a comparison runs."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

from layoutc.errors import LayoutcError
from layoutc.measure.bench_llama import ALL_IN_ONE
from layoutc.runtime.bridge.diagnosis import require_rewritten

_BUILD_FOLDERS = (".", "bin", "build/bin", "llama.cpp/build/bin")
_LANDMARKS = ("llama-server", "llama-cli", "llama-completion")  # often linked onto the PATH, without the rest


class Programs(NamedTuple):
    bench: Path
    perplexity: Path | None


def find_programs(place: Path | None) -> Programs:
    """`place` is a folder, or any program in it. Both come from one folder, so that they are of one build."""
    bench = find_program(place, "bench")
    return Programs(bench, _tool(bench.parent, "perplexity"))


def find_program(place: Path | None, name: str) -> Path:
    for folder in _folders(place):
        if program := _tool(folder, name):
            require_rewritten(program)
            return program
    where = f"{place}: llama-{name} is not there" if place else f"llama.cpp's llama-{name} is not on the PATH"
    raise LayoutcError(f"{where}. Give --llama-cpp the folder that holds it, such as llama.cpp/build/bin.")


def _folders(place: Path | None) -> list[Path]:
    if place is None:
        found = [Path(path) for path in map(shutil.which, ("llama-bench", ALL_IN_ONE, *_LANDMARKS)) if path]
        return [folder for path in found for folder in (path.parent, path.resolve().parent)]
    if place.is_dir():
        return [place / each for each in _BUILD_FOLDERS]
    program = Path(shutil.which(place) or place)
    return [program.parent, program.resolve().parent] if program.is_file() else []


def _tool(folder: Path, name: str) -> Path | None:
    paths = (folder.absolute() / each for each in (f"llama-{name}", ALL_IN_ONE))
    return next((path for path in paths if path.is_file() and os.access(path, os.X_OK)), None)
