"""Runs every benchmark, or the parts named, and prints Markdown. Keep the machine otherwise idle."""

import subprocess
import sys
from collections.abc import Sequence

import click

from benchmarks.timing import machine

# Each is a module of this package, with whether it takes --rounds from here.
PARTS = {
    **dict.fromkeys(("models", "hybrids", "head", "plain", "mapped", "attention", "few_bits", "formats"), True),
    **dict.fromkeys(("floats", "prefill", "loop_nest"), True),
    **dict.fromkeys(("arm", "arm_attention", "arm_recurrence", "balance", "fast", "rewrite", "forecast"), False),
}


@click.command(help=__doc__)
@click.argument("parts", type=click.Choice(list(PARTS)), nargs=-1)
@click.option("--rounds", type=click.IntRange(1), help="Turns for each contender, in place of each part's default.")
def command(parts: Sequence[str], rounds: int | None) -> None:
    print(f"# Benchmarks\n\n{machine()}.\n", flush=True)
    failed = []
    for part in parts or PARTS:
        options = ["--rounds", str(rounds)] if rounds and PARTS[part] else []
        # A process each, so that one part's memory and threads cannot disturb the next.
        if subprocess.run([sys.executable, "-m", f"benchmarks.{part}", *options], check=False).returncode:
            failed.append(part)
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    command()
