"""`layoutc restore`."""

from typing import Any

import click

from layoutc.cli.file_options import check_output_options, model_argument, output_options
from layoutc.cli.messages import name_set, say
from layoutc.cli.progress import showing_progress


@click.command("restore")
@model_argument
@output_options
def command(model: tuple[str, ...], **options: Any) -> None:
    """Give back the original of a rewritten model, byte for byte.

    By default model.layoutc.gguf gives model.gguf, and any other NAME.gguf gives NAME.restored.gguf.

    It also rescues files that llama.cpp refuses: ik_llama.cpp's Q4_K_R4, Q5_K_R4 and Q6_K_R4, and the retired
    Q4_0_4_4, Q4_0_4_8 and Q4_0_8_8.

    \b
    Examples:
      layoutc restore model.layoutc.gguf
      layoutc restore old-Q4_0_4_4.gguf -o old-Q4_0.gguf
      layoutc restore big-00001-of-00009.gguf --replace
    """
    from layoutc.rewriter import restore

    check_output_options(options)
    with showing_progress("Restoring") as progress:
        result = restore(model, progress=progress, **options)
    for warning in result.warnings:
        say(f"warning: {warning}", err=True)
    if not result.written:
        say(f"Nothing to do: already restored as {name_set(result.paths)}.")
    elif result.rescued:
        say(f"Wrote {name_set(result.written)}, with standard types. The input had no checksums to check it by.")
    else:
        say(f"Wrote {name_set(result.written)}: the original, byte for byte.")
