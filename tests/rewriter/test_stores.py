"""Other programs' stores are read, and never written."""

import os
from pathlib import Path

import pytest

from layoutc import rewriter
from layoutc.measure.compare.forms import both_forms
from layoutc.rewriter.model import open_model
from tests.support.gguf_files import weight, write_gguf, write_shards
from tests.support.rewriting import contents, refused, rewrite, rewritten

VARIABLES = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "LLAMA_CACHE",
    "OLLAMA_MODELS",
    "XDG_CACHE_HOME",
    "LMSTUDIO_HOME",
)
REPOSITORY = "hub/models--org--repo"


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    """The current folder, for a user with an empty home and no settings."""
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(made(tmp_path / "home")))
    monkeypatch.chdir(made(tmp_path / "work"))
    return tmp_path / "work"


def made(folder):
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@pytest.fixture
def cached(tmp_path):
    """A link in a snapshot, as a download leaves it."""
    blob = write_gguf(made(tmp_path / REPOSITORY / "blobs") / ("ab" * 32))
    made(tmp_path / REPOSITORY / "refs")
    link = made(tmp_path / REPOSITORY / "snapshots" / ("c" * 40)) / "m-Q4_K_M.gguf"
    link.symlink_to(os.path.relpath(blob, link.parent))
    return link


def test_the_output_goes_to_the_current_folder_and_the_user_is_told(cli, cached, work, tmp_path):
    before = contents(tmp_path / "hub")
    result = cli("rewrite", cached, "--device", "rpi5", cwd=work)
    output = work / "m-Q4_K_M.layoutc.gguf"
    assert "Hugging Face cache" in result.stderr and str(output) in result.stderr
    assert rewriter.verify(output, against=cached).tensors == 5 and contents(tmp_path / "hub") == before


def test_from_inside_the_store_it_goes_home(cached, tmp_path, monkeypatch):
    monkeypatch.chdir(cached.parent)
    assert rewritten(cached.name) == tmp_path / "home/m-Q4_K_M.layoutc.gguf"


def test_a_blob_a_set_in_a_subfolder_and_a_restore(cached, work, tmp_path):
    shards = write_shards(made(cached.parent / "Q4_K_M"))
    stray = rewritten(cached).rename(cached.with_name("stray.layoutc.gguf"))
    before = contents(tmp_path / "hub")
    for result in (rewrite(cached.resolve()), rewrite(shards), rewriter.restore(stray)):
        assert {path.resolve().parent for path in result.written} == {work} and "Hugging Face" in result.warnings[0]
    with refused(tmp_path, "--replace", "Hugging Face"):
        rewrite(shards, replace=True)
    assert contents(tmp_path / "hub") == before


@pytest.mark.parametrize("name", [f"{REPOSITORY}/snapshots/c/m.gguf", "ollama/blobs/sha256-abc"])
def test_a_store_may_be_given_its_own_bytes_back(tmp_path, work, name):
    original, stored = write_gguf(work / "m.gguf"), made((tmp_path / name).parent) / Path(name).name
    rewritten(original).rename(stored)
    assert rewriter.restore(stored, replace=True).written == (stored,)
    assert contents(stored.parent) == {stored: original.read_bytes()}


def test_another_programs_types_are_not_rescued_in_a_store(cached, tmp_path):
    foreign = write_gguf(cached.with_name("r4.gguf"), [weight("attn_q")])
    header = open_model(foreign).shards[0].header
    record = header.records[0]
    foreign.write_bytes(foreign.read_bytes().replace(record.encode(record.type_id), record.encode(212)))
    with refused(tmp_path, "--replace", "Hugging Face"):
        rewriter.restore(foreign, replace=True)


