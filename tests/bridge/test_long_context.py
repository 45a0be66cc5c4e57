"""A published model, 4,096 tokens in. scripts/sweep.sh runs it."""

import pytest

from layoutc import rewriter
from tests.support import llama
from tests.support.programs import KL_MARGIN, Divergence

pytestmark = [pytest.mark.sweep, pytest.mark.llama, pytest.mark.models]


@pytest.fixture(scope="module")
def plain():
    return llama.model("smollm2-135m")


@pytest.fixture(scope="module")
def divergence(plain, tmp_path_factory):
    return Divergence(tmp_path_factory.mktemp("long"), "native", plain, 1, "-fa", "off", context=4096)


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_our_attention_diverges_no_more_than_llama_cpps_own(tmp_path, plain, divergence, cache):
    options = ("-fa", "on", "-ctk", cache, "-ctv", cache)
    theirs = divergence(plain, *options, bridged=False)
    assert divergence(plain, *options, LAYOUTC_ATTENTION="always", LAYOUTC_PLAIN="off") <= KL_MARGIN * theirs
    assert divergence(rewriter.rewrite(plain, tmp_path / "rewritten.gguf").paths[0], *options) <= KL_MARGIN * theirs
