from dataclasses import replace
from statistics import fmean, median

import pytest

from benchmarks import published
from layoutc.errors import LayoutcError
from layoutc.measure.peaks import Peaks
from layoutc.report import Draft, Scenario, forecast, host
from layoutc.report.api import machine_for, report_on
from layoutc.report.constants import fitted
from layoutc.report.presets import Preset
from layoutc.report.scenario import Step
from layoutc.runtime.hardware.devices import known_devices
from layoutc.runtime.hardware.topology import Cores

SMALL = "llama-3.2-1b"


def figures(model=SMALL, device="rpi5", **scenario):
    return forecast(model, device, scenario=Scenario(**scenario)).as_json()


def tps(phase, case="layoutc", **options):
    return figures(**options)[phase][case]["tps"]


@pytest.mark.parametrize(
    ("device", "size", "ceiling"),
    [("lpddr4-16", 0.72, "4.3"), ("lpddr4-32", 0.72, "11.4"), ("lpddr4x-64", 0.72, "31.2"), ("lpddr4-32", 0.4, "20.5")],
)
def test_the_reference_ceilings(device, size, ceiling):
    report = forecast(size, device)
    assert f"{report.ceiling_tps:.1f}" == ceiling
    assert f"cannot pass {ceiling} tokens/s" in report.text()
    assert "decode" not in report.as_json()


@pytest.mark.parametrize("device", [name for name, device in known_devices().items() if device.cores])
def test_every_device_has_a_sane_forecast_on_one_screen(device):
    report = forecast("llama-3.1-8b", device)
    result = report.as_json()
    for phase in ("prefill", "decode"):
        for speed in result[phase].values():
            assert 0 < speed["low"] < speed["tps"] <= speed["high"]
    assert all(speed["high"] <= result["ceiling_tps"] for speed in result["decode"].values())
    assert result["prefill"]["layoutc"]["tps"] > result["prefill"]["plain"]["tps"]
    lines = report.text().splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 100
    assert "modelled" in report.text()


def test_at_the_memory_wall_the_first_lines_say_that_rewriting_will_not_help():
    report = forecast(SMALL, "rpi5")
    assert "will not speed decode, which is bound by the memory bus" in report.text().splitlines()[1]
    assert report.as_json()["limit"] == {"decode": "bus", "prefill": "arithmetic"}
    assert report.useful_threads < 4


def test_one_core_cannot_fill_a_servers_bus():
    one = figures("llama-3.1-8b:Q8_0", "graviton4", threads=1)
    assert one["decode"]["layoutc"]["tps"] * one["weight_bytes_per_token"] < 37e9
    assert one["decode"]["layoutc"]["tps"] > one["decode"]["plain"]["tps"]
    assert 12 < one["useful_threads"] < 96


def test_little_cores_add_less_than_big_ones():
    two, four, eight, more = (tps("prefill", "plain", device="rk3588", threads=count) for count in (2, 4, 8, 99))
    assert four > 1.9 * two and four < eight < 1.4 * four and more == eight
    assert figures(device="rk3588")["threads"] == 4


def test_context_slows_decode_and_a_long_prompt_slows_prefill():
    assert tps("decode", context=8192) < 0.8 * tps("decode", context=0)
    assert tps("prefill", prompt=8192) < 0.8 * tps("prefill", prompt=256)


@pytest.mark.parametrize("window", [None, 1, 30, 100, 500])
def test_the_mean_of_attended_positions(window):
    exact = fmean(min(position + 0.5, window or 100) for position in range(100))
    assert Step(100, 1, 1, 0, 100).attended(window) == pytest.approx(exact)


def test_only_repacking_at_load_costs_memory_and_time():
    result = figures()
    memory, load = result["memory_bytes"], result["load_seconds"]
    assert memory["layoutc"] == memory["plain"] < 0.6 * memory["runtime_repack"]
    assert load["layoutc"] == load["plain"] < 0.5 * load["runtime_repack"]
    assert len(set(figures(device="rpi4")["memory_bytes"].values())) == 1  # llama.cpp does not repack there


def test_a_model_that_does_not_fit_is_told_so_first():
    assert "does not fit" in forecast("deepseek-v3", "rpi5").text().splitlines()[1]
    assert forecast("llama-3.1-8b", "rpi5", ram=6).setup.fits and figures("llama-3.1-8b:Q4_0")["fits"]
    for long in ({"context": 16384}, {"prompt": 16384}, {"answer": 16384}):
        assert not forecast("llama-3.1-8b", "rpi5", ram=6, scenario=Scenario(**long)).setup.fits


@pytest.mark.parametrize("device", ["rpi4", "rpi5", "graviton4"])
@pytest.mark.parametrize("model", ["smollm2-135m", "llama-3.1-8b:Q8_0", "qwen3-30b-a3b"])
def test_no_remedy_is_slower_or_too_large(model, device):
    report = forecast(model, device)
    offered = {remedy["name"]: remedy["tps"] for remedy in report.as_json()["remedies"]}
    assert all(tps > report.setup.decode().tps for tps in offered.values())
    assert report.setup.fits or set(offered) <= {"fewer_bits"}
    assert ("a draft model" in report.text()) == ("draft" in offered)


