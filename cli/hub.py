"""`-hf`, for the commands that take a model."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from layoutc.cli.streaming import note

if TYPE_CHECKING:
    from layoutc.hub.repository import Repository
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


def opened(hub_name: str) -> tuple["Repository", str]:
    """With the tag."""
    from layoutc.hub.choosing import split_name
    from layoutc.hub.repository import open_repository

    name, tag = split_name(hub_name)
    return open_repository(name, note), tag
