"""The HTTP client that huggingface_hub is given: its own has no time limit, and waits for as long as it is told."""

import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from math import ceil, inf
from typing import Any

from httpx2 import Client, Request, Response, Timeout, TimeoutException, codes

from layoutc.rewriter.hub.failures import GivenUp, silence
from layoutc.rewriter.hub.library import constants, utils

Say = Callable[[str], object]
_MOST_WAITS, _MOST_SECONDS = 5, 30  # for one request, in all


class _Client(Client):
    def __init__(self, say: Say, **options: Any) -> None:
        super().__init__(**options)
        self._say = say

    def send(self, request: Request, **options: Any) -> Response:
        waits: list[int] = []
        while True:
            response = self._in_time(request, **options)
            if (wait := asked_wait(response)) is None:
                return response
            response.close()
            busy = f"the hub is busy ({response.status_code})"
            if len(waits) == _MOST_WAITS or sum(waits) + wait > _MOST_SECONDS:
                asks = "still asks" if waits else "asks"
                raise GivenUp(f"{busy}, and {asks} for a wait of {wait:,} s. Try again later.")
            self._say(f"{busy}: waiting {wait} s")
            waits.append(wait)
            time.sleep(wait)

    def _in_time(self, request: Request, **options: Any) -> Response:
        if options.get("stream"):  # a file's bytes: their readers set a limit, and resume
            return super().send(request, **options)
        limit = min(request.extensions["timeout"]["read"] or inf, constants.HF_HUB_ETAG_TIMEOUT)
        request.extensions["timeout"] = Timeout(limit).as_dict()
        try:
            return super().send(request, **options)
        except TimeoutException as error:
            raise GivenUp(silence(limit, "HF_HUB_ETAG_TIMEOUT")) from error


def install(say: Say) -> None:
    hooks = utils.get_session().event_hooks  # they tag requests for the hub's logs and download counts
    utils.set_client_factory(lambda: _Client(say, event_hooks=hooks, follow_redirects=True, timeout=None))


def asked_wait(response: Response) -> int | None:
    """Seconds, at least 1, or None if the answer stands."""
    too_many = response.status_code == codes.TOO_MANY_REQUESTS
    if not (too_many or response.is_server_error or response.status_code == codes.REQUEST_TIMEOUT):
        return None
    if too_many and (quota := utils.parse_ratelimit_headers(response.headers)) and not quota.remaining:
        return max(quota.reset_in_seconds, 1)
    asked = response.headers.get("Retry-After", "")
    with suppress(ValueError, OverflowError):
        return max(int(asked) if asked.isdigit() else ceil(parsedate_to_datetime(asked).timestamp() - time.time()), 1)
    return 1 if too_many else None
