"""`-hf`, for the commands that take a model."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from layoutc.cli.messages import note
from layoutc.errors import LayoutcError

if TYPE_CHECKING:
    from layoutc.rewriter.hub.repository import Repository
    from layoutc.rewriter.model import Model

FLAGS, METAVAR = ("-hf", "--hf-repo"), "USER/REPO[:QUANT]"
optional_model = click.argument("model", nargs=-1, metavar="[MODEL]")
hub_option = click.option(
    *FLAGS, "hub_name", metavar=METAVAR, help="A model on Hugging Face, chosen as llama.cpp does, in place of MODEL."
)


def require_one(model: tuple[str, ...], hub_name: str | None) -> None:
    if bool(model) == (hub_name is not None):
        raise click.UsageError("Give either MODEL or -hf USER/REPO[:QUANT].")


def fetched(hub_name: str) -> Path:
    repository, tag = opened(hub_name)
    return repository.fetch(repository.model(tag))


def header(hub_name: str) -> "Model":
    repository, tag = opened(hub_name)
    return repository.header(repository.model(tag))


def headers(hub_name: str) -> Iterator[tuple[str, "Model"]]:
    """Without a tag, all of the repository's models that can be read. Each comes with the name that -hf takes."""
    from layoutc.rewriter.hub.choosing import models_among, name_for

    repository, tag = opened(hub_name)
    usual = repository.model(tag)
    files = [usual] if tag else models_among(repository.files)
    for number, file in enumerate(files, 1):
        if len(files) > 1:
            note(f"reading the header of {file} ({number} of {len(files)})")
        try:
            model = repository.header(file)
        except LayoutcError as error:
            if file == usual:
                raise
            note(f"left out: {error}")
        else:
            own_tag = name_for(repository.files, file)
            yield f"{repository.name}:{own_tag}" if own_tag else f"{repository.name}/{file}", model


def opened(hub_name: str) -> tuple["Repository", str]:
    """With the tag."""
    from layoutc.rewriter.hub.choosing import split_name
    from layoutc.rewriter.hub.repository import open_repository

    name, tag = split_name(hub_name)
    return open_repository(name, note), tag
