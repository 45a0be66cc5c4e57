"""`layoutc compare`: with the real llama.cpp, and with a script that answers as llama-bench does."""

import json
import signal
import subprocess
import sys

import pytest

from layoutc.rewriter import rewrite
from layoutc.rewriter.model import open_model
from tests.support import llama
from tests.support.bridge import write_small_moe
from tests.support.gguf_files import Tensor, write_gguf
from tests.support.rewriting import stored_bytes

BRIEF = ("--prompt", 40, "--generate", 2, "--context", 64, "--rounds", 2, "--threads", 2)

# Stock is best in prefill without repacking, and in decode without flash attention.
FAKE = f"""#!{sys.executable}
import json, os, sys
words = " ".join(sys.argv[1:])
if words == "--help":
    sys.exit(print("--device --repack"))
with open(os.path.join(os.path.dirname(sys.argv[0]), "calls"), "a") as calls:
    print(words, file=calls)
ours, plain, unfused = "LAYOUTC_KERNELS" in os.environ, "--repack 0" in words, "-fa 0" in words
if os.environ.get("NO_ROOM") and not (ours or plain):
    sys.exit("failed to allocate")
fast = os.environ.get("LAYOUTC_FAST") == "1"
stock = 10 if plain and unfused else 120 if plain else 100
prefill = 300 if fast else 240 if ".layoutc.gguf" in words else 180 if ours else stock
decode = 30 if ours else 1 if plain and unfused else 20 if unfused else 15
for speed in prefill, decode:
    print(json.dumps(dict(avg_ts=speed, build_commit="abc`|<b>", build_number=7)))
"""

# It aborts as ggml does, or says nothing of use, where its arguments hold $FAILS.
FAKE_PERPLEXITY = f"""#!{sys.executable}
import os, sys
words, how = " ".join(sys.argv[1:]), os.environ["HOW"]
fails = os.environ["FAILS"] in words
if fails and how == "aborts":
    print("/home/some one/src/vocab.cpp:12: no `tokenizer`", file=sys.stderr)
    sys.exit(134 if "GGML_NO_BACKTRACE" in os.environ else "#0 wait4 ()\\n[Inferior 1 (process 7) detached]")
if fails and how.startswith("is cut short") and not os.path.exists(sys.argv[0] + ".once"):
    sys.exit(open(sys.argv[0] + ".once", "w").close())
if how == "is cut short of text":
    sys.exit(print("tokenizes to only 9 tokens"))
print("perplexity over 1 chunks")
if "--kl-divergence" not in sys.argv:
    with open(sys.argv[0] + ".references", "a") as references:
        print(words, file=references)
    sys.exit(print("Final estimate: PPL = 1"))
fails = fails and how != "is cut short"
for label in () if fails and how == "is mute" else ("Mean KLD", "Same top p", "Mean PPL(Q)"):
    print(label, ":", "nan" if fails else 1, "± 0")
"""


@pytest.fixture
def folder(tmp_path):
    program = tmp_path / "llama.cpp/build/bin/llama-bench"
    program.parent.mkdir(parents=True)
    program.write_text(FAKE)
    program.chmod(0o755)
    write_gguf(tmp_path / "m.gguf", keys={"llama.context_length": 4096})
    return program.parent


def rows_of(markdown):
    cells = ([cell.strip() for cell in line.split("|")[1:-1]] for line in markdown.splitlines() if line.startswith("|"))
    return {row[0]: row[1:] for row in cells}


