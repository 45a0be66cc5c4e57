"""Runs shards side by side, with one progress count, and stops them all on an error or an interrupt."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from typing import TypeVar

from layoutc.rewriter.transfer import Advance
from layoutc.runtime.hardware.allowance import usable_cpus
from layoutc.workers import Workers

Progress = Callable[[int, int], None]  # bytes done, and bytes in all; called from worker threads
Job = TypeVar("Job")
Result = TypeVar("Result")


class _Stopped(Exception):
    pass


def jobs_at_once(asked: int) -> int:
    return min(asked, usable_cpus())


class Jobs:
    def __init__(self, count: int, total_bytes: int, progress: Progress | None) -> None:
        self._count = jobs_at_once(count)
        self._total = total_bytes
        self._progress = progress
        self._done = 0
        self._lock = threading.Lock()
        self._stop = threading.Event()

    def map(self, work: Callable[[Job, Advance], Result], jobs: Sequence[Job]) -> list[Result]:
        """Signals reach only the calling thread, so a job on a thread is never interrupted while it cleans up."""

        def run(job: Job) -> Result:
            self._advance(0)
            try:
                return work(job, self._advance)
            except BaseException:
                self._stop.set()
                raise

        with Workers(min(self._count, len(jobs))) as pool:
            try:
                futures = [pool.submit(run, job) for job in jobs]
                wait(futures, return_when=FIRST_EXCEPTION)
            except BaseException:
                self._stop.set()
                raise
        for future in futures:
            if (error := future.exception()) and not isinstance(error, _Stopped):
                raise error
        return [future.result() for future in futures]

    def resume(self, bytes_left: int) -> None:
        """After a `map` that failed."""
        self._total = self._done + bytes_left
        self._stop.clear()

    def _advance(self, size: int) -> None:
        if self._stop.is_set():
            raise _Stopped
        with self._lock:
            self._done += size
            if self._progress:
                self._progress(self._done, self._total)
