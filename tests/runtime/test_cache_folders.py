"""Code is kept and loaded only where no other user can replace it, and shared volumes still save compiling."""

import grp
import os
import pwd
import shutil
import stat
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from layoutc.errors import LayoutcError
from layoutc.measure.results import cached_json
from layoutc.runtime.cache import cache_dir, cache_folders, cached
from layoutc.runtime.toolchain import Compiler, NoCompilerError, find_compiler

OWN = f"user-{os.geteuid()}"
STRANGER = 54321


@pytest.fixture(autouse=True)
def volume(tmp_path, monkeypatch):
    folder = made(made(tmp_path / "above", 0o755) / "volume", 0o755)
    monkeypatch.setenv("LAYOUTC_CACHE", str(folder))
    return folder


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(made(tmp_path / "tmp", 0o1777)))
    return tmp_path / "tmp" / f"layoutc-{os.geteuid()}"


@pytest.fixture
def seem(monkeypatch):
    """Changes what lstat says of a path, since only root could really give it away."""
    changes, real = {}, Path.lstat

    def lstat(path):
        status = real(path)
        fields = {name: getattr(status, name) for name in ("st_mode", "st_uid", "st_gid")}
        return SimpleNamespace(**fields | changes.get(path, {}))

    monkeypatch.setattr(Path, "lstat", lstat)
    return lambda path, **fields: changes.update({path: fields})


@pytest.fixture
def read_only(monkeypatch):
    """Modes alone would not stop root."""
    folders, real = [], os.access
    monkeypatch.setattr(os, "access", lambda path, mode: real(path, mode) and not (mode & os.W_OK and path in folders))
    return folders.append


def made(folder, mode):
    folder.mkdir()
    folder.chmod(mode)
    return folder


def entry(text, key="key"):
    """Holds `text` only if it had to be built."""
    return cached([key], ".so", lambda path: path.write_text(text))


@pytest.mark.parametrize("mode", [0o777, 0o1777, 0o2775, 0o757])
def test_what_lies_in_a_shared_folder_is_not_loaded(volume, seem, mode):
    entry("planted")
    volume.chmod(mode)
    seem(volume, st_gid=STRANGER)
    assert entry("built").read_text() == "built"


@pytest.mark.parametrize("mode", [0o777, 0o2775])
@pytest.mark.parametrize("above", [False, True])
def test_code_is_loaded_from_a_copy_and_a_new_container_builds_nothing(volume, temporary, seem, mode, above):
    shared = volume.parent if above else volume
    shared.chmod(mode)
    seem(shared, st_gid=STRANGER)
    assert entry("first").parent == temporary
    shutil.rmtree(temporary)
    assert (entry("second").parent, entry("third").read_text()) == (temporary, "first")


def test_a_sticky_folder_needs_no_copy(volume):
    volume.chmod(0o1777)
    assert entry("built").parent == volume / OWN and stat.S_IMODE((volume / OWN).stat().st_mode) == 0o700


@pytest.mark.parametrize("above", [False, True])
def test_the_owner_of_a_folder_is_another_user_too(volume, temporary, seem, above):
    seem(volume.parent if above else volume, st_uid=STRANGER, st_mode=stat.S_IFDIR | 0o1755)
    assert entry("built").parent == temporary


def test_a_folder_that_another_made_in_our_name_is_left_alone(volume, temporary, seem):
    volume.chmod(0o1777)
    planted = entry("planted")
    seem(volume / OWN, st_uid=STRANGER)
    assert (entry("built").parent, entry("again").read_text(), planted.read_text()) == (temporary, "built", "planted")


def test_a_link_in_our_name_is_not_followed(volume, tmp_path):
    volume.chmod(0o1777)
    entry("planted")
    (volume / OWN).symlink_to((volume / OWN).rename(tmp_path / "elsewhere"))
    assert entry("built").read_text() == "built"


def test_a_volume_that_was_opened_throughout_is_closed_again(volume):
    """As Kubernetes does for an fsGroup."""
    volume.chmod(0o777)
    entry("open to change")
    for path in volume.rglob("*"):
        path.chmod(path.stat().st_mode | 0o066)
    assert entry("built").read_text() == entry("again").read_text() == "built"
    assert not (volume / OWN).stat().st_mode & 0o022


def test_a_link_to_the_cache_is_followed_once(volume, tmp_path, monkeypatch):
    link = made(tmp_path / "open", 0o777) / "link"
    link.symlink_to(volume)
    monkeypatch.setenv("LAYOUTC_CACHE", str(link))
    assert entry("built").parent == volume


@pytest.mark.parametrize("variable", ["XDG_RUNTIME_DIR", "XDG_CACHE_HOME"])
def test_a_folder_of_our_own_gives_a_path_that_outlives_the_process(volume, temporary, tmp_path, monkeypatch, variable):
    volume.chmod(0o777)
    temporary.parent.chmod(0o777)
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    monkeypatch.setenv(variable, str(made(tmp_path / "own", 0o700)))
    assert entry("built").parent == tmp_path / "own" / temporary.name


def test_a_spare_folder_is_made_only_once(volume, temporary):
    volume.chmod(0o777)
    temporary.touch()
    assert entry("one", "one").parent == entry("two", "two").parent and len(list(temporary.parent.iterdir())) == 2


