"""Which tensor gets which layout, and why the others stay plain."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from math import prod

from layoutc.compiler.attention.cache_types import PIECE
from layoutc.compiler.model import Layout
from layoutc.errors import LayoutcError
from layoutc.grammars import builtin_texts, source_texts
from layoutc.rewriter import limits
from layoutc.rewriter.foreign import IK_LLAMA_ROWS, IK_LLAMA_TYPES, foreign_layout
from layoutc.rewriter.identify import is_projector
from layoutc.rewriter.model import Model, distinct, is_tied
from layoutc.rewriter.roles import Role, role_of
from layoutc.rewriter.tensors import Tensor
from layoutc.rewriter.values import Value
from layoutc.runtime.hardware import defaults

_FEWEST_ROWS = 4
MULTIPLIED = (Role.MATMUL, Role.EXPERTS, Role.PER_HEAD)
UNLESS_INCLUDED = {
    Role.LOOKUP: "a table that is only looked up, never multiplied",
    Role.DOUBTFUL: "an MLA weight, which some versions of llama.cpp take views of",
    Role.UNKNOWN: "not a known matmul weight",
}


@dataclass(frozen=True)
class Options:
    target: str
    layouts: tuple[Layout, ...] = ()  # in place of the target's defaults for their types; the first that fits wins
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    for_ik_llama: bool = False

    def includes(self, name: str) -> bool:
        return not self.include or any(re.search(pattern, name) for pattern in self.include)


@dataclass(frozen=True)
class Choice:
    tensor: Tensor
    layout: Layout | None
    reason: str | None  # why it stays plain


@dataclass(frozen=True)
class Plan:
    model: Model
    options: Options
    choices: tuple[Choice, ...]  # in the order of model.tensors

    @property
    def target(self) -> str:
        return self.options.target

    @property
    def layouts(self) -> tuple[Layout, ...]:
        return distinct(choice.layout for choice in self.choices)


def plan_model(model: Model, options: Options) -> Plan:
    return Plan(model, options, choose(model.tensors, model.metadata, options))


def choose(tensors: Sequence[Tensor], metadata: Mapping[str, Value], options: Options) -> tuple[Choice, ...]:
    """Needs the tensors of the whole set, and no file."""
    for pattern in options.include + options.exclude:
        try:
            re.compile(pattern)
        except re.error as error:
            raise LayoutcError(f"{pattern} is not a regular expression: {error}.") from error
    tied = is_tied(tensors)
    folded = any(key.startswith("prism.hadamard.") for key in metadata)
    in_floats = not (is_projector(metadata.get) or any(tensor.type.is_quantized for tensor in tensors))
    choices = []
    for tensor in tensors:
        role = role_of(tensor.name, tied)
        objection = _objection_to_type(tensor, role, in_floats, options) or _objection(tensor, role, folded, options)
        outcome = objection or _fit(tensor, options)
        choices.append(Choice(tensor, None, outcome) if isinstance(outcome, str) else Choice(tensor, outcome, None))
    return tuple(choices)


def _objection_to_type(tensor: Tensor, role: Role, in_floats: bool, options: Options) -> str | None:
    """What a quantiser has left in floats is often what llama.cpp does more with than multiply, as in projectors."""
    if tensor.type.is_quantized:
        return None
    if tensor.type.name not in builtin_texts("floats") or options.for_ik_llama:
        return f"{tensor.type.name} is not a quantised block format"
    if role not in MULTIPLIED:
        return f"{tensor.type.name} that is not known to be multiplied"
    if not (in_floats or options.include or any(_is_for(layout, tensor) for layout in options.layouts)):
        return f"{tensor.type.name} in a projector or a quantised model is multiplied where it lies"
    if not defaults.are_matrices_of_floats(tensor.type.name, tensor.rows, tensor.k):
        return f"{tensor.type.name} needs {defaults.FEWEST_FLOAT_ROWS} rows, whose length is a multiple of {PIECE}"
    return None


def _is_for(layout: Layout, tensor: Tensor) -> bool:
    return layout.source is not None and layout.source.type_id == tensor.type.id


def _objection(tensor: Tensor, role: Role, folded: bool, options: Options) -> str | None:
    """A reason to leave it plain, whatever layouts there are."""
    if not tensor.size:
        return "it is empty"
    if folded:
        return "the model is Hadamard-folded, and llama.cpp could no longer check its graph"
    if role is Role.VIEWED:
        return "llama.cpp reshapes it or reads parts of it directly"
    if role is Role.BY_OFFSET:
        return "llama.cpp may read it by its place in the file, and would take it for plain"
    if options.for_ik_llama and (role is Role.LOOKUP or tensor.name == "token_embd.weight"):
        return "ik_llama.cpp cannot look up rows of an interleaved table"
    if options.for_ik_llama and role in (Role.DOUBTFUL, Role.PER_HEAD):
        return "ik_llama.cpp takes views of it"
    if any(re.search(pattern, tensor.name) for pattern in options.exclude):
        return "--exclude matches it"
    if not options.includes(tensor.name):
        return "--include does not match it"
    if role in UNLESS_INCLUDED and not options.include:
        return UNLESS_INCLUDED[role]
    if prod(tensor.shape[3 if role in (Role.EXPERTS, Role.PER_HEAD) else 2 :]) > 1:
        return "it has more dimensions than a matmul weight of its name"
    return None


def _fit(tensor: Tensor, options: Options) -> Layout | str:
    layout = _for_ik_llama(tensor) if options.for_ik_llama else _for_target(tensor, options)
    if isinstance(layout, Layout) and tensor.row_bytes * layout.rows > limits.ROW_GROUP_BYTES.most:
        return f"its rows are too long: {layout.rows} of them take over {limits.ROW_GROUP_BYTES.most:,} bytes"
    return layout


def _for_ik_llama(tensor: Tensor) -> Layout | str:
    for layout in map(foreign_layout, IK_LLAMA_TYPES):
        if layout and _is_for(layout, tensor):
            return _ragged(tensor, IK_LLAMA_ROWS) if tensor.rows % IK_LLAMA_ROWS else layout
    return f"--for ik_llama has no layout for {tensor.type.name}"


def _for_target(tensor: Tensor, options: Options) -> Layout | str:
    given = [layout for layout in options.layouts if _is_for(layout, tensor)]
    if not given:
        return _default(tensor, options)
    fitting = (layout for layout in given if tensor.rows % layout.rows == 0)
    with_last_rows = (layout for layout in given if tensor.rows > layout.rows)
    return next(chain(fitting, with_last_rows), None) or _too_few(tensor, min(layout.rows for layout in given))


def _default(tensor: Tensor, options: Options) -> Layout | str:
    """The target's interleave, in a lower tile if that leaves no last rows."""
    from layoutc.compiler.language.builtin import source_layout

    name = tensor.type.name
    if name not in source_texts():
        return f"no built-in layout describes {name}"
    source = source_layout(name)
    if not options.include and (reason := defaults.reason_to_stay_plain(source, options.target)):
        return reason
    layout = defaults.default_layout(source, options.target)
    if tensor.rows < _FEWEST_ROWS:
        return _too_few(tensor, _FEWEST_ROWS)
    dividing = tensor.rows & -tensor.rows
    rows = min(layout.rows, dividing if dividing >= _FEWEST_ROWS else 1 << tensor.rows.bit_length() - 1)
    return layout if rows == layout.rows else defaults.default_layout(source, options.target, rows)


def _too_few(tensor: Tensor, group: int) -> str:
    return f"its rows, {tensor.rows} to a matrix, fill no tile of {group}"


def _ragged(tensor: Tensor, group: int) -> str:
    each = " per expert" if prod(tensor.shape[2:]) > 1 else ""
    return f"its row count{each}, {tensor.rows}, is not a multiple of {group}"
