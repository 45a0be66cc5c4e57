"""`layoutc explain`: what a layout stores where, and what its kernels do."""

from collections.abc import Iterator, Mapping
from textwrap import indent
from typing import TYPE_CHECKING

import click

from layoutc.compiler.targets import TARGET_NAMES

if TYPE_CHECKING:
    from rich.text import Text

    from layoutc.compiler.generate import Generated
    from layoutc.compiler.model import Layout

_ROW_COLOURS = ("red", "green", "blue", "yellow", "magenta", "cyan", "dark_orange", "medium_purple")
_MANY_ROWS = "*"


@click.command("explain", short_help="Draw a layout's bytes, and show its kernel plan.")
@click.argument("file", metavar="[FILE|FORMAT]", required=False)
@click.option("--attention", metavar="TYPE[/TYPE]", help="Explain attention for a KV cache of this type, not a FILE.")
@click.option("--target", type=click.Choice(TARGET_NAMES), help="Whose plan to show. [default: this CPU's]")
@click.option("--name", help="Explain only the layout of this name.")
@click.option("--ir", is_flag=True, help="Print the whole kernel's IR, and nothing else.")
def command(file: str | None, attention: str | None, target: str | None, name: str | None, ir: bool) -> None:
    """For each multi-row layout in FILE, show its long form, its bytes, its kernel plan and the operation counts.

    A FILE that does not exist is looked up among the built-in layouts. A FORMAT stands for its default layout.

    \b
    Examples:
      layoutc explain q4k_x4.layout --target neon-i8mm
      layoutc explain Q6_K
      layoutc explain mine.layout --name q6k_x8 --ir
      layoutc explain --attention q8_0/f16 --target neon
    """
    from layoutc.runtime.hardware.cpu import float_target, host_target

    if file is not None and attention is None:
        _explain_layouts(file, name, target or host_target(), ir)
    elif attention is not None and file is None and name is None:
        _explain_attention(attention, float_target(target), ir)
    else:
        raise click.UsageError("Give either a FILE, or --attention without FILE and --name.")


def _explain_attention(cache: str, target: str, ir: bool) -> None:
    from layoutc.compiler.attention.cache_types import parse_cache_types
    from layoutc.compiler.attention.describe import plan_text
    from layoutc.compiler.attention.nest import whole_attention
    from layoutc.compiler.attention.plan import plan_for
    from layoutc.compiler.canonical import layout_text
    from layoutc.compiler.ir.printer import Printer

    types = parse_cache_types(cache)
    plan = plan_for(types, target)
    comment = "# " if ir else ""
    click.secho(comment + f"{plan.target.name} attention for {types.key} keys and {types.value} values", bold=True)
    if ir:
        click.echo("\n" + Printer().program(whole_attention(plan)), nl=False)
        return
    sections = {"Keys": layout_text(plan.key), "Values": layout_text(plan.value), "Plan": plan_text(plan)}
    for heading, text in sections.items():
        click.secho(f"\n{heading}", bold=True)
        click.echo(indent(text.rstrip(), "  "))


def _explain_layouts(file: str, name: str | None, target: str, ir: bool) -> None:
    from rich.console import Console

    from layoutc.compiler.canonical import layout_text
    from layoutc.compiler.generate import generate
    from layoutc.measure.choices import layouts_named
    from layoutc.runtime.schedules import schedule_for
    from layoutc.runtime.sources import pick_layout

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    layouts = layouts_named(file, target)
    comment = "# " if ir else ""
    for number, layout in enumerate(layouts if name is None else [pick_layout(layouts, name, file)]):
        generated = generate(layout, target, schedule_for(layout, target))
        console.print(("\n" if number else "") + comment + _summary(layout), style="bold")
        if ir:
            click.echo("\n" + _ir_text(generated), nl=False)
        else:
            sections: dict[str, list[str] | list[Text]] = {
                "Long form": [indent(layout_text(layout).rstrip(), "  ")],
                "Bytes of a tile, each shown as its row": list(_picture(layout)),
                f"Plan for {target}": [indent(generated.plan.rstrip(), "  ")],
                "Operations per 256 multiply-adds": list(_operation_table(generated.operations)),
            }
            if layout.low_bits:
                sections["The high plane alone"] = [indent(_coarse_text(layout, target), "  ")]
            for heading, lines in sections.items():
                console.print(f"\n{heading}", style="bold")
                console.print(*lines, sep="\n")
        for warning in generated.warnings:
            click.echo(f"warning: {warning}", err=True)


def _coarse_text(layout: "Layout", target: str) -> str:
    from layoutc.compiler.generate import generate
    from layoutc.compiler.language.printing import format_text
    from layoutc.compiler.planes import coarse_layout

    coarse = coarse_layout(layout)
    return format_text(coarse.format) + generate(coarse, target).plan


def _ir_text(generated: "Generated") -> str:
    from layoutc.compiler.ir.checker import check
    from layoutc.compiler.ir.printer import Printer

    check(generated.program)
    return Printer().program(generated.program)


def _summary(layout: "Layout") -> str:
    from layoutc.compiler.language.builtin import source_type_id

    format, type_id = layout.format, source_type_id(layout)
    source_type = "which matches no built-in format" if type_id is None else f"GGUF type {type_id}"
    return (
        f"{layout.name}: {layout.rows} rows x {format.block_size} weights in {layout.tile_bytes} bytes, "
        f"packed from {format.name} ({source_type})"
    )


def _picture(layout: "Layout") -> Iterator["Text"]:
    from rich.text import Text

    from layoutc.compiler.picture import LINE_BYTES, draw

    lines = draw(layout)
    labels = {rows: _label(rows) for line in lines for rows in line.rows}
    width = max(map(len, labels.values()))
    planes = dict(zip(layout.planes, ("high", "low"), strict=True)) if layout.low_bits else {}
    for line in lines:
        for plane in (each for each in planes if each.start == line.offset):
            share = f"{len(plane)} bytes of each tile, {len(plane) / layout.tile_bytes:.0%}"
            yield Text(f"  The {planes[plane]} plane, which a matrix stores in one piece: {share}")
        text = Text(f"{line.offset:7} ")
        for column, rows in enumerate((*line.rows, *[()] * (LINE_BYTES - len(line.rows)))):
            text.append(" " if column % 4 else "  ")
            text.append(_label(rows).rjust(width), _ROW_COLOURS[rows[0] % len(_ROW_COLOURS)] if len(rows) == 1 else "")
        yield text.append("   " + "; ".join(line.contents))
    if shared := [rows for rows in labels if len(rows) == 2]:
        yield Text(f"  {labels[shared[0]]} is a byte that those two rows share.")
    if _MANY_ROWS in labels.values():
        yield Text(f"  {_MANY_ROWS} is a byte that more than two rows share.")


def _label(rows: tuple[int, ...]) -> str:
    return _MANY_ROWS if len(rows) > 2 else "+".join(map(str, rows))


def _operation_table(kernels: Mapping[str, Mapping[str, float]]) -> Iterator[str]:
    names = dict.fromkeys(name for counts in kernels.values() for name in counts)
    rows = {name: [counts.get(name, 0) for counts in kernels.values()] for name in names}
    rows["total"] = [sum(counts.values()) for counts in kernels.values()]
    width = max(map(len, rows))
    yield " " * (2 + width) + "".join(f"{kernel:>9}" for kernel in kernels)
    for name, cells in rows.items():
        yield f"  {name:{width}}" + "".join(f"{cell:9.2f}" if cell else f"{'-':>9}" for cell in cells)
