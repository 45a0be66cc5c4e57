"""A model with nothing to interleave is never copied."""

import json

import pytest

from layoutc import rewriter
from tests.support.gguf_files import Tensor, weight, write_gguf, write_shards
from tests.support.rewriting import contents, refused, rewrite, rewritten

FLOATS = [weight("attn_q", "F16"), weight("ffn_up", "F16")]


@pytest.mark.parametrize("options", [{}, {"output": "out.gguf"}, {"output": "."}, {"replace": True}, {"shard": 1}])
@pytest.mark.parametrize("split", [False, True])
def test_it_stops_wherever_the_output_would_go(tmp_path, monkeypatch, options, split):
    monkeypatch.chdir(tmp_path)
    path = write_shards(tmp_path, [FLOATS[:1], FLOATS[1:]])[0] if split else write_gguf(tmp_path / "m.gguf", FLOATS)
    with refused(tmp_path, "nothing to interleave", "F16", "layoutc run"):
        rewrite(path, force=True, **options)
    dry = rewrite(path, dry_run=True, **options)
    assert dry.would_write is None and "nothing to interleave" in dry.warnings[0]


def test_the_command(cli, tmp_path):
    write_gguf(tmp_path / "m.gguf", FLOATS)
    before, command = contents(tmp_path), ("rewrite", "m.gguf", "-o", "out.gguf", "--device", "rpi5")
    result = cli(*command, status=1)
    assert not result.stdout and result.stderr.count("\n") == 1 and "nothing to interleave" in result.stderr
    assert cli(*command, "--dry-run").stdout.startswith("Would write nothing.")
    assert json.loads(cli(*command, "--dry-run", "--json").stdout)["would_write"] is None
    assert contents(tmp_path) == before


def test_a_model_from_the_hub(cli, hub, tmp_path):
    hub.publish("user/repo", {"m.gguf": write_gguf(tmp_path / "floats.gguf", FLOATS)})
    assert "nothing to interleave" in cli("rewrite", "-hf", "user/repo", env=hub.env, status=1).stderr
    assert not list(tmp_path.glob("*.layoutc.gguf"))


def test_a_shard_with_nothing_is_written_for_the_sake_of_its_set(tmp_path):
    plain = write_shards(tmp_path, [FLOATS, [weight("ffn_down")]])
    assert len(rewrite(plain[0], shard=1).written) == 1
    assert rewriter.verify(rewrite(plain[0]).paths, against=plain[0]).tensors == 3


def test_the_reason_is_that_of_the_tensors_asked_for(tmp_path):
    tensors = [Tensor("v.blk.0.attn_q.weight", shape=(256, 64)), Tensor("a.gen.nar.blk.0.attn_q.weight")]
    path = write_gguf(tmp_path / "m.gguf", tensors, architecture="clip")
    with refused(tmp_path, "nothing to interleave", "by its place in the file"):
        rewrite(path, tmp_path / "out.gguf", include=[r"a\.gen"])
    with refused(tmp_path, "--include does not match", "Check the pattern"):
        rewrite(path, tmp_path / "out.gguf", include=["typo"])


def test_a_rewritten_model_with_every_tensor_left_out_is_sent_to_restore(tmp_path):
    path = rewritten(write_gguf(tmp_path / "m.gguf"))
    with refused(tmp_path, "--exclude matches", "layoutc restore"):
        rewrite(path, tmp_path / "out.gguf", exclude=["."])
