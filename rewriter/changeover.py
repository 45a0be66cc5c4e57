"""Puts finished outputs under their names, so that the shards of two sets are never there together."""

import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from layoutc.errors import LayoutcError
from layoutc.rewriter.output import Output, flush_folder
from layoutc.rewriter.partials import free_aside_path


class Changeover:
    """Holds outputs back until `held_back` are finished, and then swaps them for all the `old` shards, or for none."""

    def __init__(self, old: Sequence[Path], held_back: int) -> None:
        self._old = old
        self._held_back = held_back
        self._finished: list[Output] = []
        self._failed = False
        self._cleanups = ExitStack()
        self._lock = threading.Lock()

    @property
    def waiting(self) -> list[Path]:
        """The outputs that are finished, and held back."""
        return [output.path for output in self._finished]

    def add(self, output: Output, cleanup: ExitStack) -> None:
        """Takes over `cleanup`, which closes the output."""
        with self._lock:
            if self._failed:  # the job that met the failure reports it
                return
            self._cleanups.push(cleanup.pop_all())
            self._finished.append(output)
            if len(self._finished) >= self._held_back:
                self.publish()

    def publish(self) -> None:
        """Gives up the old set for what is finished. Later outputs are not held back."""
        outputs, self._finished, self._held_back = self._finished, [], 1
        old, self._old = self._old, ()
        try:
            if old:
                _swap(old, outputs)
            else:
                for output in outputs:
                    output.publish()
        except BaseException:
            self._failed = True
            raise
        self.close()

    def close(self) -> None:
        """Whatever is not published is gone afterwards."""
        self._cleanups.close()


def _swap(old: Sequence[Path], outputs: Sequence[Output]) -> None:
    """Every step can be undone until the new shards have their names."""
    aside = {path: free_aside_path(path) for path in old}
    placed: list[Output] = []
    try:
        for path, hidden in aside.items():
            _set_aside(path, hidden)
        flush_folder(old[0].parent)  # so that a power cut cannot bring one back among the new
        for output in outputs:
            placed.append(output)
            output.publish()
    except BaseException:
        _roll_back(aside, placed)
        raise
    for hidden in aside.values():
        with suppress(OSError):  # the next run clears it
            hidden.unlink()


def _set_aside(path: Path, hidden: Path) -> None:
    try:
        with suppress(FileNotFoundError):
            os.replace(path, hidden)
    except OSError as error:
        raise LayoutcError(
            f"{path}: cannot overwrite it: {error.strerror}. The old set has been left as it was. "
            "Have its owner remove it, or name another output with -o."
        ) from error


def _roll_back(aside: dict[Path, Path], placed: Sequence[Output]) -> None:
    first = next(iter(aside))
    try:
        for output in placed:
            output.withdraw()
        flush_folder(first.parent)
        for path, hidden in aside.items():
            if os.path.lexists(hidden):
                os.replace(hidden, path)
    except OSError as error:
        raise LayoutcError(
            f"{first}: the overwrite failed, and the old set could not be put back: {error.strerror}. "
            "Its missing shards are in that folder as .NAME.HASH.old: rename them before the next run removes them."
        ) from error
    flush_folder(first.parent)
