"""Carries out conversions on disk, or says what that would meet."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from layoutc.errors import LayoutcError
from layoutc.rewriter.attributes import copy_attributes, copy_owner, require_keepable
from layoutc.rewriter.changeover import Changeover
from layoutc.rewriter.conversion import Conversion, to_original, to_standard
from layoutc.rewriter.destinations import (
    already_exists,
    check_destinations,
    check_replaceable,
    free_space,
    holds_same_weights,
    open_existing,
    require_space,
    require_writable_folder,
    size_on_disk,
)
from layoutc.rewriter.files import open_input
from layoutc.rewriter.jobs import Jobs, Progress, jobs_at_once
from layoutc.rewriter.limits import MIB
from layoutc.rewriter.model import Model
from layoutc.rewriter.output import NoRoomError, Output, open_output
from layoutc.rewriter.partials import clear_leftovers, leftover_paths
from layoutc.rewriter.shard import Shard, open_shard
from layoutc.rewriter.stamp import Checksums
from layoutc.rewriter.transfer import Advance, Write, damage_error, discard, find_damage, transfer

_MOST_HELD_BACK = 128  # each keeps a descriptor open, and macOS allows 256
_MARGIN_SHARE, _MARGIN_PER_SHARD = 0.01, MIB  # for the file system's own records, and for rounding to its blocks


@dataclass(frozen=True)
class Outcome:
    written: tuple[Path, ...]  # or, in a rehearsal, to be written; the other outputs already hold what they should
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class _Task:
    index: int
    conversion: Conversion
    path: Path


class _Finished(NamedTuple):
    input: Shard
    output: Shard  # which an earlier run wrote


@dataclass(frozen=True)
class Writer:
    model: Model
    conversions: Sequence[Conversion]  # and paths: one for each shard
    paths: Sequence[Path]
    selection: slice  # the shards to do
    force: bool
    replace: bool
    jobs: int
    undoing: bool = False  # it gives back the very bytes that layoutc rewrote

    def write(self, progress: Progress | None) -> Outcome:
        existing, wanted = self._tasks()
        warnings = self._check_other_shards()
        for path in self.paths[self.selection]:
            clear_leftovers(path)
        self._check_room(wanted)
        old = [task.path for task in wanted if len(wanted) > 1 and not self.replace and os.path.lexists(task.path)]
        staged = bool(old) and _can_stage(wanted)
        doubted = _doubted(wanted) if old and not staged else []
        finished = [_Finished(task.conversion.shard, self._open_finished(task)) for task in existing]
        to_read = [*(task.conversion.shard for task in wanted), *doubted, *chain.from_iterable(finished)]
        to_read_back = sum(task.conversion.size for task in wanted) if self.replace else 0
        jobs = Jobs(self.jobs, sum(shard.size for shard in to_read) + to_read_back, progress)
        jobs.map(_require_same_original, finished)
        jobs.map(_require_sound, doubted)
        with closing(Changeover(old, len(wanted) if staged else 1)) as changeover:
            try:
                jobs.map(partial(self._write_one, changeover), wanted)
            except NoRoomError:  # as with a quota, which the free space does not show
                rest = [task for task in wanted if task.path not in changeover.waiting]
                if not (changeover.waiting and self._may_fit_without(old, rest)):
                    raise
                self._finish_unstaged(changeover, rest, jobs)
        return Outcome(tuple(task.path for task in wanted), warnings)

    def rehearse(self) -> Outcome:
        """Raises where `write` would refuse to start. It judges an existing output by its header and samples."""
        existing, wanted = self._tasks()
        warnings = self._check_other_shards()
        if wanted:
            require_writable_folder(wanted[0].path)
        leftovers = [name for path in self.paths[self.selection] for name in leftover_paths(path)]
        self._check_room(wanted, reclaimable=sum(map(size_on_disk, leftovers)))
        for task in existing:
            self._open_finished(task)
        return Outcome(tuple(task.path for task in wanted), warnings)

    def _tasks(self) -> tuple[list[_Task], list[_Task]]:
        """Those whose output must already be finished, and those to write."""
        tasks = [_Task(index, *pair) for index, pair in enumerate(zip(self.conversions, self.paths, strict=True))]
        tasks = [task for task in tasks[self.selection] if not (self.replace and task.conversion.changes_nothing)]
        if self.replace:
            check_replaceable([task.path for task in tasks], self.undoing)
            for task in tasks:
                require_keepable(task.path)
        else:
            check_destinations(self.model, [task.path for task in tasks])
        existing: list[_Task] = []
        wanted: list[_Task] = []
        for task in tasks:
            (wanted if self._may_take(task.path) else existing).append(task)
        return existing, wanted

    def _open_finished(self, task: _Task) -> Shard:
        """The output that is there, if its header and samples are what the task would write, in any format version."""
        found, wanted = open_existing(task.path), task.conversion
        if not (
            found
            and replace(wanted, shard=found).changes_nothing
            and to_original(found).size == to_original(wanted.shard).size
            and holds_same_weights(found, self.model, task.index)
        ):
            raise already_exists(task.path)
        return found

    def _may_take(self, path: Path) -> bool:
        return self.force or self.replace or not os.path.lexists(path)

    def _check_other_shards(self) -> tuple[str, ...]:
        """With --shard, the set's other names are not ours to clear: other runs may be writing them."""
        own = range(len(self.paths))[self.selection]
        for index, path in enumerate(self.paths):
            if self.replace or index in own or not os.path.lexists(path):
                continue
            if not holds_same_weights(open_existing(path), self.model, index):
                cause = f"{path}: it is not of the same model as {self.model.path}"
                if not self.force:
                    raise LayoutcError(f"{cause}. Overwrite the set with --force, or name another with -o.")
                return (f"{cause}. Do not run the set until every shard has been overwritten.",)
        return ()

    def _check_room(self, tasks: list[_Task], reclaimable: int = 0) -> None:
        """A file that takes another's place needs room for both until it is finished, and then for its growth."""
        overlaps = [min(task.conversion.size, size_on_disk(task.path)) for task in tasks]
        growth = sum(task.conversion.size for task in tasks) - sum(overlaps)
        if tasks:
            require_space(tasks[0].path, growth + sum(sorted(overlaps)[-jobs_at_once(self.jobs) :]), reclaimable)

    def _may_fit_without(self, old: list[Path], tasks: list[_Task]) -> bool:
        """The disk has just refused the shards in hand, so at the least the others need the old set's room."""
        others = sorted(task.conversion.size for task in tasks)[: -jobs_at_once(self.jobs)]
        return sum(others) < sum(map(size_on_disk, old))

    def _finish_unstaged(self, changeover: Changeover, tasks: list[_Task], jobs: Jobs) -> None:
        doubted = _doubted(tasks)
        jobs.resume(sum(shard.size for shard in doubted) + sum(task.conversion.shard.size for task in tasks))
        jobs.map(_require_sound, doubted)
        changeover.publish()
        jobs.map(partial(self._write_one, changeover), tasks)

    def _write_one(self, changeover: Changeover, task: _Task, advance: Advance) -> None:
        shard = task.conversion.shard
        with ExitStack() as cleanup:
            output = cleanup.enter_context(open_output(task.path, shard.header.state.mode & 0o666 | 0o600))
            require_space(task.path, task.conversion.size)
            if self.replace:
                copy_owner(shard.path, output.descriptor)  # first, so that a refusal costs no time
            checksums = _transfer_checked(task.conversion, output.write, advance)
            if self.replace:
                copy_attributes(shard.path, output.descriptor)
            output.flush()
            if self.replace:
                _read_back(output, checksums, advance)
            elif not self._may_take(task.path):
                raise already_exists(task.path)
            _require_unchanged(shard)
            advance(0)  # the last chance to be stopped
            changeover.add(output, cleanup)


def _can_stage(tasks: list[_Task]) -> bool:
    """The whole new set can wait beside the old one."""
    size = sum(task.conversion.size * (1 + _MARGIN_SHARE) + _MARGIN_PER_SHARD for task in tasks)
    return len(tasks) <= _MOST_HELD_BACK and size <= free_space(tasks[0].path.parent)


def _doubted(tasks: list[_Task]) -> list[Shard]:
    """An old set that has to go early must not go for an input that then turns out to be damaged."""
    return [task.conversion.shard for task in tasks if task.conversion.shard.stamp]


def _require_unchanged(shard: Shard) -> None:
    with open_input(shard.path) as file:
        file.check_unchanged(shard.header.state)


def _require_sound(shard: Shard, advance: Advance) -> None:
    _transfer_checked(to_original(shard), discard, advance)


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


def _require_same_original(finished: _Finished, advance: Advance) -> None:
    """Reads every byte of both: two fine-tunes of one model can have the very same header and samples."""
    expected = _transfer_checked(to_standard(finished.input), discard, advance)
    found = transfer(to_original(finished.output), discard, advance)
    if found != expected or find_damage(finished.output, found):
        raise already_exists(finished.output.path)
