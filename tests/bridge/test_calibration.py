"""Calibration, against a simulated clock. test_graphs.py shows that it changes no result."""

import os
import subprocess

import pytest

from tests.support.bridge import build_simulated_cpu

BEST, OWN = {"0 best", "1 best"}, {"0 own", "1 own"}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build_simulated_cpu(tmp_path_factory.mktemp("calibration") / "program")


@pytest.fixture
def used(program, tmp_path):
    def simulate(tokens=1, graphs=16, gain=1.2, seed=0, **env):
        command = [program, *map(str, (tokens, graphs, gain, seed))]
        env = {name: str(value) for name, value in (env or {"HOME": tmp_path}).items()}
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, check=True)
        return set(done.stdout.splitlines())

    return simulate


@pytest.mark.parametrize(("tokens", "graphs"), [(1, 14), (512, 4)])
def test_each_kind_of_core_finds_its_own_best_through_the_noise(used, tokens, graphs):
    assert [used(tokens, graphs, seed=seed, HOME="") for seed in range(10)] == [BEST] * 10


def test_noise_alone_seldom_displaces_the_kernels_own_choice(used):
    assert sum(used(gain=1, seed=seed, HOME="") == OWN for seed in range(20)) >= 17


@pytest.mark.parametrize(
    ("env", "folder"),
    [
        ({}, ".cache/layoutc"),
        ({"XDG_CACHE_HOME": "caches"}, "caches/layoutc"),
        ({"XDG_CACHE_HOME": "caches", "LAYOUTC_CACHE": "a b/c"}, "a b/c"),
        ({"LAYOUTC_CACHE": "~/mine"}, "mine"),
    ],
)
def test_it_is_remembered_in_the_cache(used, tmp_path, env, folder):
    assert used(HOME=tmp_path, **env) == BEST
    assert len(list((tmp_path / folder / "calibration").iterdir())) == 2
    assert used(graphs=1, gain=1, HOME=tmp_path, **env) == BEST


@pytest.mark.parametrize(
    "text", [b"", b"streams 1, prefetch 40", b"streams 9, prefetch -1 bytes into L1\n", b"\0" * 999]
)
def test_a_damaged_record_is_found_again(used, tmp_path, text):
    used()
    for path in (tmp_path / ".cache/layoutc/calibration").iterdir():
        path.write_bytes(text)
    assert "0 other" in used(graphs=1)
    assert used() == used(graphs=1) == BEST


def test_in_a_shared_cache_it_is_the_users_own_and_follows_no_link(used, tmp_path):
    own = tmp_path / f"user-{os.geteuid()}"
    own.mkdir()
    (tmp_path / "elsewhere").mkdir()
    (own / "calibration").symlink_to(tmp_path / "elsewhere")
    used(LAYOUTC_CACHE=tmp_path)
    assert len(list((own / "calibration").iterdir())) == 2 and not any((tmp_path / "elsewhere").iterdir())


def test_it_needs_no_cache(used, tmp_path):
    (tmp_path / "file").touch()
    assert used(LAYOUTC_CACHE=tmp_path / "file/cache") == BEST


def test_the_switch_turns_off_what_is_remembered_too(used, tmp_path):
    assert used(HOME=tmp_path, LAYOUTC_CALIBRATE=0) == OWN and not list(tmp_path.iterdir())
    used()
    assert used(HOME=tmp_path, LAYOUTC_CALIBRATE=0) == OWN
    with pytest.raises(subprocess.CalledProcessError):
        used(LAYOUTC_CALIBRATE="no")


def test_tune_forgets_it(used, cli, tmp_path):
    used(LAYOUTC_CACHE=tmp_path)
    cli("tune", "--forget", env={"LAYOUTC_CACHE": tmp_path})
    assert "0 other" in used(graphs=1, LAYOUTC_CACHE=tmp_path)