def test_a_model_that_does_not_fit_is_offered_the_first_type_that_does():
    (remedy,) = forecast("llama-3.1-8b:Q8_0", "rpi5", ram=4.5).as_json()["remedies"]
    assert remedy["change"].startswith("Q3_K_M")


def test_a_draft_that_was_asked_for_and_does_not_help_is_named():
    report = forecast(SMALL, "rpi5", draft=Draft(SMALL))
    assert "The draft model does not help: it would decode" in " ".join(report.text().split())


def test_a_reply_is_the_prompt_and_then_the_answer_at_its_depth():
    reply = figures(prompt=4000, answer=200, context=0)["reply_seconds"]["layoutc"]
    assert reply == pytest.approx(4000 / tps("prefill", prompt=4000) + 200 / tps("decode", context=4100))


def test_the_gain_grows_with_the_context_but_is_over_llama_cpps_best_attention():
    near, far = (forecast(SMALL, "rpi5", scenario=Scenario(context=n, prompt=n)) for n in (64, 16384))
    assert far.gain("decode") > 1.2 * near.gain("decode")
    assert far.gain("decode") < far.gain("decode", "runtime_repack") and "-fa off" in far.text()


def test_sve_builds_are_slow_with_flash_attention():
    """llama.cpp's issue 27086 has 58 tokens/s with it and 300 without, for a model of this shape."""
    shape = Preset(layers=28, width=1536, heads=12, kv_heads=2, vocabulary=151936, ffn=8960, tied=True)
    report = report_on(shape.header("1.5B", "Q4_0"), machine_for("graviton4"), Scenario(16, prompt=8192), Draft())
    assert report.speeds["prefill"]["runtime_repack"].tps == pytest.approx(58, rel=0.3)
    assert report.without_flash["prefill"].tps == pytest.approx(300, rel=0.3)
    assert "llama.cpp -fa off" in report.text()


def test_a_quantised_cache_slows_llama_cpps_prefill_and_not_ours():
    floats, quantised = (figures(prompt=4096, kv_type=kind) for kind in ("f16", "q8_0"))
    assert quantised["prefill"]["runtime_repack"]["tps"] < 0.7 * floats["prefill"]["runtime_repack"]["tps"]
    assert quantised["prefill"]["layoutc"]["tps"] > floats["prefill"]["layoutc"]["tps"]
    assert not quantised["without_flash_attention"]


def test_fast_speeds_long_prompts_where_there_are_byte_dots():
    assert tps("prefill", fast=True) == figures()["fast_prefill"]["tps"] > 1.15 * tps("prefill")
    assert tps("decode", fast=True) == tps("decode") and tps("prefill", prompt=8, fast=True) == tps("prefill", prompt=8)
    assert figures(device="rpi4")["fast_prefill"] is None


def test_q1_0_is_compared_with_llama_cpps_repacked_kernel():
    assert tps("prefill", "runtime_repack", model=f"{SMALL}:Q1_0") > 1.3 * tps(
        "prefill", "plain", model=f"{SMALL}:Q1_0"
    )


def test_builds_that_are_not_modelled_are_named(tmp_path):
    (tmp_path / "xeon.toml").write_text('target = "avx512-vnni"\namx = true\ncores = 8\nghz = 3\nbandwidth = 90')
    notes = {name: " ".join(forecast(SMALL, name).assumptions) for name in (tmp_path / "xeon.toml", "rpi5", "rpi4")}
    assert [("AMX" in note, "KleidiAI" in note) for note in notes.values()] == [(1, 0), (0, 1), (0, 0)]


def test_another_layout_gives_another_forecast(tmp_path):
    (tmp_path / "poor.layout").write_text("layout poor = interleave Q4_K rows 2 chunk 1;")
    layouts, usual = [tmp_path / "poor.layout"], figures(threads=1)["decode"]
    poor = forecast(SMALL, "rpi5", layouts=layouts, scenario=Scenario(threads=1)).as_json()
    assert poor["decode"]["layoutc"]["tps"] < 0.9 * usual["layoutc"]["tps"]
    assert poor["decode"]["plain"] == usual["plain"]
    assert "The cost of poor" in " ".join(poor["assumptions"])


def test_given_layouts_are_matched_by_meaning_as_rewrite_matches_them(tmp_path):
    (tmp_path / "own.layout").write_text(
        "format Mine[32] { f16 s; i8 w [k]; value = s*w; } layout row of Mine { s: s; w: [k] w; }"
        "layout pairs of Mine rows 2 { s: [r] s; w: [k r] w; }"
    )
    for model, note in (("smollm2-135m:Q8_0", "The cost of pairs"), ("llama-3.2-1b", "No tensor takes the layout")):
        assert note in " ".join(forecast(model, "rpi5", layouts=[tmp_path / "own.layout"]).assumptions)


