"""Runs builds and measurements on several threads."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from layoutc.errors import NO_THREAD, LayoutcError
from layoutc.runtime.hardware.allowance import usable_cpus
from layoutc.workers import Workers

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_parallel(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """The results in order, from a thread for each usable CPU, or from as many as the system allows."""
    with Workers(min(usable_cpus(), len(items))) as pool:
        yield from pool.map(work, items)  # which cancels the rest if it is left early


def at_once(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """A thread for each item, and none begins until all can: a measurement with fewer would be wrong."""
    start = threading.Barrier(len(items))

    def run(item: Item) -> Result:
        start.wait()
        return work(item)

    with ThreadPoolExecutor(len(items)) as pool:
        try:
            return list(_started(pool, run, items))
        finally:
            start.abort()  # frees those that wait for one that never came


def _started(pool: ThreadPoolExecutor, work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    try:
        return pool.map(work, items)  # what the work raises comes later, with its results
    except RuntimeError as error:
        raise LayoutcError(NO_THREAD) from error
