"""Measurements that are worth keeping, as JSON in the cache."""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from layoutc.runtime.cache import cached


def cached_json(key: Sequence[object], measure: Callable[[], object], refresh: bool = False) -> Any:
    """What `measure` gave for this key. `refresh` replaces that with a new measurement."""

    def write(path: Path) -> None:
        logging.getLogger(__name__).info("measuring")  # so that a command can explain the wait
        path.write_text(json.dumps(measure()))

    return json.loads(cached(key, ".json", write, refresh).read_text())
