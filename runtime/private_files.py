"""Files and folders that no other user can change. Root is trusted, since it can change anything."""

import os
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH
_OWN_CODE = Path(__file__).parents  # whoever can change one of these can replace layoutc itself
_FIRST_PIN = 100  # clear of the descriptors that shell scripts name
_pins: dict[tuple[int, int], int] = {}


def read_private(file: Path) -> bytes | None:
    """None unless it is a regular file, and private. Others must not be able to write in its folder."""
    with suppress(OSError):
        status = file.lstat()
        if stat.S_ISREG(status.st_mode) and _is_private(status):
            return file.read_bytes()
    return None


def write_private(file: Path, data: bytes, mode: int = 0o644) -> None:
    """In place of whatever is there. Renamed, never written over: another process may have the old file mapped."""
    with tempfile.TemporaryDirectory(prefix="building-", dir=file.parent) as scratch:
        fresh = Path(scratch, file.name)
        fresh.touch(mode & 0o755)
        fresh.write_bytes(data)
        if file.is_dir():
            discard(file)
        fresh.replace(file)


def discard(path: Path) -> None:
    """Whatever it is. A folder is first moved aside, since we may have no right to empty it."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    aside = tempfile.mkdtemp(prefix="damaged-", dir=path.parent)
    with suppress(FileNotFoundError):  # another process was first
        path.replace(aside)
    shutil.rmtree(aside, ignore_errors=True)


def make_folder(folder: Path, mode: int = 0o700) -> None:
    """With its parents, which pathlib would leave as open as the umask does."""
    if not os.path.lexists(folder):
        make_folder(folder.parent, 0o755)
        folder.mkdir(mode, exist_ok=True)


def claim_folder(folder: Path, mode: int = 0o755) -> Path:
    """Makes it a folder in which others cannot write. They may have done so before: see `read_private`."""
    with suppress(FileNotFoundError, IsADirectoryError):  # it is new, or another process has just mended it
        status = folder.lstat()
        if not stat.S_ISDIR(status.st_mode):
            folder.unlink()
        elif not _has_trusted_owner(status):
            discard(folder)
    make_folder(folder, mode)
    if not is_closed(folder):
        descriptor = _open_folder(folder)
        try:
            os.fchmod(descriptor, stat.S_IMODE(os.fstat(descriptor).st_mode) & ~_OTHERS_WRITE)
        finally:
            os.close(descriptor)
    return folder


def is_closed(folder: Path) -> bool:
    """Is it a folder, not a link, in which no one else can write?"""
    return os.path.lexists(folder) and _is_closed(folder, folder.lstat())


def is_out_of_reach(folder: Path) -> bool:
    """Is it closed, with nothing above it that others could swap? Give a resolved path."""
    return is_closed(folder) and all(
        each in _OWN_CODE or is_closed(each) or _is_sticky(each) for each in folder.parents
    )


def safe_path(folder: Path) -> Path | None:
    """A path to a closed folder that holds whatever others do. If they could swap the folder, it is a pinned one."""
    if is_out_of_reach(folder):
        return folder
    with suppress(OSError):
        if is_closed(folder) and _is_closed(pinned := _pin(folder), pinned.stat()):
            return pinned
    return None


def is_pinned(folder: Path) -> bool:
    """Such a path goes through a descriptor, whose number is its name. It lasts only as long as this process."""
    return folder.is_relative_to("/proc")


def _pin(folder: Path) -> Path:
    import fcntl

    descriptors = Path("/proc/self/fd").resolve(strict=True)  # by our number, so that a child can follow it too
    opened = _open_folder(folder)
    try:
        status = os.fstat(opened)
        if (key := (status.st_dev, status.st_ino)) not in _pins:
            _pins[key] = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, _FIRST_PIN)
    finally:
        os.close(opened)
    return descriptors / str(_pins[key])


def _open_folder(folder: Path) -> int:
    return os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)


def _has_trusted_owner(status: os.stat_result) -> bool:
    return status.st_uid == 0 or status.st_uid == os.geteuid()


def _is_private(status: os.stat_result) -> bool:
    return os.name != "posix" or (_has_trusted_owner(status) and not status.st_mode & _OTHERS_WRITE)


def _is_closed(folder: Path, status: os.stat_result) -> bool:
    return stat.S_ISDIR(status.st_mode) and (_is_private(status) or _is_open_only_to_own_group(folder, status))


def _is_sticky(folder: Path) -> bool:
    """Others can add to such a folder, but cannot move what is ours."""
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and _has_trusted_owner(status) and bool(status.st_mode & stat.S_ISVTX)


def _is_open_only_to_own_group(folder: Path, status: os.stat_result) -> bool:
    """Many systems give each user a group of the same name, and umask 002. Containers put anyone in root's group."""
    import grp
    import pwd

    if status.st_mode & stat.S_IWOTH or status.st_uid != os.geteuid() or status.st_gid == 0:
        return False
    try:
        user, group = pwd.getpwuid(status.st_uid), grp.getgrgid(status.st_gid)
        # With an access list, the group's bits stand for everyone whom it names.
        has_list = hasattr(os, "listxattr") and "system.posix_acl_access" in os.listxattr(folder)
    except (KeyError, OSError):
        return False
    return not has_list and user.pw_gid == group.gr_gid and {group.gr_name, *group.gr_mem} == {user.pw_name}