@pytest.mark.slow
def test_each_phase_meets_the_best_stock_setting(cli, folder, tmp_path):
    result = cli("compare", "m.gguf", "--llama-cpp", "llama.cpp", *BRIEF, "--kv-type", "q8_0/f16", "-o", "result")
    rows, ours = rows_of(result.stdout), ["240 ±0%", "2.00x", "300 ±0%", "2.50x", "180 ±0%", "1.50x"]
    assert rows["Prefill at context 64, tokens/s"] == ["120 ±0%", "--repack 0", *ours]
    assert rows["Decode at context 0, tokens/s"][:4] == ["20.0 ±0%", "-fa off", "30.0 ±0%", "1.50x"]
    assert "has no llama-perplexity" in result.stdout and "`` abc`|<b> (build 7) ``" in result.stdout
    assert (tmp_path / "result.md").read_text() == result.stdout and str(tmp_path) not in result.stdout
    figures = json.loads((tmp_path / "result.json").read_text())
    runs = {name: len(each["runs"]) for name, each in figures["contexts"][1]["decode_tps"].items()}
    assert runs.pop("--repack 0 -fa off") == 1 and set(runs.values()) == {2}
    calls = (folder / "calls").read_text().splitlines()
    assert all("-t 2 " in call and "-ctk q8_0 -ctv f16" in call for call in calls)
    assert any("-p 40 -n 2 -d 64" in call for call in calls)
    assert {path.name for path in tmp_path.iterdir()} == {"llama.cpp", "m.gguf", "result.md", "result.json"}


@pytest.mark.slow
def test_a_board_with_no_room_to_repack_and_a_model_that_is_rewritten_already(cli, folder, tmp_path):
    model = rewrite(tmp_path / "m.gguf").paths[0]
    options = ("--context", 0, "--rounds", 1, "--kv-type", "q8_0", "--json")
    figures = json.loads(cli("compare", model, "--llama-cpp", folder, *options, env={"NO_ROOM": 1}).stdout)
    assert list(figures["start_seconds"]) == ["--repack 0", "layoutc", "layoutc --fast", "layoutc, plain file"]
    assert "did not run with this setting: `default`" in figures["notes"][0]
    assert "-fa 0" not in (folder / "calls").read_text()


@pytest.fixture
def with_perplexity(cli, folder):
    (folder / "llama-perplexity").write_text(FAKE_PERPLEXITY, "utf-8")
    (folder / "llama-perplexity").chmod(0o755)
    arguments = ("compare", "m.gguf", "--llama-cpp", folder, "--context", 0, "--rounds", 1, "--kv-type", "q8_0")
    return lambda how, fails, status=0: cli(*arguments, "-o", "result", env={"HOW": how, "FAILS": fails}, status=status)


NOTES = {
    ("aborts", "--no-repack"): "failed with `--repack 0`. It said: `vocab.cpp:12: no 'tokenizer'`",
    ("aborts", ".layoutc.gguf"): "failed with `layoutc`.",
    ("is mute", "--kl"): "gave no figures with `default`.",
    ("gives NaN", "--kl"): "gave predictions that are not numbers with `default`.",
}


@pytest.mark.slow
@pytest.mark.parametrize(("how", "fails"), NOTES)
def test_the_speeds_outlast_a_failure_of_llama_perplexity(with_perplexity, tmp_path, how, fails):
    result = with_perplexity(how, fails)
    figures = json.loads((tmp_path / "result.json").read_text())
    assert rows_of(result.stdout)["Prefill at context 0, tokens/s"][2] == "240" and figures["answers"] is None
    assert len(figures["notes"]) == 2 and NOTES[how, fails] in figures["notes"][1]
    assert "leaves this model's head exact" in figures["notes"][0]
    assert "Inferior" not in result.stdout + result.stderr and "some one" not in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("run", ["--no-repack", ".layoutc.gguf"])
def test_a_run_that_loses_its_last_lines_is_repeated(with_perplexity, folder, tmp_path, run):
    with_perplexity("is cut short", run)
    assert (folder / "llama-perplexity.once").exists()
    assert (folder / "llama-perplexity.references").read_text().count("--no-repack") == 1
    assert json.loads((tmp_path / "result.json").read_text())["answers"]["kl_divergence"]["default"]["mean"] == 1


@pytest.mark.slow
def test_a_short_text_is_refused_though_a_run_loses_the_line_that_says_so(with_perplexity):
    assert "at least 256 tokens, not 9" in with_perplexity("is cut short of text", "--no-repack", status=1).stderr


