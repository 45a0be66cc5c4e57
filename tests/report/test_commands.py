import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from click.testing import CliRunner

from layoutc.cli.rewrite import command as rewrite_command
from layoutc.report import forecast
from layoutc.report.api import after_rewrite
from layoutc.report.page import render
from layoutc.rewriter import rewrite
from tests.support.gguf_files import Tensor, usual_tensors, write_gguf, write_shards

PERF = Path(__file__).with_name("perf") / "reference.txt"
HOSTILE = '<script>alert(1)</script>"\x1b[2J{{7*7}}'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_a_size_and_a_bus_give_the_ceiling(cli):
    result = cli(
        "report", "--size-gb", 0.72, "--memory", "LPDDR4x-4266", "--bus-bits", 64, "--perf-stat", PERF, "--json"
    )
    figures = json.loads(result.stdout)
    assert figures["ceiling_tps"] == pytest.approx(31.25)
    assert figures["perf_stat"]["memory_bound"] is True


def test_several_devices_give_one_table_and_one_page(cli, tmp_path):
    names = ["rpi5", "graviton4", "lpddr4-16"]
    lines = cli(
        "report", "llama-3.2-1b", *(f"--device={name}" for name in names), "--html", "r.html"
    ).stdout.splitlines()
    assert [line.split()[0] for line in lines[2:6]] == ["device", *names]
    assert Page((tmp_path / "r.html").read_text()).tags.count("svg") == 4 + 4 + 1


def test_several_models_get_one_sentence_and_one_table(cli, tmp_path):
    models = ["llama-3.3-70b", "llama-3.2-1b", "qwen3-8b"]
    lead, _, table, _ = cli("report", *models, "--device", "rpi5", "--html", "r.html").stdout.split("\n\n")
    assert re.fullmatch(
        r"On Raspberry Pi 5, llama-3.2-1b\S+ replies soonest.*qwen3-8b\S+ is the\slargest that.*", lead, re.S
    )
    cells = [(line.split(":")[0], line.split()[3]) for line in table.splitlines()[1:]]
    assert cells == [("llama-3.2-1b", "yes"), ("qwen3-8b", "yes"), ("llama-3.3-70b", "NO")]
    assert "replies soonest" in Page((tmp_path / "r.html").read_text()).text
    both = json.loads(cli("report", *models[:2], "--device", "rpi5", "--device", "grace", "--json").stdout)
    assert [(each["device"], each["fits"]) for each in both] == [("rpi5", 0), ("rpi5", 1), ("grace", 1), ("grace", 1)]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--device rpi5 --ram 0.5", "None of these fits"),
        ("--device rpi5 --ram 1", "the only one"),
        ("--bandwidth 9", "at most"),
    ],
)
def test_the_choice_among_models(cli, options, words):
    assert words in " ".join(cli("report", "llama-3.2-1b", "qwen3-8b", *options.split()).stdout.split())


def test_a_model_that_cannot_reply_is_not_recommended(cli, tmp_path):
    write_gguf(tmp_path / "bert.gguf", architecture="bert")
    out = cli("report", "bert.gguf", "llama-3.2-1b", "--device", "rpi5", "--batch", 2, "--fast").stdout
    assert "llama-3.2-1b:Q4_K_M replies soonest" in out and "context 512, batch 2, --fast" in out
    alone = cli("report", "bert.gguf", "--device", "rpi5").stdout
    assert "speed decode" not in alone and "To decode faster" not in alone


def test_a_folder_of_files_counts_each_model_once(cli, tmp_path):
    write_shards(tmp_path, stem="set")
    write_gguf(tmp_path / "mmproj.gguf", architecture="clip")
    assert isinstance(json.loads(cli("report", *tmp_path.glob("*.gguf"), "--device", "rpi5", "--json").stdout), dict)
    write_gguf(tmp_path / "novel.gguf", architecture="novel")
    out = cli("report", "*.gguf", "--device", "rpi5").stdout
    assert "novel.gguf: Architecture 'novel' is not known" in out.partition("\n\n")[0] and "mmproj" not in out


def test_a_file_with_no_tensors_or_too_long_a_name_is_refused_for_that(cli, tmp_path):
    assert "no tensors" in cli("report", write_gguf(tmp_path / "m.gguf", []), "--device", "rpi5", status=1).stderr
    message = cli("report", write_gguf(tmp_path / "m.gguf", [Tensor("n" * 64)]), "--device", "rpi5", status=1).stderr
    assert "llama.cpp cannot load it" in message and "damaged" not in message


