"""Finds which nodes ggml's threads run, and so how often they meet."""

import re
from pathlib import Path

from benchmarks.peer_files import source_dir
from layoutc.runtime.building import compiled
from layoutc.runtime.toolchain import find_compiler


def library() -> Path:
    """To be preloaded after any bridge."""
    source = Path(__file__).with_suffix(".c").read_text()
    flags = ["-shared", f"-I{source_dir() / 'ggml/include'}"]
    return compiled(("listed nodes", source), lambda: source, find_compiler(), flags, ".so")


def graphs_in(output: str) -> list[list[str]]:
    return [line.split() for line in re.findall(r"listed:(.+)", output)]
