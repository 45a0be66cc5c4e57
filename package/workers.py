"""A thread pool that makes do with the threads that it can get."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Workers(Executor):
    """With no thread at all, `submit` does the work itself.

    A ThreadPoolExecutor that is refused a thread raises from `submit`, with the work queued and its future lost.
    """

    def __init__(self, most: int) -> None:
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads: list[Thread] = []
        with suppress(RuntimeError):  # a limit on processes, or no address space for a stack
            for _ in range(most):
                thread = Thread(target=self._serve, daemon=True)  # an interrupt here must not keep the process alive
                thread.start()
                self._threads.append(thread)

    def submit(
        self, fn: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        future: Future[Result] = Future()
        work = partial(_settle, future, partial(fn, *args, **kwargs))
        if self._threads:
            self._queue.put(work)
        else:
            work()
            if (error := future.exception()) and not isinstance(error, Exception):
                raise error  # an interrupt is meant for the caller, not for this piece of work
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Always waits for all the work, which may hold the caller's files and buffers."""
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        for work in iter(self._queue.get, None):
            work()


def _settle(future: Future[Result], call: Callable[[], Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