@pytest.mark.slow
def test_no_speed_is_given_for_answers_that_only_layoutc_spoils(with_perplexity):
    result = with_perplexity("gives NaN", ".layoutc.gguf", status=1)
    assert "not numbers" in result.stderr and not result.stdout


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("", 2, "MODEL or -hf"),
        ("m.gguf --llama-cpp nowhere", 1, "llama-bench is not there"),
        ("absent.gguf", 1, "absent.gguf"),
        ("m.gguf --context 4000", 1, "at most 4,096 tokens"),
        ("m.gguf --kv-type q7", 1, "q8_0"),
        ("m.gguf --text absent.txt", 1, "absent.txt"),
        ("m.gguf --text m.gguf", 1, "plain text"),
        ("m.gguf -o notes", 1, "would overwrite"),
        ("m.gguf -o no/such/name", 1, "a folder that exists"),
        ("floats.gguf", 1, "floats.gguf"),
    ],
)
def test_bad_input_costs_no_waiting(cli, folder, tmp_path, arguments, status, words):
    write_gguf(tmp_path / "floats.gguf", [Tensor("output.weight", "F16")])
    (tmp_path / "notes.md").write_text("mine")
    result = cli("compare", "--llama-cpp", folder, *arguments.split(), status=status)
    assert words in result.stderr and not result.stdout and not (folder / "calls").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_copy(folder, tmp_path, number):
    command = [sys.executable, "-m", "layoutc", "compare", "m.gguf", "--llama-cpp", folder]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Trying"))
        process.send_signal(number)
        assert process.wait() == 128 + number
    assert {path.name for path in tmp_path.iterdir()} == {"llama.cpp", "m.gguf"}


@pytest.mark.llama
@pytest.mark.models
def test_the_real_llama_cpp_is_found_on_the_path(cli, tmp_path):
    model = write_small_moe(tmp_path / "moe.gguf")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/llama-server").symlink_to(llama.program("llama-server"))
    env = {"PATH": f"{tmp_path / 'bin'}:/usr/bin:/bin", "OMP_WAIT_POLICY": "passive"}
    (tmp_path / "notes.txt").write_text("A short text, as Notepad saves it.\r\n" * 9, "utf-16")
    options = ("--prompt", 40, "--generate", 2, "--context", 64, "--rounds", 1, "--chunks", 1)
    result = cli("compare", model, *options, "--text", "notes.txt", "-o", "result", env=env)
    figures = json.loads((tmp_path / "result.json").read_text())
    assert [each["context"] for each in figures["contexts"]] == [0, 64]
    assert figures["answers"], figures["notes"]
    assert 100 <= figures["answers"]["tokens"] < 512 and figures["answers"]["text"] == "notes.txt"
    assert figures["answers"]["kl_divergence"]["layoutc"]["mean"] < 0.05
    assert figures["answers"]["same_top_token_percent"]["layoutc"]["mean"] > 60
    assert {"KL divergence", "Peak memory, MiB", "Start, seconds"} <= set(rows_of(result.stdout))

    (tmp_path / "notes.txt").write_text("Too short.")
    assert "at least 256" in cli("compare", model, *options, "--text", "notes.txt", env=env, status=1).stderr


@pytest.mark.llama
@pytest.mark.models
def test_a_real_model_with_no_tokenizer_gets_its_speeds(cli, tmp_path):
    model = write_small_moe(tmp_path / "moe.gguf")
    opened, data = open_model(model), stored_bytes(model)
    keys = {name: value for name, value in opened.metadata.items() if name.startswith("llama.")}
    words = next(each.rows for each in opened.tensors if each.name == "token_embd.weight")
    tensors = [Tensor(each.name, each.type.name, each.shape, data[each.name]) for each in opened.tensors]
    write_gguf(tmp_path / "mute.gguf", tensors, keys | {"tokenizer.ggml.model": "none", "llama.vocab_size": words})
    options = ("--prompt", 8, "--generate", 2, "--context", 0, "--rounds", 1, "--threads", 1, "--json")
    result = cli("compare", "mute.gguf", "--llama-cpp", llama.program("llama-bench"), *options)
    figures = json.loads(result.stdout)
    assert figures["answers"] is None and figures["contexts"][0]["decode_tps"]["layoutc"]["median"] > 0
    (note,) = (each for each in figures["notes"] if "llama-perplexity" in each)
    assert "Tokenizer not initialized" in note and "/" not in note
