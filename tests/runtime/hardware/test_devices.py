import json
from dataclasses import replace

import pytest

from layoutc.compiler.targets import TARGET_NAMES
from layoutc.errors import LayoutcError
from layoutc.runtime.hardware.costs import CORE_NAMES
from layoutc.runtime.hardware.devices import device_named, known_devices
from layoutc.runtime.hardware.topology import Cores, linux_cores

NAMES = ("title", "system", "target", "core")

PROMISED = {"rpi4", "rpi5", "rk3588", "altra", "graviton2", "graviton3", "graviton4", "grace", "neoverse-n2", "m4-max"}


def from_text(tmp_path, text):
    (tmp_path / "board.toml").write_text(text, "utf-8")
    return device_named(str(tmp_path / "board.toml"))


@pytest.mark.parametrize("device", known_devices().values(), ids=known_devices())
def test_every_figure_has_a_source_or_says_that_it_is_assumed(device):
    assert device.target in TARGET_NAMES and device.core in (None, *CORE_NAMES)
    for key, figure in device.figures.items():
        assert key in NAMES or figure.assumed != figure.source.startswith("https://"), key
    assert (device.core_bandwidth or 0) < device.bandwidth <= (device.memory.peak if device.memory else 1000)
    if device.smmla_per_cycle:
        assert (device.target == "neon-i8mm") == (2 * device.smmla_per_cycle > (device.sdot_per_cycle or 4))


def test_the_list_has_the_promised_devices(cli):
    assert {line.partition(" ")[0] for line in cli("devices").stdout.splitlines()} > PROMISED | {"host"}
    assert {device["name"] for device in json.loads(cli("devices", "--json").stdout)} > PROMISED


@pytest.mark.parametrize("name", ["rk3588", "m4-max", "lpddr4-16"])
def test_a_printed_device_reads_back(cli, tmp_path, name):
    read = from_text(tmp_path, cli("devices", name).stdout)
    assert replace(read, name=name, core=device_named(name).core) == device_named(name)
    assert read.assumed == device_named(name).assumed


def test_a_short_device_file(tmp_path):
    device = from_text(
        tmp_path, '\ufeffcore = "cortex-a55"\r\ncores = 4\nghz = 2\nmemory = "lpddr4-3200"\nbus_bits = 32'
    )
    assert (device.name, device.target, device.bandwidth) == ("board", "neon-dotprod", 8.2)


def test_a_changed_bus_replaces_the_inherited_bandwidth(tmp_path):
    assert from_text(tmp_path, 'like = "rpi5"\nghz = 3.0').bandwidth == device_named("rpi5").bandwidth
    assert from_text(tmp_path, 'like = "rpi5"\nbus_bits = 64').bandwidth == 22.5


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "needs bandwidth"),
        ("bandwidth = 8", "needs a target"),
        ("bandwidth = 8,2", "line 1"),
        ("bandwith = 8", "did you mean bandwidth"),
        ('bandwidth = "8 GB/s"', "must be a number"),
        ("bandwidth = nan", "not between"),
        ("cores = true", "whole number"),
        ("cores = 0", "not between"),
        ('like = "rpi-5"', "did you mean rpi5"),
        ('like = "rpi5"\nsystem = "windows"', "linux, macos, android"),
        ('like = "rpi5"\nghz = 2400', "not between"),
        ('like = "rpi5"\ntarget = "avx2"', "cannot run"),
        ('like = "rpi5"\ncore = "z80"', "neoverse-n1"),
        ('memory = "ddr4-3200"', "go together"),
        ('target = "neon"\nbandwidth = 8\ncores = 4', "go together"),
        ("a = " + "[" * 5000, "nested"),
    ],
)
def test_a_bad_device_file_is_named_with_the_cause(tmp_path, text, cause):
    with pytest.raises(LayoutcError, match=f"board.toml: .*{cause}"):
        from_text(tmp_path, text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_device_file_as_other_systems_save_it(tmp_path, encoding, newline):
    (tmp_path / "board.toml").write_text('like = "rpi5"\ntitle = "Café"\n', encoding, newline=newline)
    assert device_named(str(tmp_path / "board.toml")).title == "Café"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ('like = "rpi5"\ntitle = "Café"\n'.encode("cp1252"), "line 2 is not valid UTF-8; save the file as UTF-8"),
        (b"GGUF\3\0\0\0\xff" * 10_000, "is not text"),
        ("é".encode() * 40_000, "is longer than 65,536 bytes"),
    ],
    ids=["code page", "model", "long"],
)
def test_a_device_file_that_is_not_unicode_text_says_so(tmp_path, data, cause):
    (tmp_path / "board.toml").write_bytes(data)
    with pytest.raises(LayoutcError, match=f"board.toml: {cause}"):
        device_named(str(tmp_path / "board.toml"))


def sysfs(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_big_and_little_arm_cores(tmp_path):
    root = sysfs(tmp_path, {f"system/cpu/cpu{cpu}/cpu_capacity": 256 if cpu < 4 else 1024 for cpu in range(8)})
    assert linux_cores(root, set(range(8))) == Cores(4, 4, 0.25)
    assert linux_cores(root, {0, 1}) == Cores(2)


def test_hardware_threads_are_one_core_and_atoms_are_little(tmp_path):
    siblings = ["0-1", "0-1", "2-3", "2-3", "4", "5", "6"]
    files = {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": text for cpu, text in enumerate(siblings)}
    cores = linux_cores(sysfs(tmp_path, files | {"cpu_atom/cpus": "4-5,6"}), set(range(7)))
    assert (cores.big, cores.little) == (2, 3)


def test_low_power_cores_are_little(tmp_path):
    """An Arrow Lake H, whose three designs Linux lists apart."""
    root = sysfs(tmp_path, {"cpu_core/cpus": "0-5", "cpu_atom/cpus": "6-13", "cpu_lowpower/cpus": "14-15"})
    cores = linux_cores(root, set(range(16)))
    assert (cores.big, cores.little) == (6, 10)
