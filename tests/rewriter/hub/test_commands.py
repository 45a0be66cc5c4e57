"""`-hf`, against a mock hub."""

import json
import socket

import pytest
from gguf import GGUFValueType as Kind

from tests.support.gguf_files import usual_tensors, weight, write_gguf, write_shards
from tests.support.hub import TOKEN

VOCABULARY = {"tokenizer.ggml.tokens": (Kind.STRING, [f"token {n}" for n in range(40_000)])}


@pytest.fixture
def model(tmp_path, hub):
    """Its header takes several requests, and is a small part of it."""
    path = write_gguf(tmp_path / "m.gguf", [*usual_tensors(), weight("ffn_up", shape=(4096, 4096))], VOCABULARY)
    hub.publish("user/repo", {"README.md": b"#", "m-Q8_0.gguf": b"not this one", "m-Q4_K_M.gguf": path})
    return path


@pytest.fixture
def shards(tmp_path, hub):
    paths = write_shards(tmp_path, stem="s-Q6_K")
    hub.publish("user/set", {f"Q6_K/{path.name}": path for path in paths})
    return paths


def test_inspect_reads_only_the_header(cli, hub, model):
    assert cli("inspect", "-hf", "user/repo", "--json", env=hub.env).stdout == cli("inspect", model, "--json").stdout
    assert hub.sent < model.stat().st_size / 5 and not hub.cache.exists()


def test_inspect_reads_every_shard(cli, hub, shards):
    assert cli("inspect", "-hf", "user/set:q6_k", env=hub.env).stdout == cli("inspect", shards[0]).stdout


def test_report_compares_a_repositorys_models_by_their_headers(cli, hub, model, tmp_path):
    files = {"m-Q4_K_M.gguf": model, "m-Q2_K.gguf": write_gguf(tmp_path / "small.gguf"), "m-Q8_0.gguf": b"broken"}
    hub.publish("user/repo", files | {"mmproj-f16.gguf": b"no model"})
    result = cli("report", "-hf", "user/repo", "--device", "rpi5", env=hub.env)
    assert "user/repo:Q2_K replies soonest" in result.stdout and "left out: user/repo/m-Q8_0.gguf" in result.stderr
    assert [line.split()[0] for line in result.stdout.split("\n\n")[2].splitlines()] == ["model", "Q2_K", "Q4_K_M"]
    assert hub.sent < model.stat().st_size / 4 and not hub.cache.exists()
    remote, local = (
        json.loads(cli("report", *each, "--device", "rpi5", "--json", env=hub.env).stdout)
        for each in (["-hf", "user/repo:q4_k_m"], [model])
    )
    assert remote == local | {"model": "user/repo:Q4_K_M"}


def test_rewrite_fetches_once_and_then_works_offline(cli, hub, shards, tmp_path):
    assert "Would write s-Q6_K.layoutc-00001" in cli("rewrite", "-hf", "user/set", "--dry-run", env=hub.env).stdout
    assert not hub.cache.exists()
    arguments = ("rewrite", "-hf", "user/set", "--bandwidth", 10, "--json")
    first = cli(*arguments, env=hub.env)
    assert first.stderr.count("fetching user/set/Q6_K/") == 3
    cli("verify", json.loads(first.stdout)["outputs"][0], "--against", shards[0])
    assert not list(hub.cache.rglob("*layoutc*"))
    hub.sent = 0
    assert json.loads(cli(*arguments, env=hub.env).stdout)["written"] == [] and hub.sent == 0
    hub.status = 503
    assert "Using what is in the cache" in cli("inspect", "-hf", "user/set", env=hub.env).stderr
    offline = hub.env | {"HF_HUB_OFFLINE": 1}
    assert cli("inspect", "-hf", "user/set", env=offline).stderr == ""
    assert "cached part" in cli("inspect", "-hf", "user/set:Q8_0", env=offline, status=1).stderr


@pytest.mark.parametrize("command", ["inspect", "rewrite"])
def test_a_gated_repository_needs_a_token(cli, hub, model, command):
    hub.gated.add("user/repo")
    message = cli(command, "-hf", "user/repo", env=hub.env, status=1).stderr
    assert "is gated" in message and "HF_TOKEN" in message
    cli(command, "-hf", "user/repo", *["--bandwidth", 10] * (command == "rewrite"), env=hub.env | {"HF_TOKEN": TOKEN})


@pytest.mark.parametrize(
    ("name", "env", "words"),
    [
        ("user/typo", {}, "user/typo: the hub has no such repository"),
        ("user/repo:Q5_K", {}, "Choose from Q8_0, Q4_K_M."),
        ("user/repo:Q8_0", {}, "user/repo/m-Q8_0.gguf: not a GGUF model"),
        ("user/repo", {"HF_HUB_OFFLINE": 1}, "offline mode"),
        ("user/torch", {}, "has no GGUF model"),
        ("user/part", {}, "m-00002-of-00002.gguf: the repository lacks this shard"),
    ],
)
def test_refusals(cli, hub, model, name, env, words):
    hub.publish("user/torch", {"model.safetensors": b"0"})
    hub.publish("user/part", {"m-00001-of-00002.gguf": model})
    result = cli("inspect", "-hf", name, env=hub.env | env, status=1)
    assert words in result.stderr and len(result.stderr.splitlines()) == 1 and not result.stdout


def test_a_cut_connection_is_resumed_or_named(cli, hub, model):
    hub.cuts = 2
    assert cli("inspect", "-hf", "user/repo", env=hub.env).stdout == cli("inspect", model).stdout
    hub.cuts = 1000
    assert "the connection to the hub failed" in cli("inspect", "-hf", "user/repo", env=hub.env, status=1).stderr


@pytest.mark.slow
def test_a_download_that_is_always_cut_leaves_no_model(cli, hub, model, tmp_path):
    hub.cuts, hub.ranges = 1000, False
    hub.publish("user/repo", {"m.gguf": write_gguf(tmp_path / "small.gguf")})
    assert "the connection to the hub failed" in cli("rewrite", "-hf", "user/repo", env=hub.env, status=1).stderr
    assert not list(hub.cache.rglob("*.gguf")) and not list(tmp_path.glob("*layoutc*"))


def test_a_server_without_ranges_is_not_read_to_the_end(cli, hub, model):
    hub.ranges = False
    assert "does not send parts" in cli("inspect", "-hf", "user/repo", env=hub.env, status=1).stderr


def test_a_hub_that_cannot_be_reached(cli, hub):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = hub.env | {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        assert "Check the network" in cli("inspect", "-hf", "user/repo", env=env, status=1).stderr


@pytest.mark.parametrize(
    "arguments", [["inspect"], ["inspect", "m", "-hf", "a/b"], ["rewrite", "-hf", "a/b", "--replace"]]
)
def test_bad_usage(cli, hub, arguments):
    assert "-hf" in cli(*arguments, env=hub.env, status=2).stderr
