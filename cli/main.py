"""The `layoutc` command. Each subcommand is imported only when it is asked for."""

import errno
import gc
import importlib
import sys

import click

from layoutc import __version__
from layoutc.cli import process
from layoutc.errors import NO_MEMORY, NO_THREAD, LayoutcError, printable

# Each name is a module of this package that defines `command`.
COMMANDS = (
    "run",
    "compare",
    "report",
    "rewrite",
    "store",
    "restore",
    "verify",
    "inspect",
    "bridge",
    "compile",
    "explain",
    "bench",
    "tune",
    "devices",
    "doctor",
)


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"layoutc.cli.{cmd_name}").command
        return command


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="layoutc")
def cli() -> None:
    """Run a GGUF model faster, in the llama.cpp or other ggml program that you have.

    \b
    Examples:
      layoutc run -- llama-server -hf ggml-org/gemma-3-1b-it-GGUF:Q4_K_M
      layoutc compare model.gguf
      layoutc report model.gguf --device rpi5
      layoutc rewrite model.gguf
      layoutc run -- llama-server -m model.layoutc.gguf
      layoutc compile q4k_x4.layout
    """


def main() -> None:
    gc.set_threshold(200_000)  # imports make many objects and no garbage: sweeping them costs a tenth of start-up
    process.prepare()
    try:
        cli(prog_name="layoutc")
    except Exception as error:
        if (message := _message(error)) is None:
            raise
        click.echo("layoutc: " + "\n".join(map(printable, message.split("\n"))), err=True)
        process.drop_unwritten_output()
        sys.exit(1)
    finally:
        gc.freeze()  # and so does the last sweep, at exit


def _message(error: BaseException) -> str | None:
    """None for a bug in layoutc, whose traceback is wanted."""
    if isinstance(error, LayoutcError):
        return str(error)
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return NO_MEMORY
    if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
        return NO_THREAD
    if isinstance(error, ImportError) and "failed to map segment" in str(error):
        return f"cannot load a Python package, which is on a noexec mount, or else the process is {NO_MEMORY}"
    return str(error) if isinstance(error, OSError) else None
