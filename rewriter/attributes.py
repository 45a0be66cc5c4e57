"""Gives a replacement all that its original has besides its bytes, or refuses to go on."""

import ctypes
import errno
import os
import shlex
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from layoutc.errors import LayoutcError, printable

_ACL = "system.posix_acl_access"
_OF_THE_OLD_BYTES = ("security.ima", "security.evm")  # the kernel's own hashes of a file
_COPYFILE_ACL, _COPYFILE_XATTR = 1, 4  # macOS


def require_keepable(original: Path) -> None:
    """Tries it on an empty file with no name: the answer depends on the folder, the mount and our privileges."""
    # A folder that takes no file is reported where the output is opened.
    with suppress(OSError), tempfile.TemporaryFile(prefix=".layoutc-", dir=original.parent) as trial:
        copy_owner(original, trial.fileno())
        copy_attributes(original, trial.fileno())


def copy_owner(original: Path, descriptor: int) -> None:
    old, new = original.stat(), os.fstat(descriptor)
    if old.st_uid != new.st_uid:
        with _keeping(original, f"owner and group, {old.st_uid}:{old.st_gid}"):
            os.fchown(descriptor, old.st_uid, old.st_gid)
    elif old.st_gid != new.st_gid:
        way_out = f"If you are not in that group, run `chgrp {new.st_gid} {shlex.quote(str(original))}` first"
        with _keeping(original, f"group, {old.st_gid}", way_out):
            os.fchown(descriptor, -1, old.st_gid)


def copy_attributes(original: Path, descriptor: int) -> None:
    """The ACL, the extended attributes and the mode. Call it last: a write or a change of owner clears some."""
    _copy_extended(original, descriptor)
    with suppress(OSError):  # FAT has no modes
        os.fchmod(descriptor, stat.S_IMODE(original.stat().st_mode))


if sys.platform == "darwin":

    def _copy_extended(original: Path, descriptor: int) -> None:
        fcopyfile = ctypes.CDLL(None, use_errno=True).fcopyfile
        with _keeping(original, "ACL and extended attributes"), original.open("rb") as file:
            if fcopyfile(file.fileno(), descriptor, None, _COPYFILE_ACL | _COPYFILE_XATTR) < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

else:

    def _copy_extended(original: Path, descriptor: int) -> None:
        """Not shutil.copystat, which passes over what it may not set."""
        with _keeping(original, "ACL and extended attributes"):
            old, new = _extended(original), _extended(descriptor)
            if _ACL in new and _ACL not in old:  # the folder's default
                os.removexattr(descriptor, _ACL)
        for name in sorted(old, key=lambda name: name.startswith("system.")):  # an ACL may take away our right to write
            if old[name] != new.get(name) and name not in _OF_THE_OLD_BYTES:
                with _keeping(original, f"extended attribute {printable(name)}"):
                    os.setxattr(descriptor, name, old[name])

    def _extended(file: Path | int) -> dict[str, bytes]:
        try:
            names = os.listxattr(file)
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
            return {}
        return {name: os.getxattr(file, name) for name in names}


@contextmanager
def _keeping(original: Path, what: str, way_out: str = "Run layoutc as the file's owner or as root") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LayoutcError(
            f"{original}: --replace cannot keep its {what} ({error.strerror}), so it has been left as it was. "
            f"{way_out}, or write a new file with -o."
        ) from error
