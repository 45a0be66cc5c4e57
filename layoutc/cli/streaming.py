"""What the commands that stream a whole model share: their options, their progress display, and clean exits."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from layoutc.errors import printable

Progress = Callable[[int, int], None]
_LOG_SECONDS = 5

model_argument = click.argument("model", nargs=-1, required=True, metavar="MODEL")
jobs_option = click.option(
    "--jobs", type=click.IntRange(min=1), default=1, metavar="N", help="Work on N shards at a time."
)


def output_options(command: Callable[..., None]) -> Callable[..., None]:
    options = (
        click.option("-o", "--output", metavar="OUT", help="The file, set of shards or folder to write."),
        click.option("--force", is_flag=True, help="Overwrite an existing output."),
        click.option("--replace", is_flag=True, help="Work in place: swap each shard in once it is verified."),
        jobs_option,
        click.option("--shard", type=click.IntRange(min=1), metavar="I", help="Do only shard I, counting from 1."),
    )
    for option in reversed(options):
        command = option(command)
    return command


def check_output_options(options: dict[str, Any]) -> None:
    if options["replace"] and options["output"] is not None:
        raise click.UsageError("--replace keeps the model's own name, so it cannot be used with -o.")


def say(text: str, err: bool = False) -> None:
    click.echo("\n".join(printable(line) for line in text.split("\n")), err=err)


def name_set(paths: tuple[Path, ...]) -> str:
    return printable(str(paths[0])) + (f" and {len(paths) - 1} more shard(s)" if len(paths) > 1 else "")


@contextmanager
def streaming(verb: str) -> Iterator[Progress]:
    """Shows progress, and lets a scheduler's SIGTERM or a closed terminal remove the temporary file, as Ctrl-C does."""
    fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        with _progress_bar(verb) if sys.stderr.isatty() else _progress_lines(verb) as progress:
            yield progress
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def _progress_bar(verb: str) -> Iterator[Progress]:
    from rich import progress as rich
    from rich.console import Console

    columns = (
        rich.BarColumn(),
        rich.DownloadColumn(binary_units=True),
        rich.TransferSpeedColumn(),
        rich.TimeRemainingColumn(),
    )
    with rich.Progress(verb, *columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(verb, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def _progress_lines(verb: str) -> Iterator[Progress]:
    """For logs: a line every few seconds, and one at the end."""
    from layoutc.rewriter.sizes import format_size

    start = shown = time.monotonic()
    latest = (0, 0)

    def show() -> None:
        done, total = latest
        say(f"{verb}: {100 * done // total}% of {format_size(total)} in {time.monotonic() - start:.1f} s", err=True)

    def update(done: int, total: int) -> None:
        nonlocal shown, latest
        latest = (done, total)
        if time.monotonic() - shown > _LOG_SECONDS:
            shown = time.monotonic()
            show()

    yield update
    if latest[1]:
        show()
