"""layoutc run"""

import os
from collections.abc import Sequence

import click

from layoutc.errors import LayoutcError


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--auto", is_flag=True, help="Fetch and rewrite the command's models if need be, and run it on those.")
@click.option(
    "--fast", is_flag=True, help="Read prompts faster, by rounding weights to int8. Batches under 32 tokens stay exact."
)
@click.argument("words", nargs=-1, required=True, metavar="-- COMMAND...", type=click.UNPROCESSED)
def command(words: tuple[str, ...], auto: bool, fast: bool) -> None:
    """Run a llama.cpp program so that it can load rewritten models.

    It works with any program that uses llama.cpp's shared libraries. Kernels are compiled when a model first needs
    them, and cached. Signals, the terminal and the exit status are the command's own.

    With --auto, give the command that you already use, with -m or -hf. Each model is rewritten once, into a copy that
    `layoutc store` lists. If that cannot help or cannot be done, it says why and runs the command as typed.

    A rewritten model also gets layoutc's attention, so leave flash attention on. LAYOUTC_ATTENTION=always gives it to
    plain models too, and off to none. LAYOUTC_VERBOSE=1 says why, where llama.cpp keeps its own.

    While a model first runs, layoutc times a few ways to read it from memory, and remembers the fastest. That changes
    no result. LAYOUTC_CALIBRATE=0 turns it off.

    \b
    Examples:
      layoutc run --auto -- llama-server -hf ggml-org/gemma-3-1b-it-GGUF:Q4_K_M
      layoutc run -- llama-server -m model.layoutc.gguf
      layoutc run --fast -- llama-server -m model.layoutc.gguf
      layoutc run -- python my_llama_cpp_script.py
      LAYOUTC_TARGET=neon-dotprod layoutc run -- llama-bench -m model.layoutc.gguf
    """
    from layoutc.runtime.bridge.launch import become, bridged_environment

    environment = os.environ | ({"LAYOUTC_FAST": "1"} if fast else {})
    if auto:
        become(*_automatic(words, environment))
    become(words, bridged_environment(environment))


def _automatic(words: Sequence[str], environment: dict[str, str]) -> tuple[Sequence[str], dict[str, str]]:
    from layoutc.cli.messages import note
    from layoutc.cli.progress import showing_progress
    from layoutc.rewriter.auto.command import Command
    from layoutc.rewriter.auto.substitution import substitute
    from layoutc.runtime.bridge.launch import bridged_environment, require_program
    from layoutc.runtime.hardware.cpu import host_target

    require_program(words[0])
    try:
        environment = bridged_environment(environment)  # as typed, too: the model may be a rewritten one
        changed = Command(words, environment)
        substitute(
            changed, environment.get("LAYOUTC_TARGET") or host_target(), note, lambda: showing_progress("Rewriting")
        )
    except (LayoutcError, OSError) as error:
        note(f"--auto runs the command as typed: {error}")
        return words, environment
    return changed.words, changed.environment
