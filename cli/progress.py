"""How far a long command has come: a bar on a terminal, lines in a log. It cleans up if it is stopped."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from time import monotonic

import click

Progress = Callable[[int, int], None]
_LOG_SECONDS = 5
_FRAME_SECONDS = 0.1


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
def showing_progress(verb: str) -> Iterator[Progress]:
    shown = progress_bar(verb) if sys.stderr and sys.stderr.isatty() else progress_lines(verb)
    with cleaning_up(), shown as progress:
        yield progress


class _Forecast:
    """Leaves the first hundredth out of the rate: that is headers, and the wait for the repackers to compile."""

    def __init__(self) -> None:
        self._since: tuple[float, int] | None = None

    def time_left(self, now: float, done: int, total: int) -> str | None:
        if self._since is None:
            self._since = (now, done) if 100 * done >= total else None
            return None
        seconds, moved = now - self._since[0], done - self._since[1]
        return f"about {_duration(seconds * (total - done) / moved)} left" if 100 * moved > total else None


@contextmanager
def progress_bar(verb: str) -> Iterator[Progress]:
    """It appears with the first byte, so a dry run or a refusal neither shows it nor waits for its import."""
    forecast, drawn = _Forecast(), -_FRAME_SECONDS

    @cache
    def start() -> Callable[[int, int, str], None]:
        from rich import progress as rich
        from rich.console import Console

        columns = rich.BarColumn(), rich.TaskProgressColumn(), rich.TransferSpeedColumn(), "{task.fields[left]}"
        # Drawn from here, since rich's own refresh needs a thread that the system may not grant.
        bar = rich.Progress(verb, *columns, console=Console(stderr=True), transient=True, auto_refresh=False)
        task = shown.enter_context(bar).add_task(verb, left="")
        return lambda done, total, left: bar.update(task, completed=done, total=total, left=left, refresh=True)

    def update(done: int, total: int) -> None:
        nonlocal drawn
        now = monotonic()
        left = forecast.time_left(now, done, total)
        if now - drawn >= _FRAME_SECONDS or done == total:
            drawn = now
            start()(done, total, left or "")

    with ExitStack() as shown:
        yield update


@contextmanager
def progress_lines(verb: str) -> Iterator[Progress]:
    """A line every few seconds, and one at the end."""
    start = shown = monotonic()
    forecast, started = _Forecast(), False

    def update(done: int, total: int) -> None:
        nonlocal shown, started
        started, now = True, monotonic()
        left = forecast.time_left(now, done, total)
        if done and now - shown > _LOG_SECONDS:
            shown = now
            click.echo(f"{verb}: {100 * done // total}%" + (f", {left}" if left else ""), err=True)

    yield update
    if started:
        click.echo(f"{verb}: done in {_duration(monotonic() - start)}", err=True)


def _duration(seconds: float) -> str:
    return f"{seconds:.{int(seconds < 10)}f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
