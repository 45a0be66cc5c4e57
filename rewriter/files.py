"""Reading input files, and noticing when they change."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from layoutc.errors import LayoutcError
from layoutc.rewriter.limits import MIB


@dataclass(frozen=True)
class FileState:
    """Differs once a file has been written to or replaced."""

    device: int
    inode: int
    size: int
    mode: int
    modified: int
    changed: int

    @classmethod
    def of(cls, file: int | Path) -> Self:
        info = os.stat(file)
        return cls(info.st_dev, info.st_ino, info.st_size, info.st_mode, info.st_mtime_ns, info.st_ctime_ns)


@dataclass(frozen=True)
class Input:
    """Never mapped: a file that shrank would then kill the process."""

    path: Path
    descriptor: int
    state: FileState

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            try:
                count = os.preadv(self.descriptor, [buffer], offset)
            except OSError as error:
                raise unreadable(self.path, error) from error
            if not count:
                raise self._changed()
            buffer, offset = buffer[count:], offset + count

    def read(self, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        self.read_into(memoryview(data), offset)
        return data

    def chunks(self, start: int, end: int) -> Iterator[bytearray]:
        return (self.read(offset, min(MIB, end - offset)) for offset in range(start, end, MIB))

    def check_unchanged(self, since: FileState) -> None:
        if not self.path.exists() or not since == FileState.of(self.descriptor) == FileState.of(self.path):
            raise self._changed()

    def _changed(self) -> LayoutcError:
        return LayoutcError(
            f"{self.path}: the file changed while it was being read. Wait until nothing writes to it, then try again."
        )


@contextmanager
def open_input(path: Path) -> Iterator[Input]:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe would otherwise wait for a writer
    except OSError as error:
        raise unreadable(path, error) from error
    try:
        state = FileState.of(descriptor)
        if not stat.S_ISREG(state.mode):
            kind = "a folder" if stat.S_ISDIR(state.mode) else "a pipe or a device"
            raise LayoutcError(f"{path}: this is {kind}. Name a GGUF file.")
        yield Input(path, descriptor, state)
    finally:
        os.close(descriptor)


def unreadable(path: Path, error: OSError) -> LayoutcError:
    return LayoutcError(f"{path}: cannot read it: {error.strerror}. Check the path, its permissions and its disk.")


def damaged(path: Path, cause: str) -> LayoutcError:
    return LayoutcError(f"{path}: the file is damaged: {cause}. Download or copy it again.")


def cut_off(path: Path, where: str) -> LayoutcError:
    return LayoutcError(f"{path}: the file is cut off (truncated) {where}. Finish or repeat the download.")
