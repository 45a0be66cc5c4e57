"""Files that 89cef5c, the second release, wrote. Never regenerate them. tests/bridge/test_projectors.py runs two."""

import hashlib

import pytest

from layoutc import rewriter
from layoutc.rewriter.model import open_model
from tests.support import llama
from tests.support.bridge import assert_close, assert_says, driver, logits
from tests.support.folders import ROOT

DATA = ROOT / "tests/data/89cef5c"
SET = DATA / "set.layoutc-00001-of-00003.gguf"
VERSIONS = {  # of each shard
    SET.name: [1, 1, 2],
    "experts.layoutc.gguf": [2],
    "mmproj-vision.layoutc.gguf": [2],
    "mmproj-generator.layoutc.gguf": [2],
    "floats.layoutc.gguf": [1],  # these two have nothing interleaved, and are no longer written
    "vocabulary.layoutc.gguf": [1],
}
ORIGINALS = {name: digest for digest, name in map(str.split, (DATA / "originals.sha256").read_text().splitlines())}


@pytest.mark.parametrize("name", VERSIONS)
def test_it_opens_verifies_and_restores(tmp_path, name):
    assert [shard.stamp.version for shard in open_model(DATA / name).shards] == VERSIONS[name]
    verified = rewriter.verify(DATA / name)
    assert (verified.tensors, verified.unchecked) == (len(rewriter.inspect(DATA / name)), ())
    for path in rewriter.restore(DATA / name, tmp_path).paths:
        assert hashlib.sha256(path.read_bytes()).hexdigest() == ORIGINALS[path.name]


def test_they_hold_all_that_version_2_added():
    model = open_model(SET)
    later = {"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "NVFP4"}
    assert later <= {layout.format.name for layout in model.layouts}
    assert all(shard.stamp.has_header_checksum and shard.stamp.fingerprints for shard in model.shards)
    tensors = (*model.tensors, *open_model(DATA / "experts.layoutc.gguf").tensors)
    assert [each.name for each in tensors if each.last_rows] == ["token_embd.weight", "blk.0.ffn_up_exps.weight"]


@pytest.mark.llama
@pytest.mark.parametrize("build", llama.BUILDS)
def test_the_set_runs(tmp_path, build):
    plain = rewriter.restore(SET, tmp_path).paths[0]
    ours, result = logits(tmp_path, driver(build), SET)
    assert_says(result, "using", "kernels")
    assert_close(ours, logits(tmp_path, driver(build), plain, bridged=False)[0])
