"""`layoutc devices`."""

import json
from typing import TYPE_CHECKING, Any

import click

from layoutc.cli.messages import announcing_measurement
from layoutc.errors import printable
from layoutc.words import table

if TYPE_CHECKING:
    from layoutc.runtime.hardware.devices import Device


@click.command(short_help="List the known devices, or print one.")
@click.argument("name", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(name: str | None, as_json: bool) -> None:
    """List the known devices, or print one as a device file, with its sources.

    \b
    Examples:
      layoutc devices
      layoutc devices rpi5 > my-board.toml
      layoutc report model.gguf --device my-board.toml
    """
    from layoutc.runtime.hardware.devices import HOST, device_named, known_devices

    if name is None:
        devices = [*known_devices().values(), device_named(HOST)]
        click.echo(json.dumps(list(map(_as_json, devices)), indent=2) if as_json else _listing(devices))
        return
    device = device_named(name)
    if name.lower() == HOST:
        from layoutc.report.host import host_machine

        with announcing_measurement():
            device = host_machine().device
    click.echo(json.dumps(_as_json(device), indent=2) if as_json else _as_file(device))


def _as_json(device: "Device") -> dict[str, Any]:
    names = {key: getattr(device, key) for key in ("name", "title", "target", "system")}
    return names | {"figures": {key: vars(figure) for key, figure in device.figures.items() if key not in names}}


def _listing(devices: "list[Device]") -> str:
    def marked(device: "Device", text: str, *keys: str) -> str:
        deciding = keys[:1] if keys[0] in device.figures else keys
        return text + ("*" if set(deciding) & set(device.assumed) else " ")

    rows = [("name", "device", "target", "cores ", "GHz ", "GB/s ")]
    for device in devices:
        cores = f"{device.cores or '-'}" + (f"+{device.little_cores}" if device.little_cores else "")
        rows.append(
            (
                device.name,
                printable(device.title),
                device.target,
                marked(device, cores, "cores"),
                marked(device, f"{device.ghz or '-'}", "ghz"),
                marked(device, f"{device.bandwidth or '-'}", "bandwidth", "memory", "bus_bits"),
            )
        )
    legend = "* assumed. GB/s is what reads sustain. `layoutc devices NAME` gives the sources, or measures the host."
    return "\n".join([*table(rows, "<<<>>>"), "", legend])


def _as_file(device: "Device") -> str:
    def toml(value: object) -> str:
        return json.dumps(printable(value) if isinstance(value, str) else value, ensure_ascii=False)

    lines = []
    for key, figure in device.figures.items():
        origin = "assumed" if figure.assumed else "source"
        sourced = f"{{ value = {toml(figure.value)}, {origin} = {toml(figure.source)} }}"
        lines.append(f"{key} = {toml(figure.value) if key in ('title', 'system', 'target', 'core') else sourced}")
    return "\n".join(lines)
