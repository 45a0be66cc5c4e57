"""layoutc compare"""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from layoutc.cli import hub
from layoutc.cli.measuring import rounds_option
from layoutc.cli.messages import say
from layoutc.cli.progress import cleaning_up, showing_progress
from layoutc.errors import LayoutcError

if TYPE_CHECKING:
    from layoutc.measure.compare.forms import Forms
    from layoutc.rewriter.model import Model

_FILE, _TOKENS = click.Path(path_type=Path, readable=False), click.IntRange(1, 1 << 20)
_SUFFIXES = (".md", ".json")


@click.command(short_help="Measure your llama.cpp with and without layoutc.")
@hub.optional_model
@hub.hub_option
@click.option("--llama-cpp", "place", type=_FILE, metavar="PATH", help="Its folder.  [default: found on the PATH]")
@click.option("--text", type=_FILE, metavar="FILE", help="To compare answers on.  [Python's language reference]")
@click.option(
    "--chunks", type=click.IntRange(0, 1024), default=4, metavar="N", help="Of 512 tokens of it; 0 for none.  [4]"
)
@click.option("--prompt", type=_TOKENS, metavar="N", help="Tokens to read in each run.  [256]")
@click.option("--generate", type=_TOKENS, default=32, metavar="N", help="Tokens to write in each run.  [32]")
@click.option(
    "--context",
    "contexts",
    type=click.IntRange(0, 1 << 20),
    multiple=True,
    metavar="N",
    help="The long context, timed beside an empty one; repeat for more, or 0 for none.  [2048]",
)
@click.option("--threads", type=click.IntRange(1, 1024), metavar="N", help="[default: the big cores]")
@click.option("--kv-type", default="f16", metavar="K[/V]", help="The KV cache's type: f16, q8_0, q4_0...  [f16]")
@rounds_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of Markdown.")
@click.option("-o", "--output", type=_FILE, metavar="NAME", help="Also write NAME.md and NAME.json.")
def command(model: tuple[str, ...], hub_name: str | None, as_json: bool, output: Path | None, **given: Any) -> None:
    """Measure your own llama.cpp at its best against layoutc: speed, memory, start time, and how far answers move.

    MODEL may be plain or rewritten. The other form is made for the run, so it needs room for one copy. It runs
    llama-bench and llama-perplexity on the CPU, for some minutes: keep the machine otherwise idle. The table is
    Markdown, to paste into a bug report. An embedding model or a reranker runs in llama-server instead, on texts cut
    from --text, and the options about tokens do not apply.

    \b
    Examples:
      layoutc compare model.gguf
      layoutc compare -hf ggml-org/gemma-3-1b-it-GGUF:Q4_K_M --llama-cpp llama.cpp/build/bin -o result
      layoutc compare model.gguf --text notes.txt --context 8192 --kv-type q8_0
      layoutc compare model.gguf --context 0 --chunks 0 --rounds 1
    """
    hub.require_one(model, hub_name)
    from layoutc.compiler.attention.cache_types import parse_cache_types
    from layoutc.measure.compare.answers import text_from
    from layoutc.measure.compare.encoders import is_encoder
    from layoutc.measure.compare.forms import require_both_forms
    from layoutc.rewriter.model import open_model
    from layoutc.runtime.hardware.topology import host_cores

    outputs = _outputs(output) if output else []
    given |= {"cache": parse_cache_types(given["kv_type"]), "text": text_from(given["text"])}
    given["threads"] = given["threads"] or host_cores().big
    opened = open_model(hub.fetched(hub_name) if hub_name else model)
    require_both_forms(opened)
    table, figures = (_of_encoder if is_encoder(opened) else _of_decoder)(opened, given)
    record = json.dumps(figures, indent=2)
    click.echo(record if as_json else table)
    for path, view in zip(outputs, (table, record), strict=False):
        path.write_text(view + "\n", "utf-8")


def _of_decoder(model: "Model", given: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    from layoutc.measure.compare.comparison import compare
    from layoutc.measure.compare.markdown import markdown
    from layoutc.measure.compare.programs import find_programs
    from layoutc.measure.compare.settings import Settings, lengths_for

    programs, generated = find_programs(given["place"]), given["generate"]
    prompt, contexts = lengths_for(model, given["prompt"], generated, given["contexts"])
    settings = Settings(given["threads"], given["cache"], prompt, generated, contexts, given["rounds"], given["chunks"])
    with _forms(model, programs.bench) as forms:
        result = compare(model, forms, programs, settings, given["text"], _say_step)
    return markdown(result), result.as_json()


def _of_encoder(model: "Model", given: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    from layoutc.measure.compare.encoders import compare_encoder
    from layoutc.measure.compare.markdown import encoder_markdown
    from layoutc.measure.compare.programs import find_program

    server = find_program(given["place"], "server")
    with _forms(model, server) as forms:
        result = compare_encoder(model, forms, server, given["text"], given["threads"], given["rounds"], _say_step)
    return encoder_markdown(result), result.as_json()


@contextmanager
def _forms(model: "Model", program: Path) -> Iterator["Forms"]:
    from layoutc.measure.compare.forms import both_forms

    _say_step(f"Comparing with {program}")
    with cleaning_up(), ExitStack() as stack:
        with showing_progress("Copying") as progress:
            forms = stack.enter_context(both_forms(model, progress))
        yield forms


def _say_step(step: str) -> None:
    say(step, err=True)


def _outputs(name: Path) -> list[Path]:
    """Checked first, so that a slip costs neither the wait nor a file."""
    if not name.name or not name.parent.is_dir() or name.is_dir():
        raise LayoutcError(f"{name}: -o takes a name in a folder that exists, such as result.")
    stem = name.stem if name.suffix in _SUFFIXES else name.name
    paths = [name.with_name(stem + suffix) for suffix in _SUFFIXES]
    if taken := next(filter(os.path.lexists, paths), None):
        raise LayoutcError(f"{taken}: it exists, and -o would overwrite it. Remove it, or give -o another name.")
    return paths
