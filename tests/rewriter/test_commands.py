"""The four commands, as a user meets them."""

import json
import os
import pty
import shlex
import subprocess
import sys

import pytest

from layoutc.rewriter import stamp
from layoutc.rewriter.model import open_model
from tests.support.gguf_files import Tensor, usual_tensors, write_gguf, write_shards
from tests.support.rewriting import patch, rewritten

HOSTILE = "\x1b]0;x\x07\x9b2J\r\n[red]\u202e"


def test_from_the_sample_and_back(cli, tmp_path):
    make = [sys.executable, "-m", "layoutc.rewriter.sample", tmp_path / "my model.gguf"]
    subprocess.run(make, check=True)
    assert subprocess.run(make, capture_output=True).returncode == 1  # it never overwrites
    result = cli("rewrite", "my model.gguf", "--device", "rpi5")
    assert "Rewriting: done" in result.stderr and "100% of the quantised bytes" in result.stdout
    assert all(layout.name in result.stdout for layout in open_model(tmp_path / "my model.layoutc.gguf").layouts)
    assert "neon-dotprod" in result.stdout and "ceiling" in result.stdout
    assert "layoutc run -- llama-server -m 'my model.layoutc.gguf'\n" in result.stdout
    assert "layoutc bridge 'my model.layoutc.gguf' --device rpi5 -o liblayoutc.so\n" in result.stdout
    assert "nothing to do" in cli("rewrite", "my model.layoutc.gguf", "--device", "rpi5").stdout
    assert "OK" in cli("verify", "my model.layoutc.gguf", "--against", "my model.gguf").stdout
    assert "byte for byte" in cli("restore", "my model.layoutc.gguf", "-o", "back.gguf").stdout
    assert (tmp_path / "back.gguf").read_bytes() == (tmp_path / "my model.gguf").read_bytes()


def test_a_mac_is_given_its_own_commands(cli, tmp_path):
    write_gguf(tmp_path / "model.gguf")
    said = cli("rewrite", "model.gguf", "--device", "m4-max").stdout
    assert "-o liblayoutc.dylib\n" in said and "DYLD_INSERT_LIBRARIES=" in said and "LD_PRELOAD" not in said


def test_a_phone_is_told_of_the_ndk(cli, tmp_path):
    write_gguf(tmp_path / "model.gguf")
    assert "Android NDK" in cli("rewrite", "model.gguf", "--device", "snapdragon-8-gen-3", "--dry-run").stdout


def test_json(cli, tmp_path):
    shards = write_shards(tmp_path)
    options = ["--layout", "q4k_x4.layout", "--target", "neon-i8mm", "--bandwidth", 10, "-o", "arm.gguf", "--json"]
    planned = json.loads(cli("rewrite", *shards, *options, "--dry-run").stdout)
    assert planned["written"] == [] and sorted(tmp_path.iterdir()) == shards
    done = json.loads(cli("rewrite", *shards, *options, "--jobs", 2).stdout)
    assert done["written"] == planned["outputs"] and done["layouts"][0] == "q4k_x4"
    assert done["report"]["ceiling_tps"] > 0 and planned["would_write"] == done["written"]
    assert json.loads(cli("rewrite", *shards, *options, "--dry-run").stdout)["would_write"] == []
    assert (
        json.loads(cli("rewrite", *shards, *options, "--exclude", "attn_q", "--dry-run").stdout)["would_write"] is None
    )
    assert shlex.split(done["commands"]["run"])[-1] == "arm-00001-of-00003.gguf"
    listed = json.loads(cli("inspect", "arm-00002-of-00003.gguf", "--json").stdout)
    assert listed == {"tensors": planned["tensors"]}
    assert listed["tensors"][1] == {
        "name": "blk.0.attn_q.weight",
        "type": "Q4_K",
        "shape": [512, 32],
        "bytes": 9216,
        "layout": "q4k_x4",
        "reason": None,
    }


