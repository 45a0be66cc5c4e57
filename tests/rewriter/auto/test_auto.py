"""`run --auto` and `store`, with a stand-in for llama.cpp's programs that prints what it was given."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from layoutc.errors import LayoutcError
from layoutc.rewriter import destinations, rewrite, verify
from layoutc.rewriter.auto import obstacles, store
from layoutc.rewriter.auto.command import Command
from layoutc.runtime.bridge.diagnosis import Installation
from tests.support import llama
from tests.support.gguf_files import Tensor, usual_tensors, weight, write_gguf, write_shards
from tests.support.programs import server

ECHO = f"""#!{sys.executable} -IS
import json, os, sys
print(json.dumps([sys.argv[1:], {{k: v for k, v in os.environ.items() if k.startswith("LLAMA_ARG_")}}]))
"""


@pytest.fixture
def auto(cli, hub, tmp_path):
    (tmp_path / "bin").mkdir()
    for name in ("llama-server", "llama-bench", "llama-export-lora", "llama", "serve.sh"):
        (tmp_path / "bin" / name).write_text(ECHO)
        (tmp_path / "bin" / name).chmod(0o755)
    own = hub.env | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "LAYOUTC_STORE": tmp_path / "store"}

    def run(*words, **env):
        result = cli("run", "--auto", "--", *words, env=own | env)
        words, variables = json.loads(result.stdout)
        return SimpleNamespace(words=words, env=variables, said=result.stderr)

    run.store = lambda *arguments, **options: cli("store", *arguments, env=own, **options)
    run.listed = lambda: json.loads(run.store("--json").stdout)["models"]
    return run


@pytest.fixture
def model(tmp_path):
    return write_gguf(tmp_path / "m.gguf")


def assert_copy(path, original):
    assert Path(path).parent.parent.name == "store"
    verify(path, against=original)


def test_it_rewrites_once_and_follows_a_changed_source(auto, model):
    first = auto("llama-server", "-c", "99", "-m", "m.gguf", "--port", "1")
    assert first.words[:3] + first.words[4:] == ["-c", "99", "-m", "--port", "1"]
    assert first.env == {"LLAMA_ARG_ALIAS": "m.gguf"} and "of disk" in first.said
    assert_copy(first.words[3], model)
    again = auto("llama-server", "--model", model, "-a", "mine")
    assert (again.words, again.env, again.said) == (["--model", first.words[3], "-a", "mine"], {}, "")

    before = model.stat()
    model.write_bytes(model.read_bytes()[:-200] + bytes(200))
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [each["state"] for each in auto.listed()] == ["out of date"]
    assert_copy(auto("llama-server", "-m", model).words[1], model)
    os.truncate(first.words[3], 100)
    assert_copy(auto("llama-server", "-m", model).words[1], model)
    assert [each["state"] for each in auto.listed()] == ["ready"]


def test_a_copy_outlasts_the_release_that_made_it(auto, model):
    copy = Path(auto("llama-server", "-m", model).words[1])
    record = copy.with_name("source.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": "0.1.0"}))
    again = auto("llama-server", "-m", model)
    assert (again.words[1], again.said) == (str(copy), "")


def test_a_stored_copy_is_found_without_the_rewriters_heavy_imports(auto, model):
    auto("llama-server", "-m", model)
    timings = auto("llama-server", "-m", model, PYTHONPROFILEIMPORTTIME=1).said
    imported = {line.rpartition("|")[2].strip() for line in timings.splitlines()}
    assert "click" in imported and not imported & {"numpy", "gguf", "lark"}


def test_it_carries_the_projector_and_the_draft_from_variables(auto, model, tmp_path):
    draft = write_shards(tmp_path)[0]
    floats = write_gguf(tmp_path / "mmproj.gguf", [Tensor("v.blk.0.attn_q.weight", "F16")], architecture="clip")
    result = auto("llama", "serve", "-mm", floats, LLAMA_ARG_MODEL=model, LLAMA_ARG_SPEC_DRAFT_MODEL=draft)
    assert result.words == ["serve", "-mm", str(floats)] and "mmproj.gguf stays as it is: nothing to" in result.said
    assert_copy(result.env["LLAMA_ARG_MODEL"], model)
    assert_copy(result.env["LLAMA_ARG_SPEC_DRAFT_MODEL"], draft)


def test_llama_bench_gets_each_of_its_models(auto, model, tmp_path):
    done = rewrite(model).paths[0]
    other = write_gguf(tmp_path / "other.gguf", usual_tensors()[:2])
    flag, paths = auto("nice", "-n", "1", "llama-bench", "-m", f"{model},{done}", "-m", other).words
    assert flag == "-m" and paths.split(",")[1] == str(done)
    assert_copy(paths.split(",")[0], model)
    assert_copy(paths.split(",")[2], other)


def test_from_the_hub(auto, hub, model, tmp_path):
    projector = write_gguf(tmp_path / "p.gguf", [Tensor("v.blk.0.attn_q.weight", "Q8_0")], architecture="clip")
    draft = write_gguf(tmp_path / "d.gguf", [weight("attn_q")])
    files = {"m-Q4_K_M.gguf": model, "mmproj-Q8_0.gguf": projector, "mtp-m-Q4_K_M.gguf": draft}
    hub.publish("user/repo", files)
    hub.publish("user/draft", {"d-Q8_0.gguf": draft})
    command = ("llama-server", "--hf_repo", "user/repo:Q4_K_M", "-hfd", "user/draft")
    first = auto(*command)
    assert first.words[::2] == ["-m", "-md", "--mmproj"] and first.env == {"LLAMA_ARG_ALIAS": "user/repo:Q4_K_M"}
    for path, original in zip(first.words[1::2], (model, draft, projector), strict=True):
        assert_copy(path, original)
    hub.sent = 0
    assert auto(*command) == auto(*command, HF_HUB_OFFLINE=1) == SimpleNamespace(**vars(first) | {"said": ""})
    assert hub.sent == 0

    assert auto("llama-bench", "-hf", "user/repo").words == first.words[:2]
    assert auto("llama-server", "--no-mmproj", LLAMA_ARG_HF_REPO="user/repo").words == ["--no-mmproj"]
    assert auto("serve.sh", "-hf", "user/repo").env["LLAMA_ARG_MMPROJ"] == first.words[5]
    with_head = auto("llama-server", "-hf", "user/repo", "--no-mmproj", "--spec-type", "ngram-mod,draft-mtp")
    assert with_head.words[-2] == "-md"
    assert_copy(with_head.words[-1], draft)

    newer = write_gguf(tmp_path / "newer.gguf", usual_tensors()[1:])
    hub.publish("user/repo", files | {"m-Q4_K_M.gguf": newer})
    assert auto(*command, "--offline").words[:2] == first.words[:2]
    assert_copy(auto(*command).words[1], newer)
    assert [each["source"] for each in auto.listed()].count("user/repo/m-Q4_K_M.gguf") == 1


@pytest.mark.slow
def test_a_cut_download_leaves_the_older_version_in_use(auto, hub, model, tmp_path):
    hub.publish("user/repo", {"m.gguf": model})
    first = auto("llama-server", "-hf", "user/repo")
    hub.publish("user/repo", {"m.gguf": write_gguf(tmp_path / "newer.gguf", usual_tensors()[1:])})
    hub.cuts, hub.ranges = 1000, False
    assert "as typed" in auto("llama-server", "-hf", "user/repo").said
    assert auto("llama-server", "-hf", "user/repo", HF_HUB_OFFLINE=1).words == first.words


def test_a_launchers_own_options_stay(auto, model, tmp_path):
    shutil.copy(tmp_path / "bin/serve.sh", tmp_path / "serving.py")
    assert_copy(auto("nice", sys.executable, "-u", "-m", "serving", "--model", model).words[1], model)
    fresh = auto("env", "-i", tmp_path / "bin/llama-server", "-m", "m.gguf")
    assert fresh.words == ["-m", "m.gguf"] and "Put `layoutc run` after it" in fresh.said


@pytest.mark.parametrize(
    ("devices", "declines"), [("  BLAS: OpenBLAS", False), ("  (none)", False), ("  Vulkan0: x", True)]
)
def test_a_gpu_backend_is_no_obstacle_without_a_gpu(tmp_path, monkeypatch, devices, declines):
    (program := tmp_path / "llama-server").write_text(f"#!/bin/sh\necho 'Available devices:\n{devices}'")
    program.chmod(0o755)
    monkeypatch.setattr(obstacles, "examine_program", lambda name: Installation(tmp_path, True, ("vulkan",)))
    with pytest.raises(LayoutcError, match="-dev none") if declines else nullcontext():
        assert obstacles.check(Command([str(program), "-m", "m.gguf"], {})).gpus == ()


def test_starts_at_once_share_one_rewrite(auto, tmp_path):
    model = write_gguf(tmp_path / "m.gguf", [weight("attn_q", shape=(4096, 8192))])
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: auto("llama-server", "-m", model), range(3)))
    assert sum("of disk" in each.said for each in results) == 1 and len({each.words[1] for each in results}) == 1
    assert_copy(results[0].words[1], model)


@pytest.mark.parametrize(
    ("words", "env", "cause"),
    [
        ("llama-server --models-dir .", {}, "names no model"),
        ("llama-server -m missing.gguf", {}, "missing.gguf: cannot read it"),
        ("llama-server -m floats.gguf -md m.gguf", {}, "nothing to interleave"),
        ("llama-server -hf user/typo", {}, "no such repository"),
        ("llama-server -hf user/presets", {}, "holds presets"),
        ("llama-server -m m.gguf -mu http://127.0.0.1/m.gguf", {}, "(-mu)"),
        ("llama-server -m m.gguf --check-tensors", {}, "--check-tensors"),
        ("llama-server -m m.gguf -ot exps=CPU,attn=CUDA0", {}, "--override-tensor"),
        ("llama-server -m m.gguf -dev Vulkan0", {}, "-dev none"),
        ("llama-server -m m.gguf", {"LLAMA_ARG_RPC": "127.0.0.1:1"}, "RPC"),
        ("llama-server -m m.gguf -hf user/presets", {}, "Give only one"),
        ("llama-export-lora -m m.gguf", {}, "no use for a rewritten model"),
        ("llama-server -m m.gguf", {"LAYOUTC_STORE": "m.gguf/store"}, "Set LAYOUTC_STORE"),
        ("llama-server -m m.gguf", {"CC": "false"}, "CC does not build"),
    ],
)
def test_otherwise_it_says_why_and_runs_the_command_as_typed(auto, hub, model, tmp_path, words, env, cause):
    write_gguf(tmp_path / "floats.gguf", [weight("attn_q", "F16")])
    hub.publish("user/presets", {"preset.ini": b"[*]"})
    result = auto(*words.split(), **env)
    assert result.words == words.split()[1:] and set(result.env) <= set(env)
    assert "as typed" in result.said and cause in result.said and not store_files(tmp_path)


def store_files(folder):
    return list(folder.glob("store/*/*.gguf"))


def test_a_static_llama_cpp_and_a_typo_cost_no_rewrite(cli, model, tmp_path):
    shutil.copy(shutil.which("echo"), tmp_path / "llama-server")
    env = {"LAYOUTC_STORE": tmp_path / "store"}
    result = cli("run", "--auto", "--", "./llama-server", "-m", "m.gguf", env=env)
    assert result.stdout == "-m m.gguf\n" and "loads no shared ggml" in result.stderr
    assert (
        "cannot run 'llama-sever'" in cli("run", "--auto", "--", "llama-sever", "-m", model, env=env, status=1).stderr
    )
    assert not store_files(tmp_path)


def test_it_does_not_fill_the_disk(model, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYOUTC_STORE", str(tmp_path / "store"))
    monkeypatch.setattr(destinations, "free_space", lambda folder: 1.5 * model.stat().st_size)
    with pytest.raises(LayoutcError, match=r"its copy would take .* another disk"):
        store.rewritten(model, "portable", print, None)
    assert store.entries() == []


def test_the_store_lists_and_clears_only_its_own(auto, model, tmp_path):
    assert "holds 0 models" in auto.store().stdout
    other = write_gguf(tmp_path / "other.gguf")
    auto("llama-bench", "-m", f"{model},{other}")
    (tmp_path / "store/mine").mkdir()
    (tmp_path / f"store/cut.layoutc-{'0' * 16}").mkdir()
    other.unlink()
    assert [each["state"] for each in auto.listed()] == ["unfinished", "ready", "source is gone"]
    assert auto.listed()[1]["bytes"] > model.stat().st_size
    assert "no such model" in auto.store("--clear", "typo", status=1).stderr
    assert "holds 2 models" in auto.store("--clear", "other.gguf").stdout
    with store.Entry(Path(auto.listed()[0]["folder"])).locked(None):
        assert "being written" in auto.store("--clear").stdout
    auto.store("--clear")
    assert auto.listed() == [] and (tmp_path / "store/mine").exists() and model.exists()


@pytest.mark.llama
@pytest.mark.models
def test_the_real_server_runs_the_copy_under_the_name_that_was_typed(hub, tmp_path):
    hub.publish("user/repo", {"tiny-Q4_K_M.gguf": llama.model("tiny-moe")})
    env = hub.env | {"LAYOUTC_STORE": tmp_path / "store"}
    prefix = (sys.executable, "-m", "layoutc", "run", "--auto", "--")
    with server(tmp_path, "native", "-hf", "user/repo:Q4_K_M", prefix=prefix, env=env) as request:
        assert request("/v1/models")["data"][0]["id"] == "user/repo:Q4_K_M"
        assert request("/completion", {"prompt": "a", "n_predict": 2})["tokens_predicted"] == 2
    assert "weights that are multiplied run on these kernels" in (tmp_path / "server.log").read_text(errors="replace")
