"""What a log and a terminal are told of the time left, on a made-up clock."""

import re

import pytest

from layoutc.cli import progress

GB = 10**9
# Two waits for the compiler with a header between them, and then 10 GB at 0.1 GB/s.
STEPS = [(0, 0), (6, 24), (7, 10**5), (14, 10**5 + 24), *((14 + second, second * GB // 10) for second in range(1, 101))]


@pytest.mark.parametrize("display", [progress.progress_lines, progress.progress_bar])
def test_no_time_is_forecast_from_the_first_bytes(monkeypatch, capsys, display):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "120")
    now = 0
    monkeypatch.setattr(progress, "monotonic", lambda: now)
    with display("Rewriting") as update:
        for now, done in STEPS:  # noqa: B007
            update(done, 10 * GB)
    forecasts = re.findall(r"(\d+)%[^%]*about ([\d.]+) (\w+) left", capsys.readouterr().err)
    assert len(forecasts) > 10
    assert all((int(percent) + float(left), unit) == (100, "s") for percent, left, unit in forecasts)
