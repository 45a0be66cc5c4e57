"""Files that release 0.1.0 wrote. Never regenerate them. tests/rewriter/test_format.py has a whole model."""

import hashlib
import shutil
from dataclasses import asdict

import pytest

from layoutc import rewriter
from layoutc.compiler.language.builtin import builtin_layout
from layoutc.report import forecast
from layoutc.runtime import schedules
from tests.release.promises import DATA

SHARDS = sorted(DATA.glob("shards/*.gguf"))
ORIGINAL_SHARDS = {
    "set-00001-of-00002.gguf": "0c198e04d7cf3b23b65151d6ab226769ede11b17b3cb06116aa6fa52bb6fff19",
    "set-00002-of-00002.gguf": "d0cb91cced97b7424f46000ffdd7350a76efd40230bb003c9c8f0f784849c8d0",
}


def layouts_in(model):
    return [choice.layout and choice.layout.name for choice in rewriter.inspect(model)]


def test_a_shard_set_verifies_and_restores(tmp_path):
    assert layouts_in(SHARDS[0]) == ["q4_k_r8c4", "q6_k_r8c4", None]
    verified = rewriter.verify(SHARDS[0])
    assert (verified.tensors, verified.unchecked) == (3, ())
    restored = rewriter.restore(SHARDS[0], tmp_path).paths
    assert {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in restored} == ORIGINAL_SHARDS


def test_a_file_for_ik_llama_verifies_and_restores(tmp_path):
    model, plain = DATA / "ik_llama.gguf", DATA / "plain.gguf"
    assert layouts_in(model) == ["q4_k_r4", "q6_k_r4", None]
    assert rewriter.verify(model, against=plain).tensors == 3
    assert rewriter.restore(model, tmp_path / "back.gguf").paths[0].read_bytes() == plain.read_bytes()


def test_a_saved_device_loads():
    report = forecast("llama-3.1-8b", DATA / "rpi5.toml").as_json()
    assert (report["bandwidth_gb_s"], report["threads"], report["fits"]) == (11.9, 4, True)
    assert report["peak_bandwidth_gb_s"] == pytest.approx(4.267 * 4)


def test_a_remembered_schedule_is_still_used(tmp_path, monkeypatch):
    shutil.copytree(DATA / "schedules", tmp_path / "schedules")
    monkeypatch.setenv("LAYOUTC_CACHE", str(tmp_path))
    saved = {"gemv_vectors": 3, "gemm_vectors": 2, "gemm_tokens": 6, "panel_bytes": 12288, "prefetch": 448}
    assert saved.items() <= asdict(schedules.schedule_for(builtin_layout("q4k_x4"), "neon-dotprod")).items()
