"""`run --auto` and `store`: interleaved weights that are kept on disk."""

import json
import os
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from layoutc.rewriter.model import open_model
from tests.support.bridge import LAYOUTC_RUN, assert_says, driver, logits, mock, needs_vectors, said, way_of
from tests.support.obstacles import OBSTACLES, obstruct
from tests.support.programs import server
from tests.support.rewriting import patch

pytestmark = [pytest.mark.llama, needs_vectors]

AUTO = (*LAYOUTC_RUN[:-1], "--auto", "--")
QUESTION = {"prompt": "a row", "n_predict": 4, "temperature": 0, "ignore_eos": True, "cache_prompt": False}


class Store:
    def __init__(self, cli, folder, plain):
        self.cli, self.folder = cli, folder
        self.model, self.env = Path(shutil.copyfile(plain, folder / "m.gguf")), {"LAYOUTC_STORE": folder / "store"}

    def start(self, model=None, **env):
        """Holds the logits to those that the model gives without a store."""
        model = model or self.model
        expected, _ = logits(self.folder, driver(), model)
        found, result = logits(self.folder, *AUTO, driver(), model, env=self.env | env, bridged=False)
        assert way_of(result) == "interleaved" and np.array_equal(found, expected)
        return result

    def files(self):
        """Those of the tensors, each with what changes when it is written anew."""
        found = (each for each in self.folder.glob("store/*/*") if re.fullmatch("[0-9a-f]{16}", each.name))
        return {each: each.stat().st_ino for each in sorted(found)}

    def command(self, *arguments, **options):
        return self.cli("store", *arguments, env=self.env, **options).stdout

    def states(self, *arguments):
        listed = json.loads(self.command("--json", *arguments))["models"]
        return {Path(each["source"]).name: each["state"] for each in listed}


@pytest.fixture
def store(cli, tmp_path, sample):
    return Store(cli, tmp_path, sample.plain)


def change_a_weight(model, place=0.3):
    """As another model of the same size and times would differ."""
    (shard,), before = open_model(model).shards, model.stat()
    record, tensor = next(
        pair for pair in zip(shard.header.records, shard.tensors, strict=True) if "up" in pair[1].name
    )
    row = int(tensor.rows * place) * tensor.row_bytes
    patch(model, shard.header.data_start + record.offset + row + 16, bytes(128))
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_the_first_start_fills_it_and_later_ones_map_it(store):
    assert_says(store.start(), "keeping the interleaved weights of", "m.gguf")
    files = store.files()
    again = store.start(DRIVER_MAPS=1)
    assert store.files() == files and all("using" in line for line in said(again))
    assert len(files) == 15 and all(str(each) in again.stdout for each in files)
    assert store.states() == {"m.gguf": "ready"}


@pytest.mark.parametrize("place", [0, 0.3], ids=["where the fingerprint looks", "elsewhere"])
def test_another_model_of_the_same_size_and_times_gets_its_own_answers(store, place):
    store.start()
    before = logits(store.folder, driver(), store.model)[0]
    change_a_weight(store.model, place)
    assert not np.array_equal(logits(store.folder, driver(), store.model)[0], before)
    store.start()


def test_a_swapped_model_is_known_by_its_content_where_no_stamp_tells(store):
    store.start(**mock("FROZEN_STAMPS", bridged=False))
    change_a_weight(store.model, 0)
    store.start(**mock("FROZEN_STAMPS", bridged=False))


