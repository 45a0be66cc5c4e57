"""Puts finished outputs under their names, so that the shards of two sets are never there together."""

import threading
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from layoutc.rewriter.output import Output, flush_folder, write_errors


class Changeover:
    """Holds outputs back until `held_back` are finished, and removes the `old` shards before it publishes any."""

    def __init__(self, old: Sequence[Path], held_back: int) -> None:
        self._old = old
        self._missing = held_back
        self._finished: deque[Output] = deque()
        self._cleanups = ExitStack()
        self._lock = threading.Lock()

    def add(self, output: Output, cleanup: ExitStack) -> None:
        """Takes over `cleanup`, which closes the output."""
        with self._lock:
            self._cleanups.push(cleanup.pop_all())
            self._finished.append(output)
            self._missing -= 1
            if self._missing <= 0:
                self._remove_old()
                while self._finished:
                    self._finished.popleft().publish()
                self.close()

    def close(self) -> None:
        """Whatever is not published is gone afterwards."""
        self._cleanups.close()

    def _remove_old(self) -> None:
        if not self._old:
            return
        for output in self._finished:
            output.require_held()
        for path in self._old:
            with write_errors(path):
                path.unlink(missing_ok=True)
        flush_folder(self._old[0].parent)  # so that a power cut cannot bring one back
        self._old = ()
