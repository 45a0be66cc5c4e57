"""Which hub is asked, and with which token."""

import os
from typing import Literal

from layoutc.rewriter.hub.library import constants


def endpoint() -> str:
    return os.environ.get("MODEL_ENDPOINT", "").rstrip("/") or constants.ENDPOINT


def is_hugging_faces_choice() -> bool:
    """Its own tools know nothing of MODEL_ENDPOINT, so what they saved is not meant for that."""
    return endpoint() == constants.ENDPOINT


def token_to_send() -> str | Literal[False] | None:
    """A given one goes to any endpoint, as in llama.cpp. None leaves it to huggingface_hub, and False sends none."""
    given = "".join(os.environ.get("HF_TOKEN", "").split())
    return given or (None if is_hugging_faces_choice() else False)
