"""huggingface_hub, which would take an empty variable for a value. Import it only from here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from layoutc.errors import LayoutcError

__all__ = ["HfApi", "RepoFile", "constants", "empty_as_unset", "errors", "hf_hub_url", "utils"]
_ITS_VARIABLES = ("HF_", "HUGGING", "XDG_CACHE_HOME", "HOME")


@contextmanager
def empty_as_unset() -> Iterator[None]:
    """As in llama.cpp. They come back afterwards, for the programs that we start."""
    empty = {name: "" for name, value in os.environ.items() if not value and name.startswith(_ITS_VARIABLES)}
    for name in empty:
        del os.environ[name]
    try:
        yield
    finally:
        os.environ.update(empty)


with empty_as_unset():
    try:
        from huggingface_hub import constants
    except ValueError as error:
        raise LayoutcError(
            f"a Hugging Face variable cannot be read ({error}). "
            "HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT take whole seconds, and HF_ENDPOINT an address."
        ) from None
    from huggingface_hub import HfApi, errors, hf_hub_url, utils
    from huggingface_hub.hf_api import RepoFile
