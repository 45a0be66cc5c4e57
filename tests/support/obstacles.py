"""What may lie in the place of a cached file."""

import os


def _full_folder(path):
    (path / "inner").mkdir(parents=True)
    (path / "inner/file").touch()


OBSTACLES = {
    "fifo": os.mkfifo,
    "folder": _full_folder,
    "dangling link": lambda path: path.symlink_to(path.with_name("nowhere") / "file"),
    "link to a device": lambda path: path.symlink_to(os.devnull),
}


def obstruct(path, kind):
    path.unlink()
    OBSTACLES[kind](path)
