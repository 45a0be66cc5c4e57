"""Lists what a release promises, as names that a later one may add to and never take from.

Run as a script in a checkout of a release, this prints that release's promises.json. It imports only from layoutc.
"""

import importlib
import inspect
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from layoutc.cli.main import cli
from layoutc.compiler.canonical import digest
from layoutc.compiler.language.builtin import builtin_layouts, source_layouts

DATA = Path(__file__).resolve().parents[1] / "data/0.1.0"
CALLS = (
    "layoutc.runtime:preload",
    "layoutc.compiler.canonical:digest",
    *(f"layoutc.report:{name}" for name in ("Draft", "Report.as_json", "Report.text", "Scenario", "forecast")),
    *(f"layoutc.rewriter:{name}" for name in ("inspect", "restore", "rewrite", "verify")),
    "layoutc.runtime:load",
    *(f"layoutc.runtime:Kernels.{name}" for name in ("dequantize", "matmul", "pack", "unpack")),
)
JSON_COMMANDS = (
    "devices",
    "devices rpi5",
    "inspect plain.gguf",
    "inspect ik_llama.gguf",
    "rewrite plain.gguf --device rpi5",
    "rewrite plain.gguf --device rpi5 --dry-run",
    "report llama-3.1-8b --device rpi5",
    "report llama-3.1-8b --device rpi5 --device graviton4",
    "report llama-3.1-8b --device rpi5 --perf-stat perf.csv",
    "report --size-gb 1 --bandwidth 10",
    "bench Q8_0 --rounds 1 --threads 1",
    "bench Q8_0 --core neoverse-n1",
)


def parameters(call):
    """Those that may be given by position, with their places, and the defaults of all."""
    module, _, path = call.partition(":")
    found = importlib.import_module(module)
    for name in path.split("."):
        found = getattr(found, name)
    return [
        (each.name if each.kind is each.KEYWORD_ONLY else f"{place}:{each.name}")
        + ("" if each.default is each.empty else f"={each.default!r}")
        for place, each in enumerate(inspect.signature(found).parameters.values())
    ]


def spellings(name):
    """A command's flags, with `=` after those that take a value, and the places of its arguments."""
    params = cli.get_command(None, name).params if name else cli.params
    arguments = [each for each in params if isinstance(each, click.Argument)]
    options = [each for each in params if each not in arguments]
    flags = [flag + ("" if each.is_flag else "=" * each.nargs) for each in options for flag in each.opts]
    return [f"argument{place}" for place in range(len(arguments))] + flags


def json_keys(command, folder):
    """The paths to every key in what the command prints, run in an empty folder."""
    for source in (DATA / "plain.gguf", DATA / "ik_llama.gguf"):
        (folder / source.name).write_bytes(source.read_bytes())
    (folder / "perf.csv").write_bytes((DATA.parents[1] / "report/perf/reference.csv").read_bytes())
    words = [sys.executable, "-m", "layoutc", *command.split(), "--json"]
    result = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return sorted(set(_key_paths(json.loads(result.stdout), "")))


def _key_paths(value, path):
    if isinstance(value, list):
        for item in value:
            yield from _key_paths(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _key_paths(item, f"{path}.{key}")


def digests():
    return {layout.name: digest(layout) for layout in (*source_layouts().values(), *builtin_layouts().values())}


def _record():
    keys = {}
    for command in JSON_COMMANDS:
        with tempfile.TemporaryDirectory() as folder:
            keys[command] = json_keys(command, Path(folder))
    return {
        "calls": {call: " ".join(parameters(call)) for call in CALLS},
        "commands": {name: " ".join(spellings(name)) for name in ("", *cli.list_commands(None))},
        "json": {command: " ".join(paths) for command, paths in keys.items()},
        "digests": digests(),
    }


if __name__ == "__main__":
    print(json.dumps(_record(), indent=2))
