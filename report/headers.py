"""Finds the header that a name stands for, and gives its tensors the layouts that `rewrite` would."""

import glob
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

from layoutc.compiler.language.builtin import source_layout
from layoutc.compiler.language.diagnostics import suggestion
from layoutc.compiler.model import Layout
from layoutc.errors import LayoutcError, printable
from layoutc.report.presets import preset_named, presets
from layoutc.report.workload import Header
from layoutc.rewriter.identify import is_projector
from layoutc.rewriter.model import Model, Paths, expand, is_tied, open_model
from layoutc.rewriter.plan import MULTIPLIED, Choice, Options, choose
from layoutc.rewriter.roles import role_of
from layoutc.rewriter.tensors import Tensor
from layoutc.runtime.hardware.defaults import multiplies_floats
from layoutc.shard_names import ShardName


def header_named(model: Paths) -> Header:
    """A file, a shard set, or else a preset."""
    names = [os.fspath(name) for name in ([model] if isinstance(model, str | os.PathLike) else model)]
    if len(names) == 1 and not os.path.isfile(name := names[0]):
        if preset := preset_named(name):
            return preset
        if not (os.path.lexists(name) or glob.glob(name)):
            listing = f"; the presets are {', '.join(presets())}"
            raise LayoutcError(f"{name}: no such file or preset{suggestion(name, presets(), listing)}")
    return header_of(open_model(names))


def headers_named(names: Sequence[str]) -> list[Header]:
    """One for each model: the shards of a set count once. A projector among them is passed over."""
    models: dict[str, str] = {}
    for path in expand(names):
        models.setdefault(os.path.realpath(ShardName.set_of(path)[0]), str(path))
    headers = list(map(header_named, models.values()))
    if len({header.name for header in headers}) < len(headers):
        headers = [replace(header, name=name) for header, name in zip(headers, models.values(), strict=True)]
    return [header for header in headers if not is_projector(header.metadata.get)] or headers


def header_of(model: Model) -> Header:
    return Header(model.path.name, model.metadata, model.tensors)


def require_tensors(header: Header) -> None:
    if not header.tensors:
        raise LayoutcError(f"{printable(header.name)}: it holds no tensors, so it has no speed. Name a whole model.")


def planned(header: Header, target: str, layouts: Sequence[Layout] = ()) -> Header:
    """A file that is already rewritten keeps its own layouts, unless others are given or they are another program's."""
    if not layouts and any(tensor.layout and tensor.layout.type_id is None for tensor in header.tensors):
        return _with_floats(header, target)
    choices = choose(header.tensors, header.metadata, Options(target, tuple(layouts)))
    return _with_floats(with_choices(header, choices), target)


def _with_floats(header: Header, target: str) -> Header:
    """Those that stay plain are ours too, in their source layouts."""

    def served(tensor: Tensor) -> Tensor:
        name = tensor.type.name
        is_ours = multiplies_floats(target, name, tensor.rows, tensor.k)
        is_multiplied = role_of(tensor.name, tied) in MULTIPLIED
        return (
            replace(tensor, layout=source_layout(name)) if is_ours and is_multiplied and not tensor.layout else tensor
        )

    tied = is_tied(header.tensors)
    return replace(header, tensors=tuple(map(served, header.tensors)))


def with_choices(header: Header, choices: Iterable[Choice]) -> Header:
    return replace(header, tensors=tuple(replace(choice.tensor, layout=choice.layout) for choice in choices))
