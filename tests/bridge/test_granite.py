"""A published mixture of experts, whose stock graph all but fills llama.cpp's budget of nodes. It is a 2.7 GB download.

MoE accuracy is judged here: random experts are so alike that rounding alone makes tokens change between them.
"""

import pytest

from layoutc import rewriter
from tests.support import llama
from tests.support.programs import KL_MARGIN, Divergence, server

pytestmark = [pytest.mark.sweep, pytest.mark.llama, pytest.mark.models]


@pytest.fixture(scope="module")
def plain():
    return llama.model("granite-moe")


@pytest.fixture(scope="module")
def rewritten(plain, tmp_path_factory):
    path = rewriter.rewrite(plain, tmp_path_factory.mktemp("granite") / "rewritten.gguf").paths[0]
    yield path
    path.unlink()


# With both K and V quantised, or K quantised and no flash attention, stock llama.cpp overruns its budget too.
@pytest.mark.parametrize("flags", ["", "-fa off", "-fa on", "-ctk q8_0", "-ctk q4_0", "-fa off -np 4"])
def test_the_server_answers(tmp_path, build, rewritten, flags):
    prompt = "Rome is in Italy. " * 8 + "The capital of France is"
    with server(tmp_path, build, "-m", rewritten, *flags.split()) as request:
        assert "Paris" in request("/completion", {"prompt": prompt, "n_predict": 8, "temperature": 0})["content"]


def test_it_diverges_no_more_than_llama_cpps_two_paths(tmp_path, plain, rewritten):
    divergence = Divergence(tmp_path, "native", plain, 24)
    ours = divergence(rewritten), divergence(plain), divergence(plain, "--no-repack")
    assert max(ours) <= KL_MARGIN * divergence(plain, bridged=False)
