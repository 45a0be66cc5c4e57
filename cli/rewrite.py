"""`layoutc rewrite`."""

import json
import math
import shlex
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from layoutc.cli import hub, tensors
from layoutc.cli.file_options import check_output_options, output_options
from layoutc.cli.instructions import library_name, preloading_command
from layoutc.cli.messages import announcing_measurement, name_set, say
from layoutc.cli.progress import showing_progress
from layoutc.compiler.targets import TARGET_NAMES
from layoutc.errors import LayoutcError, printable

if TYPE_CHECKING:
    from layoutc.rewriter import Rewritten


@click.command("rewrite", short_help="Interleave a model's weights offline, reversibly.")
@hub.optional_model
@hub.hub_option
@click.option("--device", metavar="NAME", help="Choose layouts for this device; see `layoutc devices`.")
@click.option(
    "--target", type=click.Choice(TARGET_NAMES), help="Choose layouts for this target.  [default: the host's]"
)
@click.option("--layout", "layouts", metavar="FILE", multiple=True, help="Use this file's layouts for their formats.")
@click.option(
    "--include",
    metavar="REGEX",
    multiple=True,
    help="Interleave only the tensors that match, even if plain by default.",
)
@click.option("--exclude", metavar="REGEX", multiple=True, help="Leave the tensors that match plain.")
@click.option("--for", "program", type=click.Choice(["ik_llama"]), help="Write ik_llama.cpp's own R4 types.")
@output_options
@click.option("--dry-run", is_flag=True, help="Show the plan, the gain and any obstacle, and write nothing.")
@click.option("--bandwidth", type=float, metavar="GB/s", help="Memory bandwidth for the gain report.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    model: tuple[str, ...],
    hub_name: str | None,
    device: str | None,
    target: str | None,
    program: str | None,
    bandwidth: float | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Interleave a model's weights, reversibly, and say what that gains.

    MODEL is a GGUF file, or any shard of a set. The output is model.layoutc.gguf, beside model.gguf, but never
    inside the Hugging Face cache or another program's store. With -hf, it goes into the current folder.

    \b
    Examples:
      layoutc rewrite model.gguf
      layoutc rewrite -hf ggml-org/gemma-3-1b-it-GGUF:Q4_K_M
      layoutc rewrite model.gguf --device rpi5 -o for-pi.gguf
      layoutc rewrite model.gguf --layout q4k_x4.layout --target neon-i8mm
      layoutc rewrite big-00001-of-00009.gguf --replace
    """
    from layoutc.rewriter import rewrite
    from layoutc.rewriter.router import router_warning
    from layoutc.runtime.hardware.devices import HOST, device_named

    hub.require_one(model, hub_name)
    check_output_options(options)
    if hub_name is not None and options["replace"]:
        raise click.UsageError("layoutc leaves the Hugging Face cache alone, so --replace cannot be used with -hf.")
    if program and options["layouts"]:
        raise click.UsageError("ik_llama.cpp runs only its own layouts, so --for cannot be used with --layout.")
    if bandwidth is not None and not 0 < bandwidth < math.inf:
        raise click.BadParameter("it must be a positive number.", param_hint="--bandwidth")
    elsewhere = None if device is None or device.lower() == HOST else device
    device_target = None if elsewhere is None else device_named(elsewhere).target
    source = model if hub_name is None else (hub.header if options["dry_run"] else hub.fetched)(hub_name)
    if hub_name is not None and options["output"] is None:
        options["output"] = "."
    with showing_progress("Rewriting") as progress:
        result = rewrite(
            source, target=target or device_target, for_ik_llama=bool(program), progress=progress, **options
        )
    if displacing := router_warning(result):
        result = replace(result, warnings=(*result.warnings, displacing))
    for warning in result.warnings:
        say(f"warning: {warning}", err=True)
    commands = _commands(result, elsewhere)
    report = _report(result, device, bandwidth, as_json)
    if as_json:
        foreseen = {"would_write": _would_write(result)} if options["dry_run"] else {}
        click.echo(json.dumps(_as_json(result, commands) | foreseen | {"report": report}, indent=2))
        return
    sections = [_outcome(result, options), tensors.summary(result.plan.choices), report]
    if result.plan.layouts:
        sections.append(_how_to_run(commands, elsewhere, bool(program)))
    say("\n\n".join(str(section) for section in sections if section))


def _report(result: "Rewritten", device: str | None, bandwidth: float | None, as_json: bool) -> object:
    """The file is written by now, so a report that cannot be made must not look like a failed rewrite."""
    from layoutc.report.api import after_rewrite
    from layoutc.rewriter.identify import is_projector

    if is_projector(result.plan.model.metadata.get):
        return None
    try:
        with announcing_measurement():
            report = after_rewrite(result.plan, device, bandwidth)
        return report.as_json() if as_json else report.text()
    except (LayoutcError, OSError, MemoryError, RuntimeError) as error:  # the last: a thread could not start
        say(f"warning: no gain report: {str(error) or 'too little memory to measure this host'}", err=True)
        return None


def _outcome(result: "Rewritten", options: dict[str, Any]) -> str:
    purpose = "ik_llama.cpp" if result.plan.options.for_ik_llama else result.plan.target
    paths = result.paths if options["shard"] is None else (result.paths[options["shard"] - 1],)
    if not result.plan.layouts:
        return "Would write nothing."
    if options["dry_run"] and result.would_write is None:
        return f"Would not write {name_set(paths)}, for {purpose}: see the warning."
    if result.would_write:
        skipped = len(paths) - len(result.would_write)
        skipping = f" Would skip {skipped} already finished." if skipped else ""
        return f"Would write {name_set(result.would_write)}, for {purpose}.{skipping}"
    if options["dry_run"] and (options["output"] is not None or not result.unchanged):
        return f"Would write nothing: {name_set(paths)} already exists, and looks finished."
    if not result.written:
        return f"{name_set(paths)}: already rewritten with these layouts, so there is nothing to do."
    if result.unchanged:
        return f"Wrote {name_set(result.written)}, a copy: the input already has these layouts, so nothing to do."
    skipped = len(paths) - len(result.written)
    skipping = f" Skipped {skipped} already finished." if skipped else ""
    return f"Wrote {name_set(result.written)}, for {purpose}.{skipping}"


def _commands(result: "Rewritten", device: str | None) -> dict[str, str]:
    from layoutc.rewriter.identify import is_projector

    projector = is_projector(result.plan.model.metadata.get)
    before = ["-m", "MODEL", "--mmproj"] if projector else ["-m"]
    path = str(result.paths[0])
    path = f"./{path}" if path.startswith("-") else path
    server = shlex.join(["llama-server", *before, path])
    if result.plan.options.for_ik_llama:
        return {"run": server}
    commands = {"run": f"layoutc run -- {server}"}
    if device is not None:
        from layoutc.runtime.hardware.devices import device_named

        system = device_named(device).system
        library = library_name(system)
        models = ["MODEL", path] if projector else [path]
        commands["bridge"] = shlex.join(["layoutc", "bridge", *models, "--device", device, "-o", library])
        commands["run_on_device"] = preloading_command(system, library, [*before, result.paths[0].name])
    return commands


def _how_to_run(commands: dict[str, str], device: str | None, for_ik_llama: bool) -> str:
    from layoutc.rewriter.cautions import why_host_cannot_run
    from layoutc.runtime.hardware.devices import device_named

    run = "On a 64-bit system, run it with" if why_host_cannot_run() else "Run it with"
    android = device is not None and device_named(device).system == "android"
    where = "here, with CC set to the Android NDK's clang" if android else "here"
    headings = {
        "run": "Run it with ik_llama.cpp's" if for_ik_llama else run,
        "bridge": f"For {device} without layoutc installed, build its library {where}",
        "run_on_device": "Then copy the library and the model over, and run",
    }
    return "\n".join(f"{headings[name]}:\n  {printable(line)}" for name, line in commands.items())


def _would_write(result: "Rewritten") -> list[str] | None:
    return None if result.would_write is None else [str(path) for path in result.would_write]


def _as_json(result: "Rewritten", commands: dict[str, str]) -> dict[str, object]:
    return {
        "outputs": [str(path) for path in result.paths],
        "written": [str(path) for path in result.written],
        "target": result.plan.target,
        "layouts": [layout.name for layout in result.plan.layouts],
        "tensors": tensors.as_json(result.plan.choices),
        "commands": commands,
        "warnings": list(result.warnings),
    }
