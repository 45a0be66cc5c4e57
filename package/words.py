"""Figures and tables as the commands print them: to no more digits than they deserve."""

from collections.abc import Sequence


def rate_text(tps: float) -> str:
    if tps < 0.095:
        return f"{tps:.2g}"
    return f"{tps:.2f}" if tps < 0.995 else f"{tps:.1f}" if tps < 99.95 else f"{tps:,.0f}"


def size_text(size: float) -> str:
    if size < 1e3:
        return f"{size:.0f} B"
    if size >= 1e8:
        return f"{size / 1e9:,.{2 if size < 1e10 else 1 if size < 1e11 else 0}f} GB"
    return f"{size / 1e6:.{0 if size >= 1e7 else 1}f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB"


def count_text(count: float) -> str:
    scale, suffix = next((unit for unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if count >= unit[0]), (1, ""))
    return f"{count / scale:,.{2 if count < 10 * scale else 1}f}{suffix}" if count else "0"


def duration_text(seconds: float) -> str:
    if seconds < 99.5:
        return f"{seconds:.{1 if seconds < 9.95 else 0}f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5997 else f"{seconds / 3600:,.1f} h"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(rows: Sequence[Sequence[str]], align: str) -> list[str]:
    """`align` has a < or a > for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = ((f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)) for row in rows)
    return ["  ".join(row).rstrip() for row in cells]
