"""The arguments that `rewrite`, `restore` and `verify` share."""

from collections.abc import Callable
from typing import Any

import click

model_argument = click.argument("model", nargs=-1, required=True, metavar="MODEL")
jobs_option = click.option(
    "--jobs", type=click.IntRange(min=1), default=1, metavar="N", help="Work on up to N shards at a time."
)


def output_options(command: Callable[..., None]) -> Callable[..., None]:
    options = (
        click.option("-o", "--output", metavar="OUT", help="The file, set of shards or folder to write."),
        click.option("--force", is_flag=True, help="Overwrite an existing output."),
        click.option("--replace", is_flag=True, help="Work in place: swap each shard in once it is verified."),
        jobs_option,
        click.option("--shard", type=click.IntRange(min=1), metavar="I", help="Do only shard I, counting from 1."),
    )
    for option in reversed(options):
        command = option(command)
    return command


def check_output_options(options: dict[str, Any]) -> None:
    if options["replace"] and options["output"] is not None:
        raise click.UsageError("--replace keeps the model's own name, so it cannot be used with -o.")
