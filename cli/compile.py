"""`layoutc compile`: C kernels from a layout file."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from layoutc.compiler.targets import TARGET_NAMES, target_named
from layoutc.errors import printable

if TYPE_CHECKING:
    from layoutc.compiler.model import Layout
    from layoutc.runtime.export import Outcome


@click.command("compile", short_help="Generate C kernels from a layout file, and check them.")
@click.argument("file", metavar="FILE|FORMAT")
@click.option(
    "--target", "targets", type=click.Choice(TARGET_NAMES), multiple=True, help="May be repeated. [default: all]"
)
@click.option(
    "-o",
    "--output",
    "folder",
    type=click.Path(path_type=Path, readable=False),
    default="generated",
    show_default=True,
    metavar="DIR",
    help="The folder to write into.",
)
@click.option("--no-check", is_flag=True, help="Only write the files: build and run nothing.")
@click.option("--fast", is_flag=True, help="Let a matmul of 32 tokens or more round the weights to int8.")
def command(file: str, targets: tuple[str, ...], folder: Path, no_check: bool, fast: bool) -> None:
    """Write DIR/NAME.h and DIR/TARGET/NAME.c for each multi-row layout NAME in FILE.

    Each target that this CPU or qemu can run is first built and checked against the numpy reference. A FILE that does
    not exist is looked up among the built-in layouts. A FORMAT stands for each target's default layout.

    \b
    Examples:
      layoutc compile q4k_x4.layout
      layoutc compile Q6_K --target neon-dotprod
      layoutc compile mine.layout --target neon-i8mm --target avx2 -o src/kernels
    """
    from layoutc.measure.choices import layouts_named
    from layoutc.runtime.export import compile_layout, require_folder, write_files

    wanted: dict[str, tuple[Layout, list[str]]] = {}
    for target in dict.fromkeys(targets or TARGET_NAMES):
        for layout in layouts_named(file, target):
            wanted.setdefault(layout.name, (layout, []))[1].append(target)
    require_folder(folder)
    results = []
    for layout, chosen in wanted.values():
        click.echo(f"Compiling {layout.name} for {', '.join(chosen)}", err=True)
        results.append(compile_layout(layout, chosen, check=not no_check, fast=fast))
    write_files(folder, [each for outcomes in results for each in outcomes])

    for (layout, _), outcomes in zip(wanted.values(), results, strict=True):
        click.echo(f"{layout.name}: {layout.format.name}, {layout.rows} rows, {layout.tile_bytes} bytes a tile")
        click.echo(f"  {printable(str(folder / outcomes[0].header_path))}")
        paths = [printable(str(folder / outcome.source_path)) for outcome in outcomes]
        for path, outcome in zip(paths, outcomes, strict=True):
            click.echo(f"  {path:{max(map(len, paths))}}  {printable(_verdict(outcome))}")
        _say_what_it_suits(outcomes, asked=bool(targets))
    if any(not outcome.unchecked for outcomes in results for outcome in outcomes):
        from layoutc.runtime.check import ALSO_WITH_FAST, WHAT_IS_CHECKED

        click.echo(f"The check: {WHAT_IS_CHECKED}{ALSO_WITH_FAST if fast else ''}.")


def _verdict(outcome: "Outcome") -> str:
    if outcome.unchecked:
        return f"not checked: {outcome.unchecked}"
    return "checked against the reference" + (", under qemu" if outcome.emulated else "")


def _say_what_it_suits(outcomes: Sequence["Outcome"], asked: bool) -> None:
    """No layout suits every instruction, so a poor match is a warning only where it was asked for, or is everywhere."""
    warnings = [warning for each in outcomes for warning in each.text.warnings]
    suited = [each.target for each in outcomes if target_named(each.target).isa and not each.text.warnings]
    if asked or not suited:
        for warning in warnings:
            click.echo(f"warning: {warning}", err=True)
    elif warnings:
        click.echo(f"  It suits {', '.join(suited)} best. Name another with --target to learn what would suit that.")
