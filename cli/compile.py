"""`layoutc compile`: C kernels from a layout file."""

from pathlib import Path

import click

from layoutc.compiler.targets import TARGET_NAMES
from layoutc.errors import printable


@click.command("compile", short_help="Generate C kernels from a layout file, and check them.")
@click.argument("file", type=click.Path(path_type=Path, readable=False))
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
def command(file: Path, targets: tuple[str, ...], folder: Path, no_check: bool, fast: bool) -> None:
    """Write DIR/NAME.h and DIR/TARGET/NAME.c for each multi-row layout NAME in FILE.

    Each target that this CPU can run is first built and checked against the numpy reference. A FILE that does not
    exist is looked up among the built-in layouts.

    \b
    Examples:
      layoutc compile q4k_x4.layout
      layoutc compile mine.layout --target neon-i8mm --target avx2 -o src/kernels
    """
    from layoutc.runtime.export import compile_layout, require_folder, write_files
    from layoutc.runtime.sources import read_layouts

    layouts = read_layouts(file)
    require_folder(folder)
    chosen = tuple(dict.fromkeys(targets)) or TARGET_NAMES
    results = []
    for layout in layouts:
        click.echo(f"Compiling {layout.name} for {', '.join(chosen)}", err=True)
        results.append(compile_layout(layout, chosen, check=not no_check, fast=fast))
    write_files(folder, [each for outcomes in results for each in outcomes])

    for layout, outcomes in zip(layouts, results, strict=True):
        click.echo(f"{layout.name}: {layout.format.name}, {layout.rows} rows, {layout.tile_bytes} bytes a tile")
        click.echo(f"  {printable(str(folder / outcomes[0].header_path))}")
        paths = [printable(str(folder / outcome.source_path)) for outcome in outcomes]
        for path, outcome in zip(paths, outcomes, strict=True):
            verdict = f"not checked: {outcome.unchecked}" if outcome.unchecked else "checked against the reference"
            click.echo(f"  {path:{max(map(len, paths))}}  {printable(verdict)}")
        for outcome in outcomes:
            for warning in outcome.text.warnings:
                click.echo(f"warning: {warning}", err=True)
    if any(not outcome.unchecked for outcomes in results for outcome in outcomes):
        from layoutc.runtime.check import ALSO_WITH_FAST, WHAT_IS_CHECKED

        click.echo(f"The check: {WHAT_IS_CHECKED}{ALSO_WITH_FAST * fast}.")
