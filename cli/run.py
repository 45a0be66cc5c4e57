"""layoutc run"""

import os

import click

from layoutc.cli.messages import note
from layoutc.errors import LayoutcError


@click.command(
    short_help="Run llama.cpp, Ollama or another ggml program faster.",
    context_settings={"allow_interspersed_args": False},
)
@click.option("--auto", is_flag=True, help="Keep the interleaved weights on disk, so that later starts map them.")
@click.option(
    "--fast", is_flag=True, help="Read prompts faster, by rounding weights to int8. Batches under 32 tokens stay exact."
)
@click.option(
    "--fast-head", is_flag=True, help="Decode faster, by reading only the high bits of the head for unlikely tokens."
)
@click.argument("words", nargs=-1, required=True, metavar="-- COMMAND...", type=click.UNPROCESSED)
def command(words: tuple[str, ...], auto: bool, fast: bool, fast_head: bool) -> None:
    """Run llama.cpp, Ollama or another ggml program on layoutc's kernels.

    Give the command that you already use. It works with any program that uses ggml's shared libraries, on plain and
    rewritten models. Kernels are compiled when a model first needs them, and cached. Signals, the terminal and the exit
    status are the command's own.

    A plain model is interleaved in memory as it starts, where llama.cpp would repack it. LAYOUTC_PLAIN=mapped moves
    no byte but those of a --fast-head, and off leaves plain models to the program. With --auto the interleaved weights
    are also kept on disk, where `layoutc store` lists them.

    Models also get layoutc's attention, so leave flash attention on. LAYOUTC_ATTENTION=off gives it to none, and
    LAYOUTC_VERBOSE=1 says why, where llama.cpp keeps its own.

    With --fast-head the tokens that may be among the 40 likeliest keep their exact logits, and unlikely ones get
    estimates. Leave it off if a grammar, a logit bias or a wide --top-k chooses among unlikely tokens, or if you need
    their probabilities.

    While a model first runs, layoutc times a few ways to read it from memory, and remembers the fastest. That changes
    no result. LAYOUTC_CALIBRATE=0 turns it off.

    \b
    Examples:
      layoutc run -- llama-server -hf ggml-org/gemma-3-1b-it-GGUF:Q4_K_M
      layoutc run -- ollama serve
      layoutc run --auto -- llama-server -m model.gguf
      layoutc run --fast -- llama-server -m model.layoutc.gguf
      layoutc run --fast-head -- llama-cli -m model.gguf
      layoutc run -- python my_llama_cpp_script.py
      LAYOUTC_TARGET=neon-dotprod layoutc run -- llama-bench -m model.layoutc.gguf
    """
    from layoutc.runtime.bridge.launch import become, bridged_environment

    switches = {name: "1" for name, is_on in {"LAYOUTC_FAST": fast, "LAYOUTC_FAST_HEAD": fast_head}.items() if is_on}
    environment = dict(os.environ)
    try:
        environment = bridged_environment() | switches | (_store() if auto else {})
    except (LayoutcError, OSError) as error:
        note(f"the command runs as stock, and cannot open rewritten models: {' '.join(str(error).splitlines())}")
    become(words, environment)


def _store() -> dict[str, str]:
    from layoutc.rewriter.store import open_store, store_folder
    from layoutc.words import size_text

    try:
        if freed := open_store():
            note(f"removed an earlier release's copies, {size_text(freed)}, from {store_folder()}")
    except LayoutcError as error:
        note(f"--auto keeps nothing: {error}")
        return {}
    return {"LAYOUTC_AUTO_STORE": str(store_folder())}
