"""What commands say, made safe for a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import click

from layoutc.errors import printable
from layoutc.words import plural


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
