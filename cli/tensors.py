"""How `rewrite` and `inspect` show tensors and their layouts."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from layoutc.errors import printable
from layoutc.words import size_text, table

if TYPE_CHECKING:
    from layoutc.rewriter.plan import Choice


def as_json(choices: Sequence["Choice"]) -> list[dict[str, object]]:
    return [
        {
            "name": choice.tensor.name,
            "type": choice.tensor.type.name,
            "shape": list(choice.tensor.shape),
            "bytes": choice.tensor.size,
            "layout": choice.layout.name if choice.layout else None,
            "reason": choice.reason,
        }
        for choice in choices
    ]


def listing(choices: Sequence["Choice"]) -> str:
    """A line for each tensor."""
    rows = [
        (c.tensor.name, c.tensor.type.name, " x ".join(map(str, c.tensor.shape)), size_text(c.tensor.size), _fate(c))
        for c in choices
    ]
    return _table(("tensor", "type", "shape", "size", "layout"), rows, "<<>><")


def summary(choices: Sequence["Choice"]) -> str:
    """A line for each layout and for each reason, the interleaved and the large first."""
    groups: defaultdict[tuple[bool, str, str], list[Choice]] = defaultdict(list)
    for choice in choices:
        groups[choice.layout is None, choice.tensor.type.name, _fate(choice)].append(choice)
    rows = []
    for (plain, kind, fate), group in sorted(groups.items(), key=lambda item: (item[0][0], -_size(item[1]))):
        which = f" ({group[0].tensor.name})" if plain and len(group) == 1 else ""
        rows.append((kind, str(len(group)), size_text(_size(group)), fate + which))
    quantized = [choice for choice in choices if choice.tensor.type.is_quantized]
    counted, which = (quantized, "quantised bytes") if quantized else (choices, "bytes")
    permille = 1000 * _size([choice for choice in counted if choice.layout]) // max(_size(counted), 1)
    lines = _table(("type", "tensors", "size", "layout"), rows, "<>><")
    return f"{lines}\n{permille / 10:g}% of the {which} are interleaved."


def _size(choices: Sequence["Choice"]) -> int:
    return sum(choice.tensor.size for choice in choices)


def _fate(choice: "Choice") -> str:
    return choice.layout.name if choice.layout else f"plain: {choice.reason}"


def _table(head: tuple[str, ...], rows: Sequence[tuple[str, ...]], alignments: str) -> str:
    """Plain lines that are never wrapped or cut, for grep."""
    return "\n".join(table([list(map(printable, row)) for row in (head, *rows)], alignments))
