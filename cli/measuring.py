"""What `bench` and `tune` share."""

import click

from layoutc.compiler.targets import TARGET_NAMES
from layoutc.runtime.hardware.costs import MODELLED_CORES

core_option = click.option(
    "--core",
    type=click.Choice(list(MODELLED_CORES)),
    help="Model the cycles of this Arm core, on any machine. For a Cortex-A76 (Raspberry Pi 5) use neoverse-n1.",
)
target_option = click.option(
    "--target", type=click.Choice(TARGET_NAMES), help="[default: the best that this machine, or the core, runs]"
)
rounds_option = click.option(
    "--rounds", type=click.IntRange(min=1), default=3, show_default=True, metavar="N", help="Readings of each timing."
)
