"""The forecast for a plain file under `layoutc run`."""

import json

from layoutc.report import Scenario, forecast


def test_it_starts_later_than_the_rewritten_file_and_sooner_than_repacking():
    report = forecast("llama-3.2-1b", "rpi5")
    figures = report.as_json()
    assert (
        figures["load_seconds"]["layoutc"] < figures["plain_load_seconds"] < figures["load_seconds"]["runtime_repack"]
    )
    assert "plain file runs as fast" in " ".join(report.text().split())


def test_a_type_that_is_not_interleaved_at_load_is_named():
    text = " ".join(forecast("llama-3.2-1b:Q8_0", "rpi5").text().split())
    assert "leaves its Q8_0 weights to llama.cpp" in text and "runs as fast" not in text


def test_one_that_does_not_fit_is_promised_no_such_thing():
    assert "runs as fast" not in " ".join(forecast("llama-3.3-70b", "rpi5").text().split())


def test_bytes_left_alone_gain_less_and_start_at_once(cli):
    usual = forecast("llama-3.2-1b", "graviton4", scenario=Scenario(threads=2)).as_json()
    mapped = json.loads(cli("report", "llama-3.2-1b", "--device=graviton4", "--threads=2", "--mapped", "--json").stdout)
    for phase in ("prefill", "decode"):
        assert mapped[phase]["plain"] == usual[phase]["plain"]
        assert usual[phase]["plain"]["tps"] < mapped[phase]["layoutc"]["tps"] < usual[phase]["layoutc"]["tps"]
    assert mapped["plain_load_seconds"] == usual["load_seconds"]["layoutc"]
