"""A hub that stalls, or asks for a wait."""

import time
from email.utils import formatdate

import pytest
from httpx2 import Response

from layoutc.rewriter.hub.client import asked_wait
from tests.support.hub import STEPS

BRIEF = {"HF_HUB_ETAG_TIMEOUT": 2, "HF_HUB_DOWNLOAD_TIMEOUT": 1}


@pytest.mark.slow
@pytest.mark.parametrize("step", STEPS)
def test_a_stall_ends_with_a_message(hub, reach, step):
    hub.stalls.add(step)
    last = reach(step, BRIEF, status=1).stderr.splitlines()[-1]
    variable = "HF_HUB_DOWNLOAD_TIMEOUT" if step in ("range", "download") else "HF_HUB_ETAG_TIMEOUT"
    assert last.startswith("layoutc: user/small") and "was silent" in last and variable in last


def test_the_cache_serves_when_a_listing_stalls(hub, reach):
    reach("download")
    hub.stalls.add("listing")
    said = reach("listing", BRIEF).stderr
    assert "Using what is in the cache" in said and len(said.splitlines()) == 1


@pytest.mark.parametrize("step", STEPS)
def test_a_short_wait_is_honoured(hub, reach, step):
    hub.refusals[step] = [(429, {"Retry-After": 1}), (503, {"Retry-After": 0})]
    assert reach(step).stderr.count("waiting 1 s") == 2 and not hub.refusals[step]


@pytest.mark.parametrize(("step", "status"), list(zip(STEPS, (429, 503, 429, 503, 429), strict=True)))
def test_a_long_wait_is_named(hub, reach, step, status):
    hub.refusals[step] = [(status, {"Retry-After": 3600})] * 2
    last = reach(step, status=1).stderr.splitlines()[-1]
    assert f"({status})" in last and "3,600 s" in last and len(hub.refusals[step]) == 1


@pytest.mark.slow
def test_short_waits_do_not_go_on_for_ever(hub, reach):
    hub.refusals["range"] = [(429, {"Retry-After": 0})] * 100
    assert "Try again later" in reach("range", status=1).stderr and len(hub.refusals["range"]) > 90


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"RateLimit": '"resolvers";r=0;t=55'}, 55),
        (429, {"RateLimit": '"resolvers";r=9;t=55', "Retry-After": "3"}, 3),
        (429, {}, 1),
        (503, {"Retry-After": formatdate(1e9 + 20, usegmt=True)}, 20),
        (503, {"Retry-After": formatdate(0, usegmt=True)}, 1),
        (503, {"Retry-After": "soon"}, None),
        (503, {"Retry-After": "Wed, 21 Oct 99999 07:28:00 GMT"}, None),
        (503, {}, None),
        (206, {"Retry-After": "3"}, None),
    ],
)
def test_the_ways_to_ask_for_a_wait(monkeypatch, status, headers, seconds):
    monkeypatch.setattr(time, "time", lambda: 1e9)
    assert asked_wait(Response(status, headers=headers)) == seconds
