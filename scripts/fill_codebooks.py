#!/usr/bin/env python3
"""Write the codebooks of the built-in formats into their files, with the values that the gguf package decodes by."""

import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from layoutc.compiler.language.printing import table_text
from layoutc.compiler.model import Codebook

FORMATS = Path(__file__).resolve().parents[1] / "grammars/formats"


def rows_of(format_name: str, table: str) -> NDArray[Any]:
    decoder = getattr(gguf.quants, format_name)
    if table == "grid":
        decoder.init_grid()
        rows: NDArray[Any] = decoder.grid[0, 0]
    elif table == "sign":
        negative = np.unpackbits(np.frombuffer(gguf.quants.IQ2_XXS.ksigns, np.uint8), bitorder="little")
        rows = np.where(negative, -1, 1).reshape(-1, 8)
    else:  # a block for each first byte, under a scale of 1. Its weights lie 32 apart.
        blocks = np.zeros((256, decoder.type_size), np.uint8)
        blocks[:, 0], blocks[:, -2:] = np.arange(256), np.ones(1, "<f2").view(np.uint8)
        rows = decoder.dequantize(blocks)[:, :160:32]
    return rows


def filled(path: Path) -> str:
    def table(match: re.Match[str]) -> str:
        rows = rows_of(path.stem, match[1]).astype(int)
        levels, picks = np.unique(rows, return_inverse=True)
        return table_text(match[1], Codebook(tuple(levels.tolist()), rows.shape[1], picks.astype(np.uint8).tobytes()))

    return re.sub(r"table (\w+) of [^;]*", table, path.read_text("utf-8"))


if __name__ == "__main__":
    for file in sorted(FORMATS.glob("*.layout")):
        file.write_text(filled(file), "utf-8")
