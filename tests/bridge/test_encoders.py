"""A real embedding model and a real reranker in llama-server, with their outputs held to stock's."""

import json
import shutil

import numpy as np
import pytest

from layoutc import rewriter
from layoutc.measure.bench_llama import LAYOUTC, PLAIN, Contender
from layoutc.measure.compare.server import serving
from tests.support import llama
from tests.support.bridge import needs_vectors

pytestmark = [pytest.mark.llama, pytest.mark.models, needs_vectors]

TEXTS = [
    "How many people live in Berlin? That is what a visitor to the capital of Germany may well want to know first.",
    "Berlin has about three and a half million people, which makes it the largest city of Germany, ahead of Hamburg.",
    "A cat sat on the mat.",
    "The cat was sitting on a rug.",
    "Interleaving the rows of a matrix lets dot instructions run at full speed, and costs nothing once it is done.",
]
OPTIONS = ("-c", "512", "-b", "512", "-ub", "512", "-np", "4", "--kv-unified")


def outputs(model, case, ranks=False, **environment):
    """Of the texts together, and then each alone."""
    with serving(llama.program("llama-server"), Contender(case, model, 1, environment, OPTIONS), ranks) as server:
        together, _ = server.outputs(TEXTS)
        assert ("layoutc: using" in server.said) == (case == LAYOUTC)
        return together, None if ranks else np.concatenate([server.outputs([text])[0] for text in TEXTS])


def distance(a, b):
    return np.linalg.norm(a - b, axis=1).max()


def test_embeddings_are_stocks_whatever_shares_their_batch(tmp_path):
    plain = llama.model("minilm", "F16")
    theirs, _ = outputs(plain, PLAIN)
    assert theirs[2] @ theirs[3] > 0.6 > 0.2 > theirs[2] @ theirs[1]  # the model works
    for model in (plain, rewriter.rewrite(plain, tmp_path, include=["blk"]).paths[0]):
        together, alone = outputs(model, LAYOUTC)
        assert distance(together, theirs) < 0.003 and distance(together, alone) < 0.003
    assert distance(outputs(plain, LAYOUTC, LAYOUTC_FAST="1")[0], theirs) < 0.08


def test_a_reranker_gives_stocks_scores():
    model = llama.model("minilm-reranker", "F16")
    theirs, ours = (outputs(model, case, ranks=True)[0] for case in (PLAIN, LAYOUTC))
    assert min(theirs[:2]) > max(theirs[2:]) and distance(ours, theirs) < 0.02


def test_compare_gives_texts_a_second_and_distances(cli, tmp_path):
    shutil.copy(llama.model("minilm", "F16"), tmp_path / "m.gguf")
    (tmp_path / "notes.txt").write_text(TEXTS[0] + TEXTS[1])
    options = ("--llama-cpp", llama.program("llama-server"), "--text", "notes.txt", "--threads", 1, "--rounds", 1)
    table = cli("compare", "m.gguf", *options, "-o", "result").stdout
    figures = json.loads((tmp_path / "result.json").read_text())
    assert "Texts a second" in table and "Mean distance between embeddings" in table and str(tmp_path) not in table
    assert figures["texts_per_second"]["layoutc"]["median"] > 0 and figures["settings"]["tokens"] > 40
    assert 0 < figures["distance"]["layoutc"]["most"] < 0.003
    assert {path.name for path in tmp_path.iterdir()} == {"m.gguf", "notes.txt", "result.json", "result.md"}

    (tmp_path / "notes.txt").write_text(" \n")
    assert "holds no text" in cli("compare", "m.gguf", *options, status=1).stderr


def test_a_server_that_cannot_load_the_model_is_quoted(cli, tmp_path):
    model = tmp_path / "m.gguf"
    model.write_bytes(llama.model("minilm", "F16").read_bytes().replace(b"bert.block_count", b"bert.block_cOunt"))
    assert "failed on" in cli("compare", model, "--llama-cpp", llama.program("llama-server"), status=1).stderr
