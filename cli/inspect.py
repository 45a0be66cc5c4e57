"""`layoutc inspect`."""

import json

import click

from layoutc.cli import hub, tensors


@click.command("inspect", short_help="List a model's tensors and their layouts.")
@hub.optional_model
@hub.hub_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(model: tuple[str, ...], hub_name: str | None, as_json: bool) -> None:
    """List a model's tensors, with the layout of each or why it is plain. Only headers are read.

    \b
    Examples:
      layoutc inspect model.layoutc.gguf
      layoutc inspect model-00001-of-00009.gguf --json
      layoutc inspect -hf ggml-org/gemma-3-1b-it-GGUF:Q8_0
    """
    from layoutc.rewriter import inspect

    hub.require_one(model, hub_name)
    choices = inspect(model or hub.header(hub_name or ""))
    if as_json:
        click.echo(json.dumps({"tensors": tensors.as_json(choices)}, indent=2))
    else:
        click.echo(f"{tensors.listing(choices)}\n\n{tensors.summary(choices)}")
