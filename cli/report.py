"""`layoutc report`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from layoutc.cli import hub
from layoutc.cli.messages import announcing_measurement
from layoutc.errors import LayoutcError

if TYPE_CHECKING:
    from layoutc.report import Report
    from layoutc.report.workload import Header

_POSITIVE = click.FloatRange(0, min_open=True)
_COUNT = click.IntRange(1)
_FILE = click.Path(path_type=Path)


@click.command()
@click.argument("model", nargs=-1, metavar="[MODEL]...")
@click.option(
    *hub.FLAGS, "hub_names", multiple=True, metavar=hub.METAVAR, help="On Hugging Face; without QUANT, all its models."
)
@click.option("--device", "devices", multiple=True, metavar="NAME", help="A name or a device file; repeat to compare.")
@click.option("--ram", type=_POSITIVE, metavar="GB", help="The device's memory.")
@click.option("--bandwidth", type=_POSITIVE, metavar="GB/s", help="What the memory really delivers.")
@click.option("--memory", metavar="KIND-MT/s", help="Such as lpddr4x-4266; goes with --bus-bits.")
@click.option("--bus-bits", type=click.IntRange(1, 65536), metavar="N", help="The bus's width, over all channels.")
@click.option("--size-gb", type=_POSITIVE, metavar="X", help="The model's size, in place of MODEL.")
@click.option("--threads", type=_COUNT, metavar="N", help="[default: the big cores]")
@click.option("--context", type=click.IntRange(0), default=512, metavar="N", help="Tokens in the KV cache.  [512]")
@click.option("--prompt", type=_COUNT, default=512, metavar="N", help="Tokens to read: prefill.  [512]")
@click.option("--answer", type=_COUNT, default=256, metavar="N", help="Tokens to write in reply: decode.  [256]")
@click.option("--fast", is_flag=True, help="Forecast `run --fast`.")
@click.option("--fast-head", is_flag=True, help="Forecast `run --fast-head`.")
@click.option("--mapped", is_flag=True, help="Forecast a plain file whose bytes are left alone.")
@click.option("--kv-type", default="f16", metavar="K[/V]", help="The KV cache's type: f16, q8_0, q4_0...  [f16]")
@click.option("--batch", type=_COUNT, default=1, metavar="N", help="Sequences decoded together.  [1]")
@click.option("--draft", metavar="MODEL", help="A draft model for speculative decoding: a file or a preset.")
@click.option("--draft-length", type=click.IntRange(1, 64), default=4, metavar="N", help="Tokens proposed.  [4]")
@click.option("--acceptance", type=click.FloatRange(0, 1), default=0.7, metavar="P", help="Of each proposal.  [0.7]")
@click.option("--layout", "layouts", multiple=True, metavar="FILE", help="Forecast these layouts, not the defaults.")
@click.option("--perf-stat", type=_FILE, metavar="FILE", help="Say whether the run in this output was memory-bound.")
@click.option("--remeasure", is_flag=True, help="Measure this host again.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON; a list, for several models or devices.")
@click.option("--html", type=_FILE, metavar="FILE", help="Also write a self-contained page with charts.")
def command(perf_stat: Path | None, as_json: bool, html: Path | None, **options: Any) -> None:
    """Forecast a model's speed on a device, and what rewriting gains.

    MODEL is a GGUF file, of which only the header is read, or a preset such as llama-3.2-1b, llama-3.1-8b:Q8_0 or
    deepseek-v3. Several are compared in one table. The device is this host unless one is named; `layoutc devices`
    lists them.

    \b
    Examples:
      layoutc report model.gguf
      layoutc report -hf ggml-org/gemma-3-1b-it-GGUF --device rpi5
      layoutc report llama-3.2-3b qwen3-8b qwen3-30b-a3b --prompt 2000 --answer 300
      layoutc report llama-3.2-1b --device rpi5 --html report.html
      layoutc report llama-3.1-8b --device rk3588 --device graviton4 --context 4096
      layoutc report --size-gb 0.72 --memory lpddr4x-4266 --bus-bits 64
      layoutc report --perf-stat perf.txt
    """
    named = bool(options["model"] or options["hub_names"])
    has_model = named or options["size_gb"] is not None
    if named and options["size_gb"] is not None:
        raise click.UsageError("Give MODEL or --size-gb, not both.")
    if not has_model and (perf_stat is None or html):
        raise click.UsageError("Give a MODEL (a file, or a preset such as llama-3.1-8b), -hf or --size-gb.")
    if (options["memory"] is None) != (options["bus_bits"] is None):
        raise click.UsageError("--memory and --bus-bits go together.")
    if options["memory"] is not None and options["bandwidth"] is not None:
        raise click.UsageError("Give --bandwidth or --memory, not both.")

    from layoutc.report.overview import overviews
    from layoutc.report.perfstat import read_perf_stat

    counters = read_perf_stat(perf_stat) if perf_stat else None
    by_device = _reports(**options) if has_model else []
    reports = [report for each in by_device for report in each]
    if html:
        from layoutc.report.page import write_page

        write_page(html, by_device, counters)
    if as_json:
        extra = {"perf_stat": counters.as_json()} if counters else {}
        results = [report.as_json() | extra for report in reports] or [extra]
        click.echo(json.dumps(results if len(results) > 1 else results[0], indent=2))
        return
    sections = [each.text() for each in overviews(by_device) or reports]
    click.echo("\n\n".join([*sections, *([counters.text()] if counters else [])]))


def _reports(**given: Any) -> "list[list[Report]]":
    """For each device, one for each model."""
    from layoutc.report import Draft, Scenario
    from layoutc.report.api import machine_for, report_on
    from layoutc.report.headers import headers_named
    from layoutc.rewriter.given import read_given_layouts
    from layoutc.runtime.hardware.memory import memory_named

    try:
        keys = "threads", "context", "prompt", "batch", "answer", "fast", "fast_head", "mapped"
        settings = {key: given[key] for key in keys}
        scenario = Scenario(**settings, kv_type=given["kv_type"].lower())
        draft = Draft(given["draft"], given["draft_length"], given["acceptance"])
    except LayoutcError as error:
        raise click.UsageError(str(error)) from None
    sources = [*headers_named(given["model"]), *_on_the_hub(given["hub_names"])] or [given["size_gb"]]
    layouts = read_given_layouts(given["layouts"])
    bandwidth = given["bandwidth"] if given["memory"] is None else memory_named(given["memory"], given["bus_bits"])
    with announcing_measurement():
        names = given["devices"] or [None]
        machines = [machine_for(name, bandwidth, given["ram"], given["remeasure"]) for name in names]
    return [[report_on(source, machine, scenario, draft, layouts) for source in sources] for machine in machines]


def _on_the_hub(hub_names: Sequence[str]) -> "list[Header]":
    from layoutc.report.headers import header_of

    named = (each for hub_name in hub_names for each in hub.headers(hub_name))
    return [replace(header_of(model), name=name) for name, model in named]