@pytest.mark.slow
def test_a_named_output_exists_whenever_the_exit_status_is_0(cli, tmp_path):
    options = ("rewrite", rewritten(write_gguf(tmp_path / "m.gguf")), "--device", "rpi5")
    assert not cli(*options, "--dry-run").stdout.startswith(f"Would write {tmp_path}")
    assert cli(*options, "--dry-run", "-o", "out").stdout.startswith("Would write out")
    result = cli(*options, "-o", "out")
    assert "nothing to do" in result.stdout + result.stderr and (tmp_path / "out").exists()


def test_start_up_imports_only_what_it_needs(cli, tmp_path):
    def imported(*arguments):
        log = cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": 1}).stderr
        return {line.rpartition("|")[2].strip() for line in log.splitlines()}

    assert not imported("--help") & {"numpy", "lark", "gguf", "rich", "cffi"}
    modules = imported("rewrite", write_gguf(tmp_path / "m.gguf"), "--device", "rpi5")
    assert "lark" in modules and not modules & {"rich", "jinja2"}


def test_ik_llama_needs_no_bridge(cli, tmp_path):
    output = cli("rewrite", write_gguf(tmp_path / "m.gguf"), "--for", "ik_llama", "--device", "rpi5").stdout
    assert "llama-server -m" in output and "layoutc run" not in output and "layoutc bridge" not in output


@pytest.mark.parametrize(
    ("status", "options"),
    [
        (2, ["--replace", "-o", "x"]),
        (2, ["--bandwidth", "nan"]),
        (2, ["--for", "ik_llama", "--layout", "q4k_x4.layout"]),
        (1, ["--device", "toaster"]),
        (1, ["--layout", "missing.layout"]),
        (1, ["-o", "x" * 300]),
        (1, ["second.gguf"]),
    ],
)
def test_bad_options_write_nothing(cli, tmp_path, status, options):
    model = write_gguf(tmp_path / "m.gguf")
    result = cli("rewrite", model, *options, status=status)
    assert not result.stdout and list(tmp_path.iterdir()) == [model]


@pytest.mark.slow
def test_text_from_a_file_never_drives_the_terminal(cli, tmp_path, monkeypatch):
    name = HOSTILE.encode() + b"\xff"
    tensors = [Tensor(name), Tensor(name + b"2", "F32"), *usual_tensors()]
    model = write_gguf(tmp_path / "m\x1b[2J\udcff.gguf", tensors, {"general.name": name}, architecture=name)
    write_gguf(tmp_path / "type.gguf", [Tensor(name, type_id=9999)])
    write_gguf(tmp_path / "keys.gguf", keys=[(name, 1), (name, 1)])
    with monkeypatch.context() as patched:
        real = stamp.encode_key
        hostile = lambda key, kind, value: real(key, kind, [HOSTILE] * 7 if key == "layoutc.reasons" else value)  # noqa: E731
        patched.setattr(stamp, "encode_key", hostile)
        damaged = rewritten(model, tmp_path / "damaged.gguf")
    patch(damaged, open_model(damaged).shards[0].header.data_start, b"??")
    for arguments in (
        ["rewrite", model, "--device", "rpi5"],
        ["rewrite", model, "--device", "rpi5", "--include", ".", "--dry-run", "--json"],
        ["inspect", damaged],
        ["inspect", damaged, "--json"],
        ["verify", damaged],
        ["rewrite", "type.gguf"],
        ["restore", "keys.gguf"],
    ):
        result = cli(*arguments, status=None)
        text = result.stdout + result.stderr
        assert text.replace("\n", "").isprintable() and "\n[red]" not in text and "[red]" in text, arguments


def test_a_terminal_gets_a_progress_bar(tmp_path):
    model = rewritten(write_gguf(tmp_path / "m.gguf"))
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "layoutc", "verify", model]
    subprocess.run(command, stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"})
    shown = os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert b"Verifying" in shown and b"\x1b[" in shown
