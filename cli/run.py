"""layoutc run"""

import click


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--fast", is_flag=True, help="Read prompts faster, by rounding weights to int8. Batches under 32 tokens stay exact."
)
@click.argument("words", nargs=-1, required=True, metavar="-- COMMAND...", type=click.UNPROCESSED)
def command(words: tuple[str, ...], fast: bool) -> None:
    """Run a llama.cpp program so that it can load rewritten models.

    It works with any program that uses llama.cpp's shared libraries. Kernels are compiled when a model first needs
    them, and cached. Signals, the terminal and the exit status are the command's own.

    A rewritten model also gets layoutc's attention, so leave flash attention on. LAYOUTC_ATTENTION=always gives it to
    plain models too, and off to none. LAYOUTC_VERBOSE=1 says why, where llama.cpp keeps its own.

    While a model first runs, layoutc times a few ways to read it from memory, and remembers the fastest. That changes
    no result. LAYOUTC_CALIBRATE=0 turns it off.

    \b
    Examples:
      layoutc run -- llama-server -m model.layoutc.gguf
      layoutc run --fast -- llama-server -m model.layoutc.gguf
      layoutc run -- python my_llama_cpp_script.py
      LAYOUTC_TARGET=neon-dotprod layoutc run -- llama-bench -m model.layoutc.gguf
    """
    from layoutc.bridge.launch import run

    run(words, fast)