def test_the_host_needs_no_compiler(cli, tmp_path):
    options = {"env": {"CC": "false", "LAYOUTC_CACHE": tmp_path / "cache"}}
    result = cli("report", write_gguf(tmp_path / "m.gguf"), "--json", **options)
    assert result.stderr.count("Measuring this host") == 1 and not cli("report", "m.gguf", **options).stderr
    figures = json.loads(result.stdout)
    assert figures["device"] == "host" and 0 < figures["decode"]["layoutc"]["tps"] <= figures["ceiling_tps"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("", 2, "Give a MODEL"),
        ("deepseek-v3 --size-gb 1", 2, "not both"),
        ("--size-gb 1 --memory lpddr4-3200", 2, "go together"),
        ("--size-gb 1 --kv-type q7", 2, "q8_0"),
        ("--size-gb 1 --memory sdram --bus-bits 16", 1, "as in lpddr4x-4266"),
        ("--size-gb 1 --device rpi-5", 1, "did you mean rpi5?"),
        ("llama-3.2-1b --device rpi5 --device rpi4 --draft nope.gguf", 1, "nope.gguf"),
        ("llama-3.1-7b", 1, "did you mean llama-3.1-8b?"),
        ("llama-3.1-8b:Q9", 1, "Q4_K_M"),
        ("--perf-stat missing.txt", 1, "missing.txt"),
        ("--size-gb 1 --bandwidth 1 --html no/such/folder.html", 1, "cannot write"),
    ],
)
def test_bad_input_gets_one_message(cli, arguments, status, message):
    result = cli("report", *arguments.split(), status=status)
    assert message in result.stderr and not result.stdout


def test_the_page_never_replaces_a_model(cli, tmp_path):
    before = write_gguf(tmp_path / "m.gguf").read_bytes()
    assert "that is a model" in cli("report", "m.gguf", "--bandwidth", 8, "--html", "m.gguf", status=1).stderr
    assert (tmp_path / "m.gguf").read_bytes() == before


def test_names_from_the_file_stay_text(tmp_path):
    tensors = [*usual_tensors(), Tensor(HOSTILE), Tensor(b"\xff.weight")]
    report = forecast(write_gguf(tmp_path / "<b>\x07.gguf", tensors, architecture=HOSTILE), "rpi5")
    html = render([report])
    page = Page(html)
    assert not {"script", "b", "link", "img"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert '<script>alert(1)</script>"\\x1b[2J{{7*7}}' in page.text and "blk.0.ffn_down.weight" in page.text
    assert all(char.isprintable() or char == "\n" for char in html + report.text())


@pytest.mark.parametrize("tensors", [[Tensor("position_embd.weight")], [Tensor("output.weight", shape=(256, 0))]])
def test_a_model_with_nothing_to_multiply_still_gets_a_page(tmp_path, tensors):
    report = forecast(write_gguf(tmp_path / "m.gguf", tensors), "rpi5")
    assert "decode" not in report.as_json() and "cannot pass" in render([report])


def test_rewrite_ends_with_the_report_of_its_output(tmp_path):
    result = rewrite(write_gguf(tmp_path / "m.gguf"), target="neon-dotprod", exclude=["ffn_down"])
    ended, later = after_rewrite(result.plan, "rpi5").as_json(), forecast(result.paths[0], "rpi5").as_json()
    assert ended["prefill"] == later["prefill"] != forecast(tmp_path / "m.gguf", "rpi5").as_json()["prefill"]


def test_the_first_lines_say_what_is_saved_and_what_stays_plain(tmp_path):
    def verdict(model):
        return forecast(model, "graviton4").text().partition("\n\n")[0]

    assert "of memory and" in verdict("llama-3.2-1b") and "stays plain" not in verdict("llama-3.2-1b")
    tensors = [Tensor("output.weight"), Tensor("blk.0.ffn_up.weight", "BF16", (256, 48))]
    assert "75% of the work, mainly BF16, stays plain" in verdict(write_gguf(tmp_path / "m.gguf", tensors))


def test_layouts_that_only_another_program_runs_are_not_forecast(tmp_path):
    plain = write_gguf(tmp_path / "m.gguf")
    theirs = rewrite(plain, for_ik_llama=True).paths
    assert forecast(theirs, "rpi5").as_json()["prefill"] == forecast(plain, "rpi5").as_json()["prefill"]


def test_kernels_for_another_architecture_are_not_forecast(tmp_path):
    plan = rewrite(write_gguf(tmp_path / "m.gguf"), target="avx2").plan
    figures = after_rewrite(plan, "rpi5").as_json()
    assert "decode" not in figures and "rewritten for avx2" in " ".join(figures["assumptions"])


def test_a_host_that_cannot_be_measured_does_not_fail_a_finished_rewrite(tmp_path, monkeypatch):
    def broken(refresh):
        raise OSError("no room in the cache")

    monkeypatch.setattr("layoutc.report.host.host_peaks", broken)
    result = CliRunner().invoke(rewrite_command, [str(write_gguf(tmp_path / "m.gguf"))])
    assert result.exit_code == 0 and "no gain report: no room in the cache" in result.stderr
    assert "layoutc run" in result.stdout
