from collections import namedtuple

import pytest

from layoutc import rewriter
from layoutc.rewriter.sample import write_sample
from tests.support import llama
from tests.support.bridge import write_small_moe

Pair = namedtuple("Pair", "plain rewritten")


def _pair(folder, plain):
    return Pair(plain, rewriter.rewrite(plain, folder / "rewritten.gguf").paths[0])


@pytest.fixture(params=llama.BUILDS)
def build(request):
    llama.build_dir(request.param)
    return request.param


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """Dense, with a tied embedding table."""
    folder = tmp_path_factory.mktemp("sample")
    write_sample(folder / "plain.gguf")
    return _pair(folder, folder / "plain.gguf")


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    return _pair(folder, write_small_moe(folder / "plain.gguf"))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return _pair(tmp_path_factory.mktemp("gpt2"), llama.model("gpt2"))


@pytest.fixture(scope="session")
def smollm2(tmp_path_factory):
    return _pair(tmp_path_factory.mktemp("smollm2"), llama.model("smollm2-135m"))
