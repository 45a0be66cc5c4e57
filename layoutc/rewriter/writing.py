"""Carries out conversions on disk. Every check that protects the input, or an existing file, is here."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from layoutc.errors import LayoutcError
from layoutc.rewriter.conversion import Conversion, to_original
from layoutc.rewriter.files import open_input
from layoutc.rewriter.jobs import Jobs, Progress
from layoutc.rewriter.model import Model
from layoutc.rewriter.names import in_ollama_store, is_ollama_blob
from layoutc.rewriter.output import Output, clear_leftovers, open_output, partial_path, require_space
from layoutc.rewriter.shard import open_shard
from layoutc.rewriter.stamp import Checksums
from layoutc.rewriter.transfer import Advance, Write, damage_error, discard, find_damage, transfer


@dataclass(frozen=True)
class _Task:
    conversion: Conversion
    path: Path


@dataclass(frozen=True)
class Writer:
    force: bool
    replace: bool
    jobs: int
    progress: Progress | None

    def write(self, model: Model, conversions: Sequence[Conversion], paths: Sequence[Path]) -> tuple[Path, ...]:
        """Gives the paths that it wrote. The others already held what they should."""
        tasks = [_Task(conversion, path) for conversion, path in zip(conversions, paths, strict=True)]
        if self.replace:
            tasks = [task for task in tasks if not task.conversion.changes_nothing]
            for task in tasks:
                _check_replaceable(task.path)
        else:
            _check_destinations(model, paths)
        for path in paths:
            clear_leftovers(path)
        existing = [task for task in tasks if not self._may_take(task.path)]
        wanted = [task for task in tasks if self._may_take(task.path)]
        self._check_space(wanted)
        total = sum(task.conversion.shard.size + task.conversion.size * self.replace for task in tasks)
        jobs = Jobs(self.jobs, total, self.progress)
        jobs.map(_require_finished, existing)
        jobs.map(self._write_one, wanted)
        return tuple(task.path for task in wanted)

    def _may_take(self, path: Path) -> bool:
        return self.force or self.replace or not os.path.lexists(path)

    def _check_space(self, tasks: list[_Task]) -> None:
        """A file that takes another's place needs room for both until it is finished, and then for its growth."""
        overlaps = [min(task.conversion.size, _size(task.path)) for task in tasks]
        growth = sum(task.conversion.size for task in tasks) - sum(overlaps)
        if tasks:
            require_space(tasks[0].path, growth + sum(sorted(overlaps)[-self.jobs :]))

    def _write_one(self, task: _Task, advance: Advance) -> None:
        shard = task.conversion.shard
        with open_output(task.path, shard.header.state.mode & 0o666 | 0o600) as output:
            require_space(task.path, task.conversion.size)
            checksums = _transfer_checked(task.conversion, output.write, advance)
            output.flush()
            if self.replace:
                _read_back(output, checksums, advance)
                output.copy_ownership(shard.path)
            elif not self._may_take(task.path):
                raise _exists(task.path)
            with open_input(shard.path) as file:
                file.check_unchanged(shard.header.state)
            advance(0)  # the last chance to be stopped
            output.publish()


def _transfer_checked(conversion: Conversion, write: Write, advance: Advance) -> Checksums:
    checksums = transfer(conversion, write, advance)
    if parts := find_damage(conversion.shard, checksums):
        raise damage_error(conversion.shard, parts)
    return checksums


def _read_back(output: Output, expected: Checksums, advance: Advance) -> None:
    """Proves that what reached the disk restores to the same original as the file that it is about to replace."""
    output.forget_cached_pages()
    failure = LayoutcError(
        f"{output.path}: its replacement did not read back as it was written, so it has been left as it was. "
        "Check the disk and the memory."
    )
    try:
        found = _transfer_checked(to_original(open_shard(output.partial)), discard, advance)
    except LayoutcError as error:
        raise failure from error
    if found != expected:
        raise failure


def _require_finished(task: _Task, advance: Advance) -> None:
    """Compares every byte: two fine-tunes of one model can have the very same header."""
    by_size = {each.size: each for each in (task.conversion.as_first_released(), task.conversion)}
    if not task.path.is_file() or not (conversion := by_size.get(task.path.stat().st_size)):
        raise _exists(task.path)
    with open_input(task.path) as existing:

        def compare(offset: int, data: memoryview) -> None:
            if existing.read(offset, len(data)) != data:
                raise _exists(task.path)

        _transfer_checked(conversion, compare, advance)


def _exists(path: Path) -> LayoutcError:
    return LayoutcError(f"{path}: a different file already exists. Overwrite it with --force, or name another with -o.")


def _size(path: Path) -> int:
    try:
        return path.lstat().st_size
    except FileNotFoundError:
        return 0


def _check_destinations(model: Model, paths: Sequence[Path]) -> None:
    inputs = {(shard.header.state.device, shard.header.state.inode): shard.path for shard in model.shards}
    for path in paths:
        if not path.parent.is_dir():
            raise LayoutcError(f"{path}: the folder {path.parent} does not exist. Create it first.")
        for info in (name.stat() for name in (path, partial_path(path)) if name.exists()):
            if same := inputs.get((info.st_dev, info.st_ino)):
                raise LayoutcError(
                    f"{path}: the output is the same file as the input {same}. "
                    "Name another with -o, or work in place with --replace."
                )
        if path.exists() and not path.is_file():
            raise LayoutcError(f"{path}: this is not a regular file. Name another output with -o.")
        if in_ollama_store(path):
            raise LayoutcError(f"{path}: this is inside Ollama's blob store. Write to another folder with -o.")


def _check_replaceable(path: Path) -> None:
    if is_ollama_blob(path) or in_ollama_store(path):
        cause = "it is one of Ollama's blobs"
    elif path.is_symlink():
        cause = "it is a symbolic link, so the file that it points to would stay behind"
    elif path.stat().st_nlink > 1:
        cause = "it has other hard links, which would keep the old bytes"
    else:
        return
    raise LayoutcError(f"{path}: --replace refuses it: {cause}. Write a new file with -o.")
