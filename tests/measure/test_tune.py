"""The search, with a judge whose favourite is known."""

import math
from dataclasses import replace

import pytest

from layoutc.compiler.canonical import digest
from layoutc.compiler.language import interleave, parse
from layoutc.measure import tune
from layoutc.measure.choices import formats
from layoutc.measure.tune import Candidate, Speed, layout_file, search, shape_of
from layoutc.runtime.hardware.defaults import default_layout, default_schedule
from layoutc.runtime.sources import read_layout

TARGET = "neon-dotprod"


class Judge:
    target, unit, margin = TARGET, "points", 1.01

    def __init__(self, weight=1.0):
        self.weight, self.seen = weight, []

    def compare(self, best, rival):
        self.seen.append(rival)
        return self.speed(best), self.speed(rival)

    def speed(self, candidate):
        layout, schedule = candidate.layout, candidate.schedule
        gemv = (shape_of(layout) == (8, 4)) + (schedule.gemv_vectors == 4)
        gemm = (schedule.gemm_vectors, schedule.gemm_tokens) == (1, 8)
        return Speed(math.exp(gemv * self.weight), math.exp(gemm * self.weight))


@pytest.fixture
def start():
    schedule = replace(default_schedule(TARGET), gemm_vectors=2, gemm_tokens=4, gemv_vectors=1)
    return Candidate(interleave(formats()["Q8_0"], 4, 4, "start"), schedule)


def test_the_search_finds_the_favourite_and_tries_nothing_twice(start):
    judge = Judge()
    best = search(start, judge, True, print)
    assert shape_of(best.layout) == (8, 4)
    assert best.schedule == replace(start.schedule, gemm_vectors=1, gemm_tokens=8, gemv_vectors=4)
    *tried, confirmed = judge.seen
    assert confirmed == best
    assert len({(digest(rival.layout), rival.schedule) for rival in tried}) == len(tried)


def test_what_the_bridge_tunes_is_left_to_it(start):
    judge = Judge()
    assert search(start, judge, False, print).layout is start.layout
    asked = {(rival.schedule.prefetch, rival.schedule.panel_bytes) for rival in judge.seen}
    assert asked == {(start.schedule.prefetch, start.schedule.panel_bytes)}


def test_a_gain_within_the_noise_changes_nothing(start):
    assert search(start, Judge(weight=0.01), False, print) == start


def test_the_written_file_reads_back_as_the_same_layout(start):
    assert layout_file(start.layout) == "layout start = interleave Q8_0 rows 4 chunk 4;\n"
    long_form = read_layout("q4k_x4.layout")
    for layout in (start.layout, long_form):
        assert digest(parse(layout_file(layout), "tuned.layout")[-1]) == digest(layout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "rows"), [("Large", 1024, 4), ("Large", 1024, 8), ("Small", 8, 4), ("N" * 48, 32, 4)]
)
def test_a_format_at_the_languages_limits_is_searched_within_them(name, size, rows, monkeypatch):
    monkeypatch.setattr(tune, "SCHEDULE_CHOICES", ())
    text = f"format {name}[{size}] {{ f16 d; i8 q [k]; value = d*q; }} layout one of {name} {{ all: d [k] q; }}"
    layout = parse(f"{text} layout start = interleave {name} rows {rows} chunk 8;", "limits.layout")[-1]
    best = search(Candidate(layout, default_schedule(TARGET)), Judge(), True, print).layout
    assert shape_of(best) == ((rows, 8) if size == 8 else (8, 4))  # blocks of 8 get no vector kernel
    assert digest(parse(layout_file(best), "tuned.layout")[-1]) == digest(best)


def test_wins_that_were_only_noise_are_not_kept():
    start = tune.Candidate(default_layout(formats()["Q8_0"], TARGET), default_schedule(TARGET))

    class Noisy:
        target, unit, margin = TARGET, "", 1.015

        def __init__(self):
            self.rivals = []

        def compare(self, best, rival):
            lucky = not self.rivals
            self.rivals.append(rival)
            return tune.Speed(1, 1), tune.Speed(1, 2 if lucky else 0.5)

    judge = Noisy()
    assert tune.search(start, judge, False, lambda line: None) == start
    assert judge.rivals[-1] == judge.rivals[0] != start
