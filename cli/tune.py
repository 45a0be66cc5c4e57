"""`layoutc tune`: the fastest layout and schedule for this machine, or for a modelled Arm core."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from layoutc.cli.measuring import core_option, rounds_option, target_option
from layoutc.cli.messages import say
from layoutc.errors import LayoutcError

if TYPE_CHECKING:
    from layoutc.measure.tune import Candidate, Judge


@click.command("tune", short_help="Search for the fastest layout and schedule.")
@click.argument("name", required=False, metavar="[FILE|FORMAT]")
@core_option
@target_option
@click.option(
    "--keep-layout", is_flag=True, help="Search only the schedule, so that rewritten models stay as they are."
)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path, readable=False),
    metavar="OUT",
    help="The .layout file to write. [default: FORMAT_tuned.layout]",
)
@click.option("--force", is_flag=True, help="Overwrite an existing output.")
@rounds_option
@click.option("--forget", is_flag=True, help="Drop every remembered schedule and calibration, and search nothing.")
def command(
    name: str | None,
    core: str | None,
    target: str | None,
    keep_layout: bool,
    output: Path | None,
    force: bool,
    rounds: int,
    forget: bool,
) -> None:
    """Search rows, chunk and register tile for a format (default: Q4_K).

    The winning layout is written as a .layout file. Its schedule is remembered, and used from then on wherever this
    machine builds that layout for that target.

    \b
    Examples:
      layoutc tune
      layoutc tune Q6_K --keep-layout
      layoutc tune mine.layout --core neoverse-n1 -o pi5.layout
    """
    from layoutc.measure import tune
    from layoutc.measure.choices import layouts_named, target_to_measure
    from layoutc.runtime import schedules

    if forget:
        if name or core or target or output:
            raise click.UsageError("--forget drops every remembered schedule, so it takes no other arguments.")
        return say(f"Forgot {schedules.forget()} schedule(s).")
    if keep_layout and output:
        raise click.UsageError("--keep-layout makes no new layout, so it cannot be used with -o.")
    target = target_to_measure(core, target)
    layout, *others = layouts_named(name or "Q4_K", target)
    if others:
        raise LayoutcError(f"{name}: holds {1 + len(others)} layouts, and tune starts from one; put it in a file alone")
    if not keep_layout:
        output = output or Path(f"{layout.format.name.lower()}_tuned.layout")
        _check_output(output, force)

    judge = _judge(core, target, rounds)
    start = tune.Candidate(layout, schedules.schedule_for(layout, target))
    say(f"Tuning {layout.name} for {target}, {f'modelled on {core}' if core else 'timed here'}", err=True)
    best = tune.search(start, judge, not keep_layout, lambda line: say(f"  {line}", err=True))
    say(_outcome(start, best, judge))
    if output:
        output.write_text(tune.layout_file(best.layout))
        say(f"Wrote {output}. To use it: layoutc rewrite MODEL --layout {shlex.quote(str(output))}")
    schedules.remember(best.layout, target, best.schedule)
    say(
        f"Remembered the schedule of {best.layout.name} on {target}; `layoutc tune --forget` goes back to the defaults."
    )
    say(_as_defaults(best, target))


def _judge(core: str | None, target: str, rounds: int) -> "Judge":
    from layoutc.measure.tune import HostJudge, ModelJudge
    from layoutc.runtime.toolchain import find_compiler

    return ModelJudge(core, target, find_compiler("aarch64")) if core else HostJudge(target, rounds)


def _check_output(output: Path, force: bool) -> None:
    """Before the search, which takes minutes."""
    if output.is_dir():
        raise LayoutcError(f"{output}: is a folder; give -o the name of a .layout file")
    if os.path.lexists(output) and not force:
        raise LayoutcError(f"{output}: exists already; choose another name with -o, or overwrite it with --force")
    if not output.parent.is_dir() or not os.access(output.parent, os.W_OK):
        raise LayoutcError(f"{output}: cannot write in {output.parent}; choose another place with -o")


def _outcome(start: "Candidate", best: "Candidate", judge: "Judge") -> str:
    before, after = judge.compare(start, best)
    if best == start:
        text = f"Nothing beats {start.layout.name} as it is: gemv {before.gemv:.1f}, gemm {before.gemm:.1f}"
    else:
        changes = f"gemv {before.gemv:.1f} -> {after.gemv:.1f}, gemm {before.gemm:.1f} -> {after.gemm:.1f}"
        text = f"Best: {best.layout.name}; {changes}"
    return f"{text} ({judge.unit})"


def _as_defaults(best: "Candidate", target: str) -> str:
    from layoutc.measure.tune import shape_of

    lines = ["", f"# To make it a default, give {target}'s record this schedule:", f"# {best.schedule!r}"]
    if shape := shape_of(best.layout):
        lines += ["# and add to runtime/hardware/defaults.toml:", f"[{target}.formats.{best.layout.format.name}]"]
        lines += [f"rows = {shape[0]}", f"chunk = {shape[1]}"]
    return "\n".join(lines)
