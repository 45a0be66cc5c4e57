"""Makes git repositories, whatever the user's own settings are."""

import os

from tests.support.bridge import run


def git(folder, *args):
    env = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_SYSTEM": os.devnull}
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    return run("git", *author, *args, bridged=False, cwd=folder, env=env).stdout.strip()


def commit(folder):
    git(folder, "add", ".")
    git(folder, "commit", "--allow-empty", "-m", "A change")
    return git(folder, "rev-parse", "HEAD")
