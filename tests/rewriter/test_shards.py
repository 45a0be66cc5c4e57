"""Sets of shards, and the names of outputs."""

import os
import re
import shutil
import subprocess

import pytest

from layoutc import rewriter
from layoutc.rewriter.model import open_model
from layoutc.rewriter.sample import write_sample
from tests.support import llama
from tests.support.bridge import mock
from tests.support.gguf_files import Tensor, usual_tensors, write_gguf, write_shards
from tests.support.rewriting import contents, refused, rewrite, rewritten


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path)


def read(paths):
    return [path.read_bytes() for path in paths]


def test_any_shard_or_a_glob_names_the_set(shards, tmp_path):
    for given in (shards[1], str(shards[2]), shards[::-1], tmp_path / "model-*.gguf"):
        assert [shard.path for shard in open_model(given).shards] == shards


def test_a_set_comes_back(shards, tmp_path):
    result = rewrite(shards[1], jobs=3)
    assert [path.name for path in result.paths] == [f"model.layoutc-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
    assert rewriter.verify(result.paths[2], against=shards[0], jobs=2).tensors == 5
    assert read(rewriter.restore(result.paths[1], tmp_path / "back.gguf").paths) == read(shards)


def test_an_original_that_is_split_differently_verifies(shards, tmp_path):
    assert rewriter.verify(rewritten(shards), against=write_gguf(tmp_path / "merged.gguf")).tensors == 5


@pytest.mark.parametrize("name", ["out.gguf", "out", "out-00001-of-00003.gguf", "out-00002-of-00009.gguf"])
def test_the_shard_ending_comes_last(shards, tmp_path, name):
    assert rewritten(shards, tmp_path / name) == tmp_path / "out-00001-of-00003.gguf"


def test_the_plan_is_made_over_the_whole_set(tmp_path):
    table = [Tensor("token_embd.weight")]
    untied = write_shards(tmp_path, [table, [Tensor("output.weight")]], stem="untied")
    tied = write_shards(tmp_path, [[], table], stem="tied")
    folded = write_shards(tmp_path, [[], table], {"prism.hadamard.version": 1}, stem="folded")
    plans = [rewrite(paths, shard=1, dry_run=True).plan for paths in (untied, tied, folded)]
    assert [bool(plan.choices[0].layout) for plan in plans] == [False, True, False]


def test_alignment_is_per_shard(shards, tmp_path):
    (tmp_path / "other").mkdir()
    shutil.copy(write_shards(tmp_path / "other", alignment=4096)[1], shards[1])
    assert read(rewriter.restore(rewritten(shards), tmp_path / "back.gguf").paths) == read(shards)


def test_broken_sets_are_refused(shards, tmp_path):
    other = write_gguf(tmp_path / "model-other.gguf")
    with refused(tmp_path, "model-other.gguf", "not a shard of the same model"):
        rewrite(tmp_path / "model-*.gguf")
    with refused(tmp_path, "no shard 4"):
        rewrite(shards, shard=4)
    shards[1].replace(other)
    with refused(tmp_path, "model-00002-of-00003.gguf", "missing"):
        rewrite(shards[0])
    with refused(tmp_path, "model-other.gguf", "one of 3 shards"):
        rewrite(other)
    shutil.copy(shards[2], shards[1])
    with refused(tmp_path, "not shard 2 of 3"):
        rewrite(shards[0])
    shutil.copy(write_shards(tmp_path, [[], usual_tensors()[:1], []], stem="short")[1], shards[1])
    with refused(tmp_path, "should hold 5 tensors"):
        rewrite(shards[0])


def test_a_sibling_shard_is_never_the_output(shards, tmp_path):
    os.link(shards[2], tmp_path / "out-00001-of-00003.gguf")
    for output in (shards[1], tmp_path / "model.gguf", tmp_path / "out.gguf"):
        with refused(tmp_path, "same file as the input"):
            rewrite(shards[0], output, force=True)


def test_shards_are_independent_and_a_rerun_skips_the_finished(shards, tmp_path):
    whole = read(rewrite(shards, tmp_path / "whole.gguf").paths)
    (second,) = rewrite(shards, shard=2).written
    inode = second.stat().st_ino
    result = rewrite(shards)
    assert result.written == (result.paths[0], result.paths[2]) and second.stat().st_ino == inode
    assert read(result.paths) == whole
    assert rewrite(shards).written == ()


def test_a_shard_of_another_fine_tune_is_not_taken_for_finished(shards, tmp_path):
    rewrite(shards, shard=3)
    tensors = usual_tensors()
    tensors[3].data = bytes(tensors[3].size)
    write_shards(tmp_path, [[], tensors[:2], tensors[2:]])
    with refused(tmp_path, "00003-of-00003", "--force"):
        rewrite(shards)
    rewriter.verify(rewritten(shards, force=True), against=shards)


def test_a_half_replaced_set_is_resumed_or_restored(shards, tmp_path):
    whole, before = read(rewrite(shards, tmp_path / "whole.gguf").paths), contents(tmp_path)
    rewrite(shards, replace=True, shard=2)
    assert rewriter.verify(shards).unchecked == (shards[0], shards[2])
    assert [bool(choice.layout) for choice in rewriter.inspect(shards)] == [False, True, False, False, False]
    assert rewriter.restore(shards, replace=True).written == (shards[1],)
    assert contents(tmp_path) == before

    rewrite(shards, replace=True, shard=2)
    assert read(rewriter.restore(shards).paths) == [before[path] for path in shards]
    assert rewrite(shards, replace=True).written == (shards[0], shards[2])
    assert read(shards) == whole


@pytest.mark.llama
def test_a_half_replaced_set_runs(tmp_path, cli):
    write_sample(tmp_path / "sample.gguf")
    split = [llama.program("llama-gguf-split"), "--split-max-tensors", "8", "sample.gguf", "set"]
    subprocess.run(split, cwd=tmp_path, check=True, capture_output=True)
    first = tmp_path / "set-00001-of-00003.gguf"
    (tmp_path / "text").write_text("the row of a tile is a block of bits " * 8)
    perplexity = [llama.program("llama-perplexity"), "-m", first, "-f", "text", "-c", 64, "-b", 64, "-t", 1]

    def measured():
        result = cli("run", "--", *perplexity, env=mock("DRAIN_LOG", bridged=False))
        return float(re.search(r"PPL = (\S+)", result.stdout + result.stderr)[1])

    plain = measured()
    assert rewriter.rewrite(first, replace=True, shard=2).written
    assert measured() == pytest.approx(plain, rel=0.05)


@pytest.mark.parametrize(
    ("name", "there", "back"),
    [
        ("m.Q4_K_M.gguf", "m.Q4_K_M.layoutc.gguf", "m.Q4_K_M.gguf"),
        ("M.GGUF", "M.layoutc.gguf", "M.gguf"),
        ("model.bin", "model.bin.layoutc.gguf", "model.bin.gguf"),
        ("a [1]* 模型\n.gguf", "a [1]* 模型\n.layoutc.gguf", "a [1]* 模型\n.gguf"),
        ("m-00001-of-00001.gguf", "m.layoutc-00001-of-00001.gguf", "m-00001-of-00001.gguf"),
        ("n" * 240, "n" * 240 + ".layoutc.gguf", "n" * 240 + ".gguf"),
    ],
    ids=range(6),
)
def test_default_names(tmp_path, name, there, back):
    original = write_gguf(tmp_path / name)
    data = original.read_bytes()
    assert rewritten(original) == tmp_path / there
    original.unlink()
    assert rewriter.restore(tmp_path / there).paths == (tmp_path / back,)
    assert (tmp_path / back).read_bytes() == data
