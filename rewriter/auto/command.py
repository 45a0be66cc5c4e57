"""The options of a llama.cpp command that bear on its models, whether they are words or environment variables."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Option(NamedTuple):
    flags: tuple[str, ...]  # every release knows the first
    variable: str = ""


MODEL = Option(("-m", "--model"), "LLAMA_ARG_MODEL")
REPOSITORY = Option(("-hf", "-hfr", "--hf-repo"), "LLAMA_ARG_HF_REPO")
REPOSITORY_FILE = Option(("-hff", "--hf-file"), "LLAMA_ARG_HF_FILE")
TOKEN = Option(("-hft", "--hf-token"), "HF_TOKEN")
OFFLINE = Option(("--offline",), "LLAMA_ARG_OFFLINE")
MODEL_URL = Option(("-mu", "--model-url"), "LLAMA_ARG_MODEL_URL")
DOCKER = Option(("-dr", "--docker-repo"), "LLAMA_ARG_DOCKER_REPO")
MORE_SHARDS = Option(("--shard", "--ple"), "LLAMA_ARG_SHARD")
ALIAS = Option(("-a", "--alias"), "LLAMA_ARG_ALIAS")
PROJECTOR = Option(("--mmproj", "-mm"), "LLAMA_ARG_MMPROJ")
PROJECTOR_URL = Option(("--mmproj-url", "-mmu"), "LLAMA_ARG_MMPROJ_URL")
FIND_PROJECTOR = Option(("--mmproj-auto",), "LLAMA_ARG_MMPROJ_AUTO")
NO_PROJECTOR = Option(("--no-mmproj", "--no-mmproj-auto"), "LLAMA_ARG_NO_MMPROJ_AUTO")
DRAFT = Option(("-md", "--model-draft", "--spec-draft-model"), "LLAMA_ARG_SPEC_DRAFT_MODEL")
DRAFT_REPOSITORY = Option(("-hfd", "-hfrd", "--hf-repo-draft", "--spec-draft-hf"), "LLAMA_ARG_SPEC_DRAFT_HF_REPO")
SPECULATION = Option(("--spec-type",), "LLAMA_ARG_SPEC_TYPE")
DEVICE = Option(("-dev", "--device"), "LLAMA_ARG_DEVICE")
RPC = Option(("--rpc", "-rpc"), "LLAMA_ARG_RPC")
PLACEMENT = Option(("-ot", "--override-tensor"), "LLAMA_ARG_OVERRIDE_TENSOR")
CHECK_TENSORS = Option(("--check-tensors",))
_TRUE, _FALSE = ("on", "enabled", "true", "1"), ("off", "disabled", "false", "0")


class Command:
    def __init__(self, words: Sequence[str], environment: Mapping[str, str]) -> None:
        self.words, self.environment = list(words), dict(environment)
        # It may follow a launcher and its options, such as `taskset -c 0-3`.
        self._start = next((n for n, word in enumerate(words) if _is_llama_program(word) and shutil.which(word)), 0)

    @property
    def program(self) -> str:
        return self.words[self._start]

    @property
    def launcher(self) -> list[str]:
        """With its options; for a program that is not llama.cpp's own, the whole command."""
        return self.words[: self._start] if self.tool else self.words

    @property
    def invocation(self) -> list[str]:
        """The program, with its subcommand if it holds every tool."""
        length = 2 if Path(self.program).name == "llama" else 1
        return self.words[self._start : self._start + length]

    @property
    def tool(self) -> str | None:
        """Such as `server`, for llama-server and for `llama serve`. None for a program that is not llama.cpp's own."""
        if not _is_llama_program(self.program):
            return None
        name = Path(self.program).name.partition("-")[2] or "".join(self.words[self._start + 1 :][:1])
        return {"serve": "server", "client": "cli", "get": "download"}.get(name, name)

    def values(self, option: Option) -> list[str]:
        """Those that count. llama-bench runs all that it is given and reads no variable; the rest take the last."""
        typed = [self.words[place + 1] for place in self._places(option) if place + 1 < len(self.words)]
        if self.tool == "bench":
            return [each for value in typed for each in value.split(",")]
        return list(filter(None, typed[-1:] or [self.environment.get(option.variable, "")]))

    def value(self, option: Option) -> str | None:
        return next(reversed(self.values(option)), None)

    def every_value(self, option: Option) -> list[str]:
        """For an option whose lists add up."""
        typed = [word for place in self._places(option) for word in self.words[place + 1 :][:1]]
        return [
            each for value in (self.environment.get(option.variable, ""), *typed) for each in value.split(",") if each
        ]

    def switch(self, option: Option) -> bool | None:
        setting = self.environment.get(option.variable)
        return True if self._places(option) or setting in _TRUE else False if setting in _FALSE else None

    def replace(self, options: Sequence[Option], new: Option, values: Sequence[str], *, typed: bool = False) -> None:
        """Takes the options out, and puts `new` where the last one was: in the environment, if none was typed."""
        places = sorted(place for option in options for place in self._places(option))
        for option in options:
            self.environment.pop(option.variable, None)
        if places:
            flag = self.words[places[-1]] if self.words[places[-1]] in new.flags else new.flags[0]
            self.words[places[-1] : places[-1] + 2] = [flag, ",".join(values)]
            for place in reversed(places[:-1] if self.tool else []):  # else they may be a launcher's or Python's own
                del self.words[place : place + 2]
        elif typed:
            self.words += [new.flags[0], ",".join(values)]
        else:
            self.environment[new.variable] = ",".join(values)

    def _places(self, option: Option) -> list[int]:
        """The -m that follows an interpreter, as in `python -m llama_cpp.server`, is its own."""
        first = self._start + 1
        if Path(self.program).name.startswith("python") and "-m" in self.words[first : first + 1]:
            first += 2
        spelt = ((n, word.replace("_", "-") if word.startswith("--") else word) for n, word in enumerate(self.words))
        return [n for n, word in spelt if n >= first and word in option.flags]


def _is_llama_program(word: str) -> bool:
    name = Path(word).name
    return name == "llama" or (name.startswith("llama-") and "." not in name)
