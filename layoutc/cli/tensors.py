"""How `rewrite` and `inspect` show tensors and their layouts."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from layoutc.errors import printable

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
    from layoutc.rewriter.sizes import format_size

    rows = [
        (c.tensor.name, c.tensor.type.name, " x ".join(map(str, c.tensor.shape)), format_size(c.tensor.size), _fate(c))
        for c in choices
    ]
    return _table(("tensor", "type", "shape", "size", "layout"), rows, "<<>><")


def summary(choices: Sequence["Choice"]) -> str:
    """A line for each layout and for each reason, the interleaved and the large first."""
    from layoutc.rewriter.sizes import format_size

    groups: defaultdict[tuple[bool, str, str], list[Choice]] = defaultdict(list)
    for choice in choices:
        groups[choice.layout is None, choice.tensor.type.name, _fate(choice)].append(choice)
    rows = []
    for (plain, kind, fate), group in sorted(groups.items(), key=lambda item: (item[0][0], -_size(item[1]))):
        which = f" ({group[0].tensor.name})" if plain and len(group) == 1 else ""
        rows.append((kind, str(len(group)), format_size(_size(group)), fate + which))
    quantized = _size([choice for choice in choices if choice.tensor.type.is_quantized])
    permille = 1000 * _size([choice for choice in choices if choice.layout]) // max(quantized, 1)
    table = _table(("type", "tensors", "size", "layout"), rows, "<>><")
    return f"{table}\n{permille / 10:g}% of the quantised bytes are interleaved."


def _size(choices: Sequence["Choice"]) -> int:
    return sum(choice.tensor.size for choice in choices)


def _fate(choice: "Choice") -> str:
    return choice.layout.name if choice.layout else f"plain: {choice.reason}"


def _table(head: tuple[str, ...], rows: Sequence[tuple[str, ...]], alignments: str) -> str:
    """Plain lines that are never wrapped or cut, for grep."""
    cells = [[printable(cell) for cell in row] for row in (head, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    widths[-1] = 1
    lines = ("  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, alignments, widths, strict=True)) for row in cells)
    return "\n".join(lines)
