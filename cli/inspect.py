"""`layoutc inspect`."""

import json

import click

from layoutc.cli import tensors
from layoutc.cli.streaming import model_argument


@click.command("inspect")
@model_argument
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(model: tuple[str, ...], as_json: bool) -> None:
    """List a model's tensors, with the layout of each or why it is plain.

    \b
    Examples:
      layoutc inspect model.layoutc.gguf
      layoutc inspect model-00001-of-00009.gguf --json
    """
    from layoutc.rewriter import inspect

    choices = inspect(model)
    if as_json:
        click.echo(json.dumps({"tensors": tensors.as_json(choices)}, indent=2))
    else:
        click.echo(f"{tensors.listing(choices)}\n\n{tensors.summary(choices)}")
