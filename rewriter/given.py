"""Matches the layouts of a user's file to GGUF types: by what their formats mean, never by name."""

from collections.abc import Sequence
from dataclasses import replace

from layoutc.compiler.model import Layout
from layoutc.errors import LayoutcError
from layoutc.rewriter.model import PathLike
from layoutc.rewriter.stamp import describe, parse_stored
from layoutc.rewriter.tensors import TYPES, TensorType


def read_given_layouts(paths: Sequence[PathLike]) -> tuple[Layout, ...]:
    from layoutc.runtime.sources import read_layouts

    return tuple(_matched(path, layout) for path in paths for layout in read_layouts(path))


def _matched(path: PathLike, layout: Layout) -> Layout:
    """As a reader of the rewritten file will get it back, so that one that it could not read fails now."""
    from layoutc.compiler.language.builtin import source_type_id

    if layout.low_bits:
        raise LayoutcError(f"{path}: {layout.name} has bit planes, which no file holds. `run --fast-head` makes them.")
    source, known = layout.source or layout, source_type_id(layout)
    type_id = source.type_id if known is None else known
    if type_id not in TYPES:
        raise LayoutcError(
            f"{path}: the format of {layout.name} is none of the GGUF types that layoutc knows, so no tensor can take "
            "it. Check its formula and its one-row layout; one that is not built in needs `type ID` on that layout."
        )
    if known is None and not _reads_as(source, TYPES[type_id]):
        raise LayoutcError(
            f"{path}: {source.name} claims type {type_id}, but does not give the same weights as "
            f"{TYPES[type_id].name}. Check its formula and the order of its bits."
        )
    digest, text = describe(replace(layout, source=replace(source, type_id=type_id), type_id=None))
    return parse_stored(text, digest, TYPES[type_id])


def _reads_as(source: Layout, kind: TensorType) -> bool:
    """For a type that is not built in, and that the gguf package cannot dequantise, only sizes can be checked."""
    import gguf
    import numpy as np

    from layoutc.compiler import reference
    from layoutc.compiler.language.builtin import source_layouts

    if not kind.has_blocks_of(source.format):
        return False
    blocks = reference.random_blocks(source, 32, source.format.block_size, np.random.default_rng(0))
    try:
        with np.errstate(all="ignore"):
            if built_in := source_layouts().get(kind.id):
                theirs = reference.dequantize(built_in, blocks)
            else:
                theirs = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType(kind.id))
    except (NotImplementedError, ValueError):
        return True
    ours = reference.dequantize(source, blocks)
    return bool((np.abs(ours - theirs) <= 1e-5 * np.abs(ours).max(axis=1, keepdims=True)).all())
