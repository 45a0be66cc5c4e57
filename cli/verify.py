"""`layoutc verify`."""

import click

from layoutc.cli.file_options import jobs_option, model_argument
from layoutc.cli.messages import name_set, say
from layoutc.cli.progress import showing_progress


@click.command("verify", short_help="Check every byte of a rewritten model.")
@model_argument
@click.option("--against", metavar="ORIGINAL", help="Compare with the original model too.")
@jobs_option
def command(model: tuple[str, ...], against: str | None, jobs: int) -> None:
    """Check every byte of a rewritten model against its stored checksums.

    \b
    Examples:
      layoutc verify model.layoutc.gguf
      layoutc verify model.layoutc.gguf --against model.gguf
    """
    from layoutc.rewriter import verify

    with showing_progress("Verifying") as progress:
        result = verify(model, against, jobs=jobs, progress=progress)
    if result.unchecked:
        say(f"warning: not checked, because not rewritten: {name_set(result.unchecked)}", err=True)
    say(f"{name_set((result.path,))}: OK. {result.tensors} tensors match {against or 'their stored checksums'}.")
