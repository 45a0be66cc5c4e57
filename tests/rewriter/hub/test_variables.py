"""An empty variable counts as unset, as in llama.cpp."""

import os
import pwd
import subprocess
import sys

import pytest

EMPTY = dict.fromkeys(
    (
        *("LLAMA_CACHE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME", "HF_XET_CACHE"),
        *("MODEL_ENDPOINT", "HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"),
    ),
    "",
)


def printed_by(code, env):
    command = [sys.executable, "-c", f"from layoutc.rewriter.hub import repository\n{code}"]
    environment = os.environ | {name: str(value) for name, value in env.items()}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.split()


@pytest.mark.parametrize(
    ("variable", "cache"),
    [("HOME", ".cache/huggingface/hub"), ("XDG_CACHE_HOME", "huggingface/hub"), ("HF_HOME", "hub")],
)
def test_the_first_folder_that_is_named_holds_the_cache(reach, tmp_path, variable, cache):
    reach("download", EMPTY | {variable: tmp_path / "chosen"})
    assert list(tmp_path.rglob("models--user--small/snapshots")) == [
        tmp_path / "chosen" / cache / "models--user--small/snapshots"
    ]


def test_the_defaults_hold_where_all_are_empty():
    code = "from huggingface_hub import constants; print(constants.ENDPOINT, constants.HF_HUB_CACHE)"
    cache = os.path.join(pwd.getpwuid(os.getuid()).pw_dir, ".cache/huggingface/hub")
    assert printed_by(code, EMPTY | {"HF_ENDPOINT": "", "HOME": ""}) == ["https://huggingface.co", cache]


def test_they_are_unset_during_a_download_too(hub, reach, tmp_path):
    """hf_xet reads them only then."""
    code = """
import os, huggingface_hub
huggingface_hub.HfApi.hf_hub_download = lambda *_, **__: str("HF_XET_CACHE" in os.environ)
print(repository.open_repository("user/small", len).fetch("m.gguf"), "HF_XET_CACHE" in os.environ)
"""
    assert printed_by(code, hub.env | {"HF_XET_CACHE": ""}) == ["False", "True"]


def test_a_time_limit_that_is_no_number(reach):
    message = reach("info", {"HF_HUB_ETAG_TIMEOUT": "1.5"}, status=1).stderr
    assert "HF_HUB_ETAG_TIMEOUT" in message and len(message.splitlines()) == 1