def test_a_damaged_copy_is_made_again_before_it_is_used(store):
    store.start()
    for path in store.files():
        before = path.stat()
        patch(path, before.st_size // 3, b"damage")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert sum("is damaged" in line for line in said(store.start())) == len(store.files())
    assert all("using" in line for line in said(store.start()))


def test_debris_in_the_place_of_a_copy_is_survived(store):
    store.start()
    short, *others = store.files()
    os.truncate(short, 100)
    for path, kind in zip(others, OBSTACLES, strict=False):
        obstruct(path, kind)
    store.start()


def test_a_change_of_owner_writes_no_weights(store):
    store.start()
    files = store.files()
    for _ in range(2):
        for path in (store.model, *files):
            os.chown(path, os.getuid(), os.getgid())
        assert all("using" in line for line in said(store.start())) and store.files() == files


def test_the_original_is_read_whole_only_while_it_is_not_stored(store):
    first, second = (store.start(**mock("READING_AHEAD", bridged=False)).stderr for _ in range(2))
    assert "mock: read ahead" in first and "mock: read ahead" not in second


def test_it_takes_no_lock(store):
    store.start(**mock("NO_LOCKS", bridged=False))
    assert store.states() == {"m.gguf": "ready"}


def test_starts_at_once_agree(store, tmp_path):
    def start(number):
        (tmp_path / number).mkdir()
        return logits(tmp_path / number, *AUTO, driver(), store.model, env=store.env, bridged=False)[0]

    expected, _ = logits(tmp_path, driver(), store.model)
    with ThreadPoolExecutor() as pool:
        assert all(np.array_equal(each, expected) for each in pool.map(start, "123"))
    assert all("using" in line for line in said(store.start()))


def test_under_numa_the_writer_leaves_no_page_behind(store, tmp_path):
    """So the threads that will multiply them are the first to touch them."""
    result = store.start(**mock("NUMA", bridged=False), DRIVER_MAPS=1)
    assert result.stderr.count("mock: evicted") > len(store.files()) > 0  # its record is evicted too


@pytest.mark.parametrize("trouble", ["FULL_DISK", "no folder"])
def test_where_nothing_can_be_kept_it_still_runs_interleaved(store, trouble):
    env = mock(trouble, bridged=False) if trouble == "FULL_DISK" else {"LAYOUTC_STORE": store.model / "store"}
    assert "LAYOUTC_STORE" in store.start(**env).stderr and not store.files()


def test_a_limit_on_the_size_of_files_does_not_end_the_program(store, tmp_path):
    expected, _ = logits(tmp_path, driver(), store.model)
    limited = "bash", "-c", 'ulimit -f 20; exec "$@" /dev/stdout', "bash", *AUTO, driver(), store.model
    result = subprocess.run(limited, env=os.environ | store.env, capture_output=True, check=True)
    assert result.stdout == expected.tobytes() and b"File too large" in result.stderr


def test_the_config_file_holds_as_without_us(store, tmp_path):
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").write_text(f"[*]\nalias = mine\ncheck-tensors = on\nmodel = {store.model}\n")
    with server(tmp_path, "native", prefix=AUTO, env=store.env | {"XDG_CONFIG_HOME": tmp_path}) as request:
        assert request("/v1/models")["data"][0]["id"] == "mine"
        assert request("/completion", QUESTION)["tokens_predicted"] == 4
    assert store.states() == {"m.gguf": "ready"}


def test_a_server_outlasts_its_copy_awake_and_asleep(store, tmp_path):
    (link := tmp_path / "current.gguf").symlink_to(store.model)
    with server(tmp_path, "native", "-m", link, "--sleep-idle-seconds", 1, prefix=AUTO, env=store.env) as request:
        expected = request("/completion", QUESTION)["content"]
        shutil.rmtree(next(iter(store.files())).parent)
        assert request("/completion", QUESTION)["content"] == expected
        assert any(time.sleep(0.2) or request("/props")["is_sleeping"] for _ in range(300))
        link.unlink()
        link.symlink_to(shutil.copy(store.model, tmp_path / "newer.gguf"))
        store.start(link)
        store.command("--clear")
        assert request("/completion", QUESTION)["content"] == expected
    assert store.states() == {"current.gguf": "ready"}


def test_the_routers_models_are_kept(store, tmp_path):
    for name in "ab":
        (tmp_path / "models" / name).mkdir(parents=True)
        shutil.copyfile(store.model, tmp_path / f"models/{name}/{name}.gguf")
    env = store.env | {"LLAMA_CACHE": tmp_path / "cache"}
    with server(tmp_path, "native", "--models-dir", tmp_path / "models", prefix=AUTO, env=env) as request:
        assert [request("/completion", QUESTION | {"model": name})["tokens_predicted"] for name in "ab"] == [4, 4]
    assert store.states() == {"a.gguf": "ready", "b.gguf": "ready"}


def test_a_model_in_the_hubs_cache_is_listed_by_its_repository(store, tmp_path):
    snapshot = tmp_path / "models--user--repo/snapshots/0123"
    snapshot.mkdir(parents=True)
    (snapshot / "m-Q4_K_M.gguf").symlink_to(store.model)
    store.start(snapshot / "m-Q4_K_M.gguf")
    assert "user/repo/m-Q4_K_M.gguf" in store.command()


def test_it_lists_prunes_and_clears_only_its_own(store, tmp_path):
    assert "holds 0 models" in store.command()
    for name in ("m", "gone", "changed", "other"):
        store.start(shutil.copy(store.model, tmp_path / f"{name}.gguf") if name != "m" else None)
    (tmp_path / "gone.gguf").unlink()
    os.utime(tmp_path / "changed.gguf", (1, 1))
    (tmp_path / "store/mine").mkdir()
    (tmp_path / "store" / (cut := f"cut.layoutc-{'0' * 16}")).mkdir()
    kept, stale = dict.fromkeys(("m.gguf", "other.gguf"), "ready"), ("gone.gguf", "changed.gguf", cut)
    assert store.states() == kept | dict(zip(stale, ("source is gone", "out of date", "unfinished"), strict=True))
    assert store.states("--prune") == kept | dict.fromkeys(stale, "removed") and store.states() == kept
    store.command("--clear", "typo", status=1)
    assert "holds 1 model," in store.command("--clear", "other.gguf")
    assert "holds 0 models" in store.command("--clear") and (tmp_path / "store/mine").exists() and store.model.exists()


def test_the_last_releases_copies_are_cleaned_up_unless_they_are_all_that_is_left(store, tmp_path, sample):
    stamps = [[(status := store.model.stat()).st_size, status.st_mtime_ns, status.st_ctime_ns]]
    (tmp_path / "replaced.gguf").write_text("another model")
    for number, source in enumerate((store.model, tmp_path / "gone.gguf", tmp_path / "replaced.gguf")):
        (entry := tmp_path / f"store/{source.stem}.layoutc-{number:016}").mkdir(parents=True)
        shutil.copy(sample.rewritten, entry)
        record = {"origin": str(source), "source": str(source), "target": "neon", "sources": stamps}
        (entry / "source.json").write_text(json.dumps(record))
    others = {"gone.gguf": "source is gone", "replaced.gguf": "out of date"}
    assert store.states() == others | {"m.gguf": "from an earlier release"}
    assert "removed an earlier release's copies" in store.start().stderr
    assert store.states() == others | {"m.gguf": "ready"}


def test_a_source_that_cannot_be_reached_is_not_taken_for_gone(store):
    store.start()
    store.model.unlink()
    store.model.symlink_to(store.model)
    assert store.states("--prune") == {"m.gguf": "source is unreachable"} and store.files()
