"""The forecast for a plain file under `layoutc run`."""

import json

import pytest

from layoutc.report import Scenario, forecast


def test_it_starts_later_than_the_rewritten_file_and_sooner_than_repacking():
    report = forecast("llama-3.2-1b", "rpi5")
    figures = report.as_json()
    assert (
        figures["load_seconds"]["layoutc"] < figures["plain_load_seconds"] < figures["load_seconds"]["runtime_repack"]
    )
    assert "plain file runs as fast" in " ".join(report.text().split())


@pytest.mark.parametrize("device", ["rpi5", "graviton4"])
@pytest.mark.parametrize("type", ["BF16", "F16"])
def test_floats_gain_where_they_lie(type, device):
    report = forecast(f"llama-3.2-1b:{type}", device)
    figures, text = report.as_json(), " ".join(report.text().split())
    assert report.gain("prefill") > 2 and report.fast_prefill and "layoutc should speed prefill" in text
    assert figures["plain_load_seconds"] == figures["load_seconds"]["layoutc"] and "estimated" not in text


def test_one_that_does_not_fit_is_promised_no_such_thing():
    assert "runs as fast" not in " ".join(forecast("llama-3.3-70b", "rpi5").text().split())


def test_bytes_left_alone_gain_less_and_start_at_once(cli):
    usual = forecast("llama-3.2-1b", "graviton4", scenario=Scenario(threads=2)).as_json()
    mapped = json.loads(cli("report", "llama-3.2-1b", "--device=graviton4", "--threads=2", "--mapped", "--json").stdout)
    for phase in ("prefill", "decode"):
        assert mapped[phase]["plain"] == usual[phase]["plain"]
        assert usual[phase]["plain"]["tps"] < mapped[phase]["layoutc"]["tps"] < usual[phase]["layoutc"]["tps"]
    assert mapped["plain_load_seconds"] == usual["load_seconds"]["layoutc"]