def test_with_only_shared_folders_swapping_ours_changes_nothing(volume, temporary, monkeypatch):
    """Kubernetes' emptyDir has mode 777, and may be all that a pod can write."""
    for variable in ("XDG_RUNTIME_DIR", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(temporary.parent))
    volume.chmod(0o777)
    temporary.parent.chmod(0o777)
    path = entry("ours")
    (volume / OWN).rename(volume / "aside")
    (made(volume / OWN, 0o700) / path.name).write_text("theirs")
    assert path.read_text() == "ours"


@pytest.mark.parametrize("change", [{"st_uid": STRANGER}, {"st_mode": stat.S_IFREG | 0o664}])
@pytest.mark.parametrize("suffix", [".so", ".sum"])
def test_a_file_that_another_could_have_written_is_built_again(seem, change, suffix):
    seem(entry("planted").with_suffix(suffix), **change)
    assert entry("built").read_text() == "built"


def test_an_entry_cannot_stand_in_for_another():
    one, other = entry("one", "one"), entry("other", "other")
    for suffix in (".so", ".sum"):
        other.with_suffix(suffix).replace(one.with_suffix(suffix))
    assert entry("built", "one").read_text() == "built"


def test_no_umask_opens_anything(volume, monkeypatch):
    monkeypatch.setenv("LAYOUTC_CACHE", str(volume / "new/cache"))
    before = os.umask(0)
    try:
        assert entry("built").parent == volume / "new/cache"
    finally:
        os.umask(before)
    assert [path for path in volume.rglob("*") if path.stat().st_mode & 0o022] == []


@pytest.mark.parametrize(
    ("gid", "name", "members", "attributes", "private"),
    [
        (1234, "me", [], [], True),
        (1234, "me", ["me"], [], True),
        (1234, "me", ["you"], [], False),
        (1234, "staff", [], [], False),
        (1234, "me", [], ["system.posix_acl_access"], False),
        (0, "me", [], [], False),
    ],
)
def test_a_group_of_one_is_no_other_user(volume, seem, monkeypatch, gid, name, members, attributes, private):
    seem(volume, st_mode=stat.S_IFDIR | 0o775, st_gid=gid)
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_name="me", pw_gid=gid))
    monkeypatch.setattr(grp, "getgrgid", lambda _: SimpleNamespace(gr_name=name, gr_gid=gid, gr_mem=members))
    monkeypatch.setattr(os, "listxattr", lambda _: attributes, raising=False)
    assert (cache_dir() == volume) == private


def test_a_read_only_cache_is_read_and_the_rest_is_built_elsewhere(volume, temporary, read_only):
    entry("in the image")
    read_only(volume)
    assert entry("built").read_text() == "in the image"
    assert entry("built", "new").parent == temporary and entry("again", "new").read_text() == "built"


def test_a_cache_that_only_root_can_read_is_passed_over(volume, temporary, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: path != volume)
    assert cache_folders().homes == (temporary,)


def test_a_full_read_only_cache_needs_no_other_folder(volume, temporary, read_only):
    entry("in the image")
    read_only(volume)
    temporary.parent.rmdir()
    temporary.parent.touch()
    assert entry("built").read_text() == "in the image"
    with pytest.raises(LayoutcError, match=r"nowhere to build.*volume cannot be written.*LAYOUTC_CACHE"):
        entry("built", "new")
    with pytest.raises(NoCompilerError, match=r"^there is nowhere to build"):
        find_compiler()


@pytest.mark.parametrize("kind", ["shared", "read-only"])
def test_a_measurement_can_be_replaced_in_any_cache(volume, read_only, kind):
    volume.chmod(0o777 if kind == "shared" else 0o755)
    assert cached_json(["limits"], lambda: 1) == 1
    if kind == "read-only":
        read_only(volume)
    assert [cached_json(["limits"], lambda n=n: n, refresh=n == 3) for n in (2, 3, 4)] == [1, 3, 3]


def test_a_compilers_scratch_files_are_private(volume):
    """Others could swap an object file in a temporary folder of mode 777. It may also be read-only."""
    folder, listing = Compiler(("sh", "-c", 'echo "$TMPDIR"; ls -ld "$TMPDIR"')).run([]).splitlines()
    assert Path(folder).parent == volume and listing.startswith("drwx------")


@pytest.mark.parametrize("mode", [0o700, 0o777])
def test_zig_links_nothing_from_a_shared_cache_of_its_own(volume, tmp_path, monkeypatch, mode):
    monkeypatch.setenv("XDG_CACHE_HOME", str(made(tmp_path / "caches", mode)))
    monkeypatch.delenv("ZIG_GLOBAL_CACHE_DIR", raising=False)
    chosen = Compiler(("sh", "-c", 'printf %s "$ZIG_GLOBAL_CACHE_DIR"', "ziglang")).run([])
    assert chosen == (str(volume / "zig") if mode == 0o777 else "")


def test_a_full_disk_is_not_blamed_on_the_compiler(monkeypatch):
    monkeypatch.setenv("CC", "sh -c 'echo error: No space left on device >&2; exit 1'")
    with pytest.raises(NoCompilerError, match=r"(?s)No space left.*LAYOUTC_CACHE") as caught:
        find_compiler()
    assert "gcc 12" not in str(caught.value) and "unset" not in str(caught.value)
