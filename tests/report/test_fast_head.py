"""The forecast for `run --fast-head`."""

import json

import pytest

from layoutc.report import Scenario, forecast


def figures(model, **settings):
    return forecast(model, "rpi5", scenario=Scenario(**settings)).as_json()


def test_it_is_offered_with_the_speed_that_its_own_forecast_gives(cli):
    usual = figures("llama-3.2-1b")
    fast = json.loads(cli("report", "llama-3.2-1b", "--device=rpi5", "--fast-head", "--json").stdout)
    (remedy,) = (each for each in usual["remedies"] if each["name"] == "fast_head")
    assert remedy["tps"] == pytest.approx(fast["decode"]["layoutc"]["tps"])
    # The head is 27% of the bytes, and 58% of it is read.
    assert 1.05 < remedy["tps"] / usual["decode"]["layoutc"]["tps"] < 1 / (1 - 0.27 * 0.42)
    assert fast["prefill"] == usual["prefill"] and fast["decode"]["plain"] == usual["decode"]["plain"]
    assert "fast_head" not in [each["name"] for each in fast["remedies"]]


@pytest.mark.parametrize(("model", "batch"), [("llama-3.2-1b", 5), ("llama-3.2-1b:F16", 1)])
def test_a_large_batch_and_a_head_of_floats_gain_nothing(model, batch):
    assert figures(model, batch=batch, fast_head=True)["decode"] == figures(model, batch=batch)["decode"]
