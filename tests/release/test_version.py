"""The version comes from git: see also tests/test_install.py."""

import shutil
import sys

import pytest
from packaging.version import Version

from tests.release.history import commit, git
from tests.support.bridge import run
from tests.support.folders import ROOT

pytestmark = pytest.mark.slow

EARLIER = Version("0.1.0")


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    (folder / "package").mkdir(parents=True)
    for name in ("pyproject.toml", ".gitattributes", ".git_archival.txt", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git(folder, "init")
    commit(folder)
    return folder


def version_in(folder):
    return Version(run(sys.executable, "-m", "setuptools_scm", bridged=False, cwd=folder).stdout)


def archive_of(project):
    git(project, "archive", "-o", project.with_suffix(".tar"), "HEAD")
    shutil.unpack_archive(project.with_suffix(".tar"), folder := project.with_name("archive"))
    return folder


def assert_names(version, head):
    assert version > EARLIER and not version.is_prerelease and version.local.startswith(f"g{head[:7]}")


def test_each_commit_is_newer_whatever_tags_come_later(project):
    versions = [EARLIER]
    for tag in (None, None, "v0.1.0", "v0.2.0", "tried-2", "v0.3.0", None, "v1.0.0"):
        head = commit(project)
        assert_names(version_in(project), head)
        if tag:
            git(project, "tag", tag)
        versions.append(version_in(project))
    public = [Version(each.public) for each in versions]
    assert public == sorted(set(public)) and versions[-1] == Version("1.0.0")


def test_a_copy_without_history_still_names_its_commit(project, tmp_path):
    head = commit(project)
    git(tmp_path, "clone", "--depth=1", project.as_uri(), "shallow")
    shallow, archived = version_in(tmp_path / "shallow"), version_in(archive_of(project))
    assert_names(shallow, head)
    assert archived == shallow


@pytest.mark.parametrize(("tag", "later"), [("v0.3.0", 0), ("v0.3.0", 2), ("v0.1.0", 0)])
def test_an_archive_goes_by_the_same_tags(project, tag, later):
    git(project, "tag", tag)
    for _ in range(later):
        commit(project)
    assert version_in(archive_of(project)).public == version_in(project).public


def test_a_copy_that_git_did_not_make_still_builds(project):
    shutil.rmtree(project / ".git")
    assert version_in(project) > EARLIER