def test_remedies_equal_the_forecasts_that_they_stand_for():
    remedies = {remedy["name"]: remedy["tps"] for remedy in figures()["remedies"]}
    assert remedies["fewer_bits"] == pytest.approx(tps("decode", model=f"{SMALL}:Q3_K_M"))
    assert remedies["batch"] == pytest.approx(tps("decode", batch=4))
    assert remedies["wider_bus"] == pytest.approx(forecast(SMALL, "rpi5", bandwidth=23.8).setup.decode().tps)


@pytest.mark.parametrize(("acceptance", "tokens"), [(0, 1), (0.5, 1.875), (1, 4)])
def test_speculation_at_the_wall(acceptance, tokens):
    empty = Scenario(context=0)
    draft = forecast("smollm2-135m", bandwidth=8, scenario=empty)
    report = forecast(2.0, bandwidth=8, scenario=empty, draft=Draft("smollm2-135m", 3, acceptance))
    assert report.remedies[-1].tps == pytest.approx(tokens / (3 / draft.ceiling_tps + 2 / 8))


@pytest.mark.parametrize("size", [0, -1, float("nan"), float("inf")])
def test_a_senseless_size_or_bandwidth_is_refused(size):
    for arguments in ({"model": size, "bandwidth": 1}, {"model": 1, "bandwidth": size}):
        with pytest.raises(LayoutcError, match="must be between"):
            forecast(**arguments)


def test_the_saved_constants_hold_for_the_published_runs():
    points = [point for point in published.read_points() if not point.baseline]
    speeds = {point: published.forecast(point, fitted()) for point in points}
    assert median(abs(speed.tps / point.measured - 1) for point, speed in speeds.items()) <= 0.2
    assert fmean(speed.low <= point.measured <= speed.high for point, speed in speeds.items()) >= 0.8


def test_the_host_is_scaled_by_its_timed_kernel(monkeypatch):
    peaks = Peaks({1: 10.0, 4: 25.0}, 2.0, {})
    monkeypatch.setattr(host, "host_peaks", lambda refresh: peaks)
    monkeypatch.setattr(host, "host_cores", lambda: Cores(4))

    def on_host(**changes):
        times = {"gemv": 0.05, "gemm": 0.02, "crowded_gemm": 0.02, "streamed": 0.11, "busy": False} | changes
        monkeypatch.setattr(host, "cached_json", lambda *_: [times, True])
        return forecast(SMALL, scenario=Scenario(threads=1)).as_json()

    usual, slow, crowded = on_host(), on_host(gemm=0.04, crowded_gemm=0.04), on_host(crowded_gemm=0.04)
    assert usual["bandwidth_gb_s"] == 25
    for case in ("plain", "layoutc"):
        assert 1.2 < usual["prefill"][case]["tps"] / slow["prefill"][case]["tps"] < 2
        assert usual["prefill"][case]["tps"] / crowded["prefill"][case]["tps"] == pytest.approx(2, rel=0.02)
    assert on_host(streamed=0.22)["decode"]["layoutc"]["tps"] < 0.7 * usual["decode"]["layoutc"]["tps"]
    assert "--remeasure" in " ".join(on_host(busy=True)["assumptions"])
    peaks = replace(peaks, ghz=None)
    assert "no C compiler" in " ".join(forecast(SMALL).assumptions)


@pytest.mark.parametrize(("idle", "expected"), [(True, 25), (False, 10.2)])
def test_a_disturbed_measurement_is_retried_on_an_idle_host(monkeypatch, idle, expected):
    readings = {False: Peaks({1: 2.0, 4: 3.0}, 2.0, {}), True: Peaks({1: 10.0, 4: 25.0}, 2.0, {})}
    monkeypatch.setattr(host, "host_peaks", readings.get)
    monkeypatch.setattr(host, "cached_json", lambda key, measure, refresh: measure())
    monkeypatch.setattr(host, "_time_kernel", lambda *_: host.KernelTimes(0.05, 0.02, 0.02, 0.11, busy=False))
    monkeypatch.setattr(host, "_is_idle", lambda cores: idle)
    machine = host.host_machine()
    assert machine.device.bandwidth == expected and bool(machine.notes) != idle


def test_two_bits_decode_no_faster_than_four_on_a_large_server_until_they_are_interleaved():
    """As in llama.cpp's issue 25976: look-ups bound decode there, and the bus does not."""
    server = {"device": "neoverse-n2", "bandwidth": 435, "scenario": Scenario(threads=64)}
    two, four = (forecast(f"deepseek-v3:{mix}", **server).as_json()["decode"] for mix in ("IQ2_M", "Q4_K_M"))
    assert two["runtime_repack"]["tps"] < 1.1 * four["runtime_repack"]["tps"]
    assert two["layoutc"]["tps"] > 1.2 * two["runtime_repack"]["tps"]
