"""llama-server takes one model, projector and draft from each subfolder of --models-dir, as they are listed."""

import json
import os
import re
from contextlib import nullcontext

import pytest

from layoutc.rewriter.router import router_warning
from tests.support.gguf_files import Tensor, write_gguf, write_shards
from tests.support.programs import server
from tests.support.rewriting import rewrite


@pytest.fixture
def warning(tmp_path, monkeypatch):
    """Rewrites a file of the folder, which then lists the output first or last."""
    scandir = os.scandir

    def run(name, last, *args, **options):
        result = rewrite(tmp_path / name, *args, **options)
        new = {path.name for path in result.paths}

        def listing(folder):
            return nullcontext(sorted(scandir(folder), key=lambda entry: (entry.name in new) == last))

        with monkeypatch.context() as patched:
            patched.setattr(os, "scandir", listing)
            return router_warning(result)

    return run


@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize("name", ["m.gguf", "mmproj-m.gguf", "mtp-m.gguf"])
def test_the_last_model_and_projector_win_and_the_first_draft(tmp_path, warning, name, last):
    for each in ("m.gguf", "mmproj-m.gguf", "mtp-m.gguf"):
        write_gguf(tmp_path / each)
    said = warning(name, last)
    if last != name.startswith("mtp-"):
        assert "--models-dir" in said and name.replace(".gguf", ".layoutc.gguf") in said
    else:
        assert said is None


def test_a_first_shard_beats_a_single_file(tmp_path, warning):
    first = write_shards(tmp_path)[0].name
    write_gguf(tmp_path / "m.gguf")
    assert warning("m.gguf", True) is None
    assert warning(first, True, shard=2) is None
    assert "model.layoutc-00001-of-00003.gguf" in warning(first, True)


def test_a_projector_spoils_a_folder_that_had_none(tmp_path, warning):
    write_gguf(tmp_path / "tower.bin", [Tensor("v.blk.0.attn_q.weight")], architecture="clip")
    assert warning("tower.bin", False, tmp_path / "mmproj.gguf") is None
    write_gguf(tmp_path / "m.gguf")
    assert "mmproj.gguf" in warning("tower.bin", False, tmp_path / "mmproj.gguf", force=True, target="avx2")


def test_it_is_silent_where_nothing_can_break(tmp_path, warning):
    write_gguf(tmp_path / "m.gguf")
    (tmp_path / "apart").mkdir()
    assert warning("m.gguf", True, dry_run=True) is None
    assert warning("m.gguf", True, tmp_path / "m.bin") is None
    assert warning("m.gguf", True, tmp_path / "apart") is None
    assert warning("m.gguf", True, tmp_path / "apart/second.gguf") is None
    assert warning("m.gguf", True, replace=True) is None


@pytest.mark.parametrize("variable", ["HOME", "LLAMA_ARG_MODELS_DIR"])
def test_it_is_silent_in_a_folder_that_is_no_subfolder(tmp_path, warning, monkeypatch, variable):
    write_gguf(tmp_path / "m.gguf")
    monkeypatch.setenv(variable, str(tmp_path))
    assert warning("m.gguf", True) is None


def test_the_command_says_it(cli, tmp_path):
    write_gguf(tmp_path / "m.gguf")
    result = cli("rewrite", "m.gguf", "-o", "mmproj.gguf", "--device", "rpi5", "--json")
    (said,) = json.loads(result.stdout)["warnings"]
    assert "--models-dir" in said and f"warning: {said}" in result.stderr


@pytest.mark.llama
def test_it_warns_of_just_the_folders_that_the_real_server_takes_an_output_from(tmp_path):
    warned = {}
    for number, name in enumerate(("a", "b", "c", "mmproj-d", "mmproj-e", "mtp-f", "mtp-g", "set1", "set2")):
        (folder := tmp_path / f"models/folder{number}").mkdir(parents=True)
        if "-" in name:
            write_gguf(folder / "main.gguf")
        plain = write_shards(folder, stem=name)[0] if "set" in name else write_gguf(folder / f"{name}.gguf")
        warned[folder.name] = bool(router_warning(rewrite(plain)))
    with server(tmp_path, "native", "--models-dir", tmp_path / "models") as request:
        commands = {each["id"]: " ".join(each["status"]["args"]) for each in request("/models")["data"]}
    assert warned == {name: bool(re.search(r"\.layoutc[-.]", commands[name])) for name in warned}