def test_no_way_into_the_store_is_open(cached, work, tmp_path):
    shared = write_gguf(made(tmp_path / "hub/blobs/ab") / ("ab" * 32))
    Path("into").symlink_to(cached.parent)
    (cached.parent / "outward").symlink_to(made(tmp_path / "other disk"))
    model = rewritten(cached)
    for output in (cached.parent, "into", "into/x.gguf", "into/../x.gguf", cached.parent / "outward", shared.parent):
        for call in (rewrite, rewriter.restore):
            with refused(tmp_path, "Hugging Face"):
                call(model, output, force=True)
    for path in (cached, cached.resolve(), shared, "into/m-Q4_K_M.gguf"):
        with refused(tmp_path, "Hugging Face"):
            rewrite(path, replace=True)


def test_a_repository_that_was_moved_is_known_by_its_folders(cached, work, tmp_path):
    moved = (tmp_path / REPOSITORY).rename(tmp_path / "big")
    assert rewritten(next(moved.glob("snapshots/*/*.gguf"))).resolve().parent == work


def test_the_users_own_link_keeps_its_output_beside_it(cached, tmp_path):
    link = made(tmp_path / "mine") / "m.gguf"
    link.symlink_to(cached)
    result = rewrite(link)
    assert result.paths == (tmp_path / "mine/m.layoutc.gguf",) and result.warnings == ()


@pytest.mark.parametrize(
    ("variable", "folder", "store"),
    [
        (None, "home/.cache/llama.cpp", "llama.cpp"),
        (None, "home/Library/Caches/llama.cpp", "llama.cpp"),
        (None, "home/.cache/huggingface/hub", "Hugging Face"),
        (None, "home/.ollama/models", "Ollama"),
        (None, "home/.lmstudio/models/org/repo", "LM Studio"),
        (None, "home/.cache/lm-studio/models/org/repo", "LM Studio"),
        ("LMSTUDIO_HOME", "root/models/org/repo", "LM Studio"),
        ("XDG_CACHE_HOME", "root/llama.cpp", "llama.cpp"),
        ("XDG_CACHE_HOME", "root/huggingface/hub/any", "Hugging Face"),
        ("LLAMA_CACHE", "root", "llama.cpp"),
        ("HF_HUB_CACHE", "root", "Hugging Face"),
        ("HUGGINGFACE_HUB_CACHE", "root", "Hugging Face"),
        ("HF_HOME", "root/hub", "Hugging Face"),
        ("OLLAMA_MODELS", "root/blobs", "Ollama"),
    ],
)
def test_stores_that_only_their_place_gives_away(tmp_path, work, monkeypatch, variable, folder, store):
    model = write_gguf(made(tmp_path / folder) / "m.gguf")
    if variable:
        (tmp_path / "link").symlink_to(tmp_path / "root")
        monkeypatch.setenv(variable, str(tmp_path / "link"))
    for options in ({"replace": True}, {"output": model.parent}):
        with refused(tmp_path, store):
            rewrite(model, **options)
    assert rewritten(model).resolve().parent == work


def test_lm_studio_is_followed_to_where_it_was_moved(tmp_path, work):
    pointer, model = tmp_path / "home/.lmstudio-home-pointer", write_gguf(made(work / "models/org") / "m.gguf")
    for useless in (b"", b"\xff\0"):
        pointer.write_bytes(useless)
        assert rewritten(model).parent == model.parent
    pointer.write_text(f"{work}\n")
    assert rewritten(model).resolve().parent == work


def test_a_cache_on_a_whole_disk_leaves_the_users_folders_free(tmp_path, monkeypatch):
    for name in VARIABLES:
        monkeypatch.setenv(name, str(tmp_path))
    folder = made(tmp_path / "snapshots/mine")
    assert rewritten(write_gguf(folder / "m.gguf")).parent == folder


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("name", [f"{REPOSITORY}/snapshots/c/m.gguf", "ollama/blobs/sha256-abc"])
def test_compare_makes_its_copy_outside_the_store(tmp_path, work, monkeypatch, name, inside):
    model = write_gguf(made((tmp_path / name).parent) / Path(name).name)
    monkeypatch.chdir(model.parent if inside else work)
    before = contents(tmp_path)
    with both_forms(open_model(model), lambda done, total: None) as forms:
        assert forms.rewritten.parents[1] == (tmp_path / "home" if inside else work) and forms.rewritten.exists()
    assert contents(tmp_path) == before
