"""Who is sent which token. A saved one follows huggingface_hub's rules, and a given one llama.cpp's."""

import pytest

from tests.support.hub import STEPS, TOKEN, serving

SAVED = "hf_" + "s" * 34


@pytest.fixture
def other(hub, reach, tmp_path):
    """A second server with the same files, for a user who has logged in."""
    hub.cache.parent.mkdir()
    hub.env["HF_TOKEN_PATH"].write_text(SAVED)
    with serving(tmp_path / "other") as server:
        server.repositories = hub.repositories
        yield server


@pytest.mark.parametrize(
    ("env", "token"),
    [
        ({}, SAVED),
        ({"MODEL_ENDPOINT": "{hub}/"}, SAVED),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, None),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_TOKEN": TOKEN}, TOKEN),
        ({"MODEL_ENDPOINT": "{hub}", "HF_ENDPOINT": "{other}"}, None),
        ({"MODEL_ENDPOINT": "{hub}", "HF_ENDPOINT": "{other}", "HUGGING_FACE_HUB_TOKEN": TOKEN}, None),
        ({"MODEL_ENDPOINT": "{hub}", "HF_ENDPOINT": "{other}", "HF_TOKEN": f"{TOKEN}\r\n"}, TOKEN),
    ],
)
def test_every_request_carries_only_the_token_that_is_meant_for_it(hub, other, reach, env, token):
    env = {name: value.format(hub=hub.address, other=other.address) for name, value in env.items()}
    reach("range", env)
    reach("download", env)
    assert set(hub.seen) == {(step, token) for step in STEPS} and not other.seen


@pytest.mark.parametrize("token", [SAVED, TOKEN])
def test_no_token_follows_a_redirect_to_another_server(hub, other, reach, token):
    hub.storage, env = other, {"HF_TOKEN": TOKEN} if token == TOKEN else {}
    reach("range", env)
    reach("download", env)
    assert {sent for _, sent in hub.seen} == {token} and set(other.seen) == {("range", None), ("download", None)}


def test_logging_in_is_not_advised_where_it_would_not_help(hub, other, reach):
    other.gated.add("user/small")
    message = reach("range", {"MODEL_ENDPOINT": other.address}, status=1).stderr
    assert "set HF_TOKEN" in message and "hf auth login" not in message
