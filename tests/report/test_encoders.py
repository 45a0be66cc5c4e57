"""A model that does not write token by token gets no figure for decode, in any view."""

import json
import re

import pytest

from layoutc.report import Draft, forecast
from layoutc.report.overview import overviews
from layoutc.report.page import render
from tests.support.gguf_files import Tensor, write_gguf

OF_DECODE = re.compile(r"\bdecode|ceiling|token reads|read per token|\breply\b|draft model", re.IGNORECASE)


@pytest.fixture(params=["bert", "llada", "eagle3"])
def model(request, tmp_path):
    return write_gguf(tmp_path / "m.gguf", architecture=request.param)


@pytest.mark.parametrize(
    "options", [{"device": "graviton4"}, {"bandwidth": 9}, {"device": "rk3588", "draft": Draft("llama-3.1-8b")}]
)
def test_the_text_and_the_page(model, options):
    report = forecast(model, **options)
    for view in (report.text(), render([report])):
        assert not OF_DECODE.search(view)
        assert ("prefill, tokens/s" in view) == ("device" in options)
    assert ("Prefill against threads" in render([report])) == ("device" in options)


def test_one_that_stays_plain(tmp_path):
    model = write_gguf(tmp_path / "m.gguf", [Tensor("blk.0.ffn_up.weight", "F16")], architecture="bert")
    text = forecast(model, "rpi5").text()
    assert "will not speed prefill" in text and not OF_DECODE.search(text)


def test_the_tables_of_devices_and_of_models(model):
    pi, server, bus = (forecast(model, device) for device in ("rpi5", "graviton4", "lpddr4-16"))
    for by_device in ([[pi], [server], [bus]], [[pi, pi]], [[bus, bus]]):
        (table,) = overviews(by_device)
        assert "prefill (gain)" in table.text() and not OF_DECODE.search(table.text())


@pytest.mark.parametrize("device", ["rpi5", "lpddr4-16"])
def test_beside_a_model_that_replies(model, device):
    (table,) = overviews([[forecast(model, device), forecast("llama-3.2-1b", device)]])
    assert table.rows[0][4:] == ("decode (gain)", "reply") and table.rows[1][4:] == ("-", "-") != table.rows[2][4:]


def test_json_keeps_its_keys_and_their_types(model):
    def shape(value):
        return {key: shape(each) for key, each in value.items()} if isinstance(value, dict) else type(value)

    figures, usual = (json.loads(json.dumps(forecast(each, "rpi5").as_json())) for each in (model, "llama-3.2-1b"))
    assert shape(figures | {"types": None}) == shape(usual | {"types": None})
    assert usual["decodes"] and not figures["decodes"] and figures["limit"]["decode"] == "none"
    speeds = [*figures["decode"].values(), figures["without_flash_attention"]["decode"]]
    assert {figures["ceiling_tps"], *(each for speed in speeds for each in speed.values())} == {0}
    assert figures["reply_seconds"]["layoutc"] == pytest.approx(512 / figures["prefill"]["layoutc"]["tps"])
    assert figures["remedies"] == []
