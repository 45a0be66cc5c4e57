"""Puts rewritten copies in place of the models that a command names."""

from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from layoutc.errors import LayoutcError
from layoutc.rewriter.auto import command as options
from layoutc.rewriter.auto import obstacles, store
from layoutc.rewriter.auto.command import Command, Option
from layoutc.rewriter.hub import choosing

if TYPE_CHECKING:  # huggingface_hub takes longer to import than all the rest
    from layoutc.rewriter.hub.repository import Repository

_TAKE_PROJECTORS = ("server", "cli", "mtmd-cli", "tts")
_HEAD_FOR = {
    "draft-mtp": "mtp-",
    "draft-eagle3": "eagle3-",
    "draft-dflash": "dflash-",
    "draft-dflash2": "dflash-",
    "draft-lilicorr": "dflash-",
    "draft-dspark": "dspark-",
}


def substitute(command: Command, target: str, say: store.Say, showing: store.Showing) -> None:
    """Changes the command. If it raises, the main model cannot gain, and the command is to be dropped."""
    if not (command.value(options.MODEL) or command.value(options.REPOSITORY)):
        raise LayoutcError("the command names no model with -m or -hf.")
    found = obstacles.check(command)
    # `-dev none` does not keep every release's projector and draft model off a GPU.
    work = _Substitution(command, target, say, showing, rewrites_companions=not (found and found.gpus))
    name = command.value(options.REPOSITORY) or command.value(options.MODEL)
    work.models()
    work.projector()
    work.draft()
    if name and not command.value(options.ALIAS):  # clients ask a server for a model by this name
        command.environment[options.ALIAS.variable] = name


@dataclass(frozen=True)
class _Substitution:
    command: Command
    target: str
    say: store.Say
    showing: store.Showing
    rewrites_companions: bool

    def models(self) -> None:
        command = self.command
        names, files = command.values(options.REPOSITORY), command.values(options.REPOSITORY_FILE)
        typed = command.values(options.MODEL) if command.tool == "bench" or not names else []
        paths = [self._copy(Path(path)) for path in typed]
        for name, file in zip_longest(names, files[: len(names)]):
            repository, tag = self._open(name)
            if "preset.ini" in repository.files:
                raise LayoutcError(f"{name} holds presets, not a model.")
            model = file or repository.model(tag)
            paths.append(self._copy(repository.fetch(model)))
            self._fetch_companions(repository, model, tag)
        command.replace([options.MODEL, options.REPOSITORY, options.REPOSITORY_FILE], options.MODEL, paths)

    def projector(self) -> None:
        if (path := self.command.value(options.PROJECTOR)) and not self.command.value(options.PROJECTOR_URL):
            self.command.replace([options.PROJECTOR], options.PROJECTOR, [self._companion(Path(path))])

    def draft(self) -> None:
        file, name = self.command.value(options.DRAFT), self.command.value(options.DRAFT_REPOSITORY)
        if name:
            repository, tag = self._open(name)
            if not file and any(head in each for each in repository.files for head in choosing.DRAFT_HEADS):
                self.say(f"{name} has draft heads, among which llama.cpp chooses, so the draft stays plain")
                return
            path = self._companion(repository.fetch(file or repository.model(tag)))
            self.command.replace([options.DRAFT, options.DRAFT_REPOSITORY], options.DRAFT, [path])
        elif file:
            self.command.replace([options.DRAFT], options.DRAFT, [self._companion(Path(file))])

    def _fetch_companions(self, repository: "Repository", model: str, tag: str) -> None:
        """What llama.cpp would fetch with the model. An unknown program gets variables, which it may ignore."""
        command = self.command

        def add(option: Option, file: str | None) -> None:
            if file:
                command.replace([option], option, [str(repository.fetch(file))], typed=command.tool is not None)

        declined = command.switch(options.NO_PROJECTOR) is not None or command.switch(options.FIND_PROJECTOR) is False
        has_one = command.value(options.PROJECTOR) or command.value(options.PROJECTOR_URL)
        if command.tool in (None, *_TAKE_PROJECTORS) and not (declined or has_one):
            add(options.PROJECTOR, choosing.best_companion(repository.files, model, choosing.PROJECTOR))
        for head in filter(None, map(_HEAD_FOR.get, command.every_value(options.SPECULATION))):
            if not (command.value(options.DRAFT) or command.value(options.DRAFT_REPOSITORY)):
                add(options.DRAFT, choosing.best_companion(repository.files, model, head, tag))

    def _open(self, name: str) -> tuple["Repository", str]:
        from layoutc.rewriter.hub.repository import open_repository

        repository, tag = choosing.split_name(name)
        token, offline = self.command.value(options.TOKEN), bool(self.command.switch(options.OFFLINE))
        return open_repository(repository, self.say, token, offline), tag

    def _copy(self, path: Path) -> str:
        return str(store.rewritten(path, self.target, self.say, self.showing))

    def _companion(self, path: Path) -> str:
        try:
            return self._copy(path) if self.rewrites_companions else str(path)
        except LayoutcError as error:
            self.say(f"{path.name} stays as it is: {str(error).removeprefix(f'{path}: ')}")
            return str(path)
