"""Which files a name stands for. The expectations follow llama.cpp's common/download.cpp."""

import pytest

from layoutc.errors import LayoutcError
from layoutc.rewriter.hub import choosing

FILES = [
    "README.md",
    "imatrix-Q4_K_M.gguf",
    "m-BF16.gguf",
    "m-F16.gguf",
    "m-Q8_0.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m-Q4_K_XL.gguf",
    "mmproj-m-F32.gguf",
    "mmproj-m-Q4_K_M.gguf",
    "mmproj-m-F16.gguf",
    "mtp-m-Q4_0.gguf",
    "mtp-m-Q4_K_M.gguf",
    "big/m-Q4_K_M-00002-of-00002.gguf",
    "big/m-Q4_K_M-00001-of-00002.gguf",
    "other/mmproj-Q8_0.gguf",
]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("", "big/m-Q4_K_M-00001-of-00002.gguf"),
        ("f16", "m-F16.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("Q4_K", None),
        ("Q4_0", None),
        ("(", None),
    ],
)
def test_a_tag_is_a_whole_word_of_a_models_name(tag, file):
    assert choosing.best_model(FILES, tag) == file


def test_with_no_tag_it_falls_back_to_q8_0_and_then_to_the_first():
    assert choosing.best_model(FILES[:6], "") == "m-Q8_0.gguf"
    assert choosing.best_model(FILES[:4], "") == "m-BF16.gguf"
    assert choosing.best_model(FILES[:2], "") is None


def test_every_model_has_a_tag_that_picks_it():
    tags = {file: choosing.name_for(FILES, file) for file in choosing.models_among(FILES)}
    assert list(tags.values()) == ["BF16", "F16", "Q8_0", "Q4_K_XL", "m-Q4_K_XL", "Q4_K_M"]


@pytest.mark.parametrize("name", ["", "repo", "a/b/c", "https://host/a/b", "a/b c", "/a"])
def test_other_names_are_refused(name):
    with pytest.raises(LayoutcError, match="USER/REPO"):
        choosing.split_name(name)
