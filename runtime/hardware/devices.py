"""The machines that a model can be rewritten for and forecast on: devices.toml, a user's file, or this host."""

import functools
import sys
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from layoutc.errors import LayoutcError
from layoutc.runtime.hardware.memory import Memory, memory_named
from layoutc.text_files import read_text

HOST = "host"
SYSTEMS = ("linux", "macos", "android")
MAX_FILE_BYTES = 1 << 16
MAX_CORES = 4096
_LISTING = "`layoutc devices` lists the known ones"
_KINDS: Mapping[str, type] = {
    "like": str,
    "title": str,
    "system": str,
    "target": str,
    "core": str,
    "sdot_per_cycle": float,
    "smmla_per_cycle": float,
    "sve": bool,
    "amx": bool,
    "cores": int,
    "ghz": float,
    "little_cores": int,
    "little_speed": float,
    "memory": str,
    "bus_bits": int,
    "bandwidth": float,
    "core_bandwidth": float,
    "ram": float,
}
_KIND_NAMES = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false"}
_RANGES = {"cores": (1, MAX_CORES), "little_cores": (0, MAX_CORES), "ghz": (0.05, 20), "little_speed": (0.01, 1)}


@dataclass(frozen=True)
class Figure:
    """One fact about a device, and where it comes from."""

    value: Any
    source: str
    assumed: bool = False


@dataclass(frozen=True)
class Device:
    """devices.toml says what each field means. None is unknown; the host's figures are measured when needed."""

    name: str
    title: str
    target: str
    core: str | None = None
    sdot_per_cycle: float | None = None
    smmla_per_cycle: float | None = None
    cores: int | None = None
    ghz: float | None = None
    little_cores: int = 0
    little_speed: float = 0.35
    memory: Memory | None = None
    bandwidth: float | None = None
    core_bandwidth: float | None = None
    ram: float | None = None
    figures: Mapping[str, Figure] = field(default_factory=dict, compare=False)
    system: str = "linux"  # one of SYSTEMS
    sve: bool = False
    amx: bool = False

    @property
    def assumed(self) -> tuple[str, ...]:
        return tuple(key for key, figure in self.figures.items() if figure.assumed)

    def with_bandwidth(self, bandwidth: float, memory: Memory | None = None) -> "Device":
        """The same cores on another memory system."""
        figures = {key: figure for key, figure in self.figures.items() if key not in ("memory", "bus_bits")}
        return replace(
            self, memory=memory, bandwidth=bandwidth, figures=figures | {"bandwidth": Figure(bandwidth, "given")}
        )

    def with_ram(self, ram: float) -> "Device":
        return replace(self, ram=ram, figures={**self.figures, "ram": Figure(ram, "given")})


def device_named(name: str) -> Device:
    """A known device, `host`, or the path of a device file. Nothing is measured."""
    if name.lower() == HOST:
        return _host()
    if name.lower() in known_devices():
        return known_devices()[name.lower()]
    if Path(name).is_file():
        return _read_file(Path(name))
    raise _misspelt(f"{name}: no such device or device file", name, [*known_devices(), HOST], _LISTING)


@functools.cache
def known_devices() -> Mapping[str, Device]:
    data = tomllib.loads(files(__package__).joinpath("devices.toml").read_text("utf-8"))
    sources = data.pop("sources")
    return {name: _device(name, _figures(table, sources, name)) for name, table in data.items()}


def _host() -> Device:
    from layoutc.runtime.hardware.cpu import host_name, host_target

    system = "macos" if sys.platform == "darwin" else "android" if hasattr(sys, "getandroidapilevel") else "linux"
    return Device(HOST, host_name(), host_target(), system=system)


def _read_file(path: Path) -> Device:
    try:
        table = tomllib.loads(read_text(path, MAX_FILE_BYTES))
        figures = _figures(table, {}, path.name)
        if "like" in figures:
            figures = _inherited(figures.pop("like").value, figures) | figures
        return _checked(_device(path.stem, figures))
    except (LayoutcError, ValueError, RecursionError) as error:
        cause = "its values are nested too deeply" if isinstance(error, RecursionError) else error
        raise LayoutcError(f"{path}: {cause}\n`layoutc devices rpi5` prints a device file to start from.") from None


def _inherited(name: str, own: Mapping[str, Figure]) -> dict[str, Figure]:
    if name not in known_devices():
        raise _misspelt(f"like = {name!r} is no known device", name, known_devices(), _LISTING)
    stale = {"title", "bandwidth"} if {"memory", "bus_bits"} & own.keys() else {"title"}
    return {key: figure for key, figure in known_devices()[name].figures.items() if key not in stale}


def _figures(table: Mapping[str, Any], sources: Mapping[str, str], origin: str) -> dict[str, Figure]:
    figures = {}
    for key, entry in table.items():
        if key not in _KINDS:
            raise _misspelt(f"unknown key {key!r}", key, _KINDS, f"the keys are {', '.join(_KINDS)}")
        parts = entry if isinstance(entry, dict) else {"value": entry}
        source = str(parts.get("assumed") or parts.get("source") or origin)
        figures[key] = Figure(_value(key, parts.get("value")), sources.get(source, source), "assumed" in parts)
    return figures


def _value(key: str, value: Any) -> Any:
    kind = _KINDS[key]
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise LayoutcError(f"{key} must be {_KIND_NAMES[kind]}")
    if key == "system" and value not in SYSTEMS:
        raise _misspelt(f"system = {value!r} is unknown", value, SYSTEMS, f"write one of {', '.join(SYSTEMS)}")
    low, high = _RANGES.get(key, (0.01, 1e6))
    if kind in (int, float) and not low <= value <= high:
        raise LayoutcError(f"{key} = {value} is not between {low:g} and {high:g}")
    return kind(value)


def _device(name: str, figures: Mapping[str, Figure]) -> Device:
    values: dict[str, Any] = {"title": name, "target": "portable"} | {
        key: figure.value for key, figure in figures.items()
    }
    if ("memory" in values) != ("bus_bits" in values):
        raise LayoutcError("memory and bus_bits go together")
    if "memory" in values:
        values["memory"] = memory_named(values["memory"], values.pop("bus_bits"))
        values.setdefault("bandwidth", values["memory"].sustained)
    return Device(name=name, figures=figures, **values)


def _checked(device: Device) -> Device:
    """Fills in what a user's file may leave out: the core from the target, or the target from the core."""
    from layoutc.compiler.targets import target_named
    from layoutc.runtime.hardware.costs import core_for_target, core_named

    if device.bandwidth is None:
        raise LayoutcError("it needs bandwidth (GB/s), or memory and bus_bits")
    if (device.cores is None) != (device.ghz is None):
        raise LayoutcError("cores and ghz go together")
    if device.core is not None:
        core = core_named(device.core)
        device = device if "target" in device.figures else replace(device, target=core.target)
    elif "target" not in device.figures:
        raise LayoutcError('it needs a target (such as "neon-dotprod") or a core (such as "neoverse-n1")')
    target = target_named(device.target)
    device = replace(device, core=device.core or core_for_target(target.name).name)
    if target.architecture not in (None, target_named(core_named(str(device.core)).target).architecture):
        raise LayoutcError(f"the core {device.core} cannot run the target {target.name}")
    return device


def _misspelt(what: str, word: str, known: Iterable[str], otherwise: str) -> LayoutcError:
    from layoutc.compiler.language.diagnostics import suggestion

    return LayoutcError(what + suggestion(word, known, f"; {otherwise}"))
