"""What the commands that stream a whole model share: their options, their progress display, and clean exits."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import click

from layoutc.cli.progress import Progress, progress_bar, progress_lines
from layoutc.errors import printable
from layoutc.words import plural

model_argument = click.argument("model", nargs=-1, required=True, metavar="MODEL")
jobs_option = click.option(
    "--jobs", type=click.IntRange(min=1), default=1, metavar="N", help="Work on up to N shards at a time."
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


def note(text: str) -> None:
    say(f"layoutc: {text}", err=True)


def name_set(paths: tuple[Path, ...]) -> str:
    return printable(str(paths[0])) + (f" and {plural(len(paths) - 1, 'more shard')}" if len(paths) > 1 else "")


@contextmanager
def announcing_measurement() -> Iterator[None]:
    """Explains the wait, if this host's figures are not in the cache."""
    import logging

    @cache
    def announce() -> None:
        say("Measuring this host's memory and cores. It takes a few seconds, and is done once.", err=True)

    logger = logging.getLogger("layoutc.measure.results")
    logger.setLevel(logging.INFO)
    logger.addFilter(listener := lambda record: announce() is not None)  # false, so the record goes no further
    try:
        yield
    finally:
        logger.removeFilter(listener)


@contextmanager
def cleaning_up() -> Iterator[None]:
    """Lets a scheduler's SIGTERM or a closed terminal remove temporary files, as Ctrl-C does."""
    fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def streaming(verb: str) -> Iterator[Progress]:
    """Shows progress."""
    shown = progress_bar(verb) if sys.stderr and sys.stderr.isatty() else progress_lines(verb)
    with cleaning_up(), shown as progress:
        yield progress
