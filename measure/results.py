"""Measurements that are worth keeping, as JSON in the cache."""

import functools
import json
import logging
from collections.abc import Callable, Sequence
from typing import Any

from layoutc.runtime.cache import cached


def cached_json(key: Sequence[object], measure: Callable[[], object], refresh: bool = False) -> Any:
    """What `measure` gave for this key. `refresh` replaces that with a new measurement."""

    @functools.cache
    def text() -> str:
        logging.getLogger(__name__).info("measuring")  # so that a command can explain the wait
        return json.dumps(measure())

    if refresh:
        cached(key, ".json", lambda path: path.write_text(text())).unlink(missing_ok=True)
    return json.loads(cached(key, ".json", lambda path: path.write_text(text())).read_text())
