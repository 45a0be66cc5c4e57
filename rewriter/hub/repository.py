"""One repository, as the hub lists it or, failing that, as the Hugging Face cache holds it."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from layoutc.errors import LayoutcError
from layoutc.rewriter.hub import access, choosing, client
from layoutc.rewriter.hub.client import Say
from layoutc.rewriter.hub.failures import OFFLINE, explained
from layoutc.rewriter.hub.library import HfApi, RepoFile, constants, empty_as_unset, hf_hub_url, utils
from layoutc.shard_names import ShardName
from layoutc.words import size_text

if TYPE_CHECKING:  # a start with nothing to fetch should not wait for numpy
    from layoutc.rewriter.model import Model


@dataclass(frozen=True)
class Repository:
    name: str
    commit: str
    files: Mapping[str, int]  # with their sizes, in the hub's order
    api: HfApi | None  # None if the cache is all that there is
    say: Say

    def model(self, tag: str) -> str:
        if found := choosing.best_model(self.files, tag):
            return found
        where = "the repository" if self.api else "the cached part of the repository"
        tags = [choosing.name_for(self.files, each) or each for each in choosing.models_among(self.files)]
        if tags:
            raise LayoutcError(f"{self.name}:{tag}: {where} has no such model. Choose from {', '.join(tags)}.")
        raise LayoutcError(f"{self.name}: {where} has no GGUF model. Look for one whose name ends in -GGUF.")

    def fetch(self, file: str) -> Path:
        """Its place in the cache, where the rest of its set is too."""
        paths = [self._cached(each) or self._download(each) for each in self._set_of(file)]
        self._name_as_main()
        return paths[0]

    def header(self, file: str) -> "Model":
        """Only the headers of its set are read."""
        from layoutc.rewriter.hub.ranges import RemoteInput
        from layoutc.rewriter.model import model_from, open_model
        from layoutc.rewriter.shard import Shard, read_shard

        def read(path: Path) -> Shard:
            assert self.api
            name = path.relative_to(self.name).as_posix()
            url = hf_hub_url(self.name, name, revision=self.commit, endpoint=self.api.endpoint)
            headers = utils.build_hf_headers(token=self.api.token)
            return read_shard(RemoteInput.at(url, headers, path, self.files[name]))

        if all(map(self._cached, self._set_of(file))):
            return open_model(self.fetch(file))
        return model_from(read(Path(self.name, file)), read)

    def _set_of(self, file: str) -> list[str]:
        if Path(file).is_absolute() or ".." in Path(file).parts or file not in self.files:
            raise LayoutcError(f"{self.name}: it has no file named {file}. Check the name.")
        names = [path.as_posix() for path in ShardName.set_of(Path(file))]
        if missing := next((name for name in names if name not in self.files), None):
            cause = "the repository lacks this shard. Choose another model." if self.api else OFFLINE
            raise LayoutcError(f"{self.name}/{missing}: {cause}")
        return names

    def _cached(self, file: str) -> Path | None:
        path = _folder(self.name) / "snapshots" / self.commit / file
        return path if path.is_file() else None

    def _download(self, file: str) -> Path:
        assert self.api
        self.say(f"fetching {self.name}/{file}, {size_text(self.files[file])}, into the Hugging Face cache")
        with explained(f"{self.name}/{file}"), empty_as_unset():  # hf_xet reads its variables only now
            return Path(self.api.hf_hub_download(self.name, file, revision=self.commit, cache_dir=_cache()))

    def _name_as_main(self) -> None:
        """That lets it be found offline. Done last, so that a download that is cut leaves the older version in use."""
        if self.commit not in ("main", _cached_commit(self.name)):
            with suppress(OSError):  # a cache that others keep may be read-only
                (fresh := _folder(self.name) / f"refs/.main-{os.getpid()}").parent.mkdir(exist_ok=True)
                fresh.write_text(self.commit)
                fresh.replace(fresh.with_name("main"))


def open_repository(name: str, say: Say) -> Repository:
    """llama.cpp's own variables count too, so that both find the same files."""
    api = HfApi(access.endpoint(), access.token_to_send())
    if constants.HF_HUB_OFFLINE:
        if cached := _from_cache(name, say):
            return cached
        raise LayoutcError(f"{name}: {OFFLINE}")
    try:
        with explained(name):
            client.install(say)
            commit = api.model_info(name).sha or "main"
            listed = api.list_repo_tree(name, recursive=True, revision=commit)
            files = {each.path: each.size for each in listed if isinstance(each, RepoFile)}
        return Repository(name, commit, files, api, say)
    except LayoutcError as error:
        if not (cached := _from_cache(name, say)):
            raise
        say(f"{error} Using what is in the cache.")
        return cached


def _cached_commit(name: str) -> str | None:
    try:
        return (_folder(name) / "refs/main").read_text(errors="replace").strip()
    except OSError:
        return None


def _from_cache(name: str, say: Say) -> Repository | None:
    if not (commit := _cached_commit(name)):
        return None
    snapshot = _folder(name) / "snapshots" / commit
    paths = sorted(filter(Path.is_file, snapshot.rglob("*")))
    files = {path.relative_to(snapshot).as_posix(): path.stat().st_size for path in paths}
    return Repository(name, commit, files, None, say) if files else None


def _cache() -> Path:
    return Path(os.environ.get("LLAMA_CACHE") or constants.HF_HUB_CACHE)


def _folder(name: str) -> Path:
    return _cache() / f"models--{name.replace('/', '--')}"
