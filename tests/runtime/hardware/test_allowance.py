import os

import pytest

from layoutc.measure import peaks
from layoutc.measure.peaks import Peaks
from layoutc.report import forecast, host
from layoutc.runtime.hardware import allowance, topology
from layoutc.runtime.hardware.allowance import usable_cpus, usable_memory
from layoutc.runtime.hardware.topology import Cores, host_cores

MIB = 1 << 20
PHYSICAL = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
V1_UNLIMITED = 9223372036854771712
V2 = "30 24 0:26 {root} @/unified rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = (
    "31 25 0:27 {root} @/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 25 0:28 {root} @/cpu,cpuacct rw master:9 - cgroup cgroup rw,cpu,cpuacct\n"
    "33 25 0:29 {root} @/memory rw - cgroup cgroup rw,memory"
)


@pytest.fixture
def confine(tmp_path, monkeypatch):
    """Puts the process into made-up control groups, on a machine with 16 CPUs. @ is the folder of the mounts."""
    top = tmp_path / "a b"
    monkeypatch.setattr(allowance, "_PROCESS", top)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)

    def write(groups, mounts, files, root="/"):
        mounts = mounts.format(root=root).replace("@", str(top).replace(" ", "\\040"))
        for name, text in {"cgroup": groups, "mountinfo": f"1 0 8:1 / / rw - ext4 sda rw\n{mounts}", **files}.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(f"{text}\n")

    return write


def test_without_control_groups_the_whole_machine_is_usable(confine):
    assert (usable_cpus(), usable_memory()) == (16, PHYSICAL)


@pytest.mark.parametrize(
    ("quota", "cpus"), [("max 100000", 16), ("250000 100000", 2), ("10000 100000", 1), ("64000 1000", 16), ("", 16)]
)
def test_a_quota_is_rounded_down_and_never_beats_affinity(confine, quota, cpus):
    confine("0::/", V2, {"unified/cpu.max": quota, "unified/memory.max": "max"})
    assert (usable_cpus(), usable_memory()) == (cpus, PHYSICAL)


@pytest.mark.parametrize("limit", ["memory.max", "memory.high"])
def test_the_tightest_of_nested_groups_holds(confine, limit):
    files = {
        "unified/pods/cpu.max": "300000 100000",
        "unified/pods/a:b/cpu.max": "800000 100000",
        "unified/pods/a:b/app/cpu.max": "max 100000",
        "unified/pods/memory.max": 200 * MIB,
        f"unified/pods/a:b/{limit}": 100 * MIB,
        "unified/pods/neighbour/memory.max": MIB,
    }
    confine("0::/pods/a:b/app", V2, files)
    assert (usable_cpus(), usable_memory()) == (3, 100 * MIB)


@pytest.mark.parametrize(("root", "folder"), [("/", "docker/abc/"), ("/docker/abc", "")])
def test_version_1_on_a_host_and_in_a_container(confine, root, folder):
    groups = "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n3:cpuset:/other\n0::/docker/abc"
    files = {
        f"cpu,cpuacct/{folder}cpu.cfs_quota_us": 200000,
        f"cpu,cpuacct/{folder}cpu.cfs_period_us": 50000,
        "cpu,cpuacct/other/cpu.cfs_quota_us": 1000,
        "cpu,cpuacct/other/cpu.cfs_period_us": 1000,
        f"memory/{folder}memory.limit_in_bytes": 64 * MIB,
    }
    confine(groups, f"{V1}\n{V2}", files, root)
    assert (usable_cpus(), usable_memory()) == (4, 64 * MIB)


def test_version_1_tells_of_a_limit_above_the_container(confine):
    files = {
        "cpu,cpuacct/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": V1_UNLIMITED,
        "memory/memory.stat": f"cache 0\nhierarchical_memory_limit {32 * MIB}\nhierarchical_memsw_limit 1",
    }
    confine("5:memory:/pod/app\n4:cpu,cpuacct:/pod/app", V1, files, "/pod/app")
    assert (usable_cpus(), usable_memory()) == (16, 32 * MIB)


@pytest.mark.parametrize(("group", "root"), [("/../elsewhere", "/"), ("/mine", "/theirs")])
def test_the_limits_of_another_group_do_not_count(confine, group, root):
    confine(f"0::{group}", V2, {"unified/cpu.max": "100000 100000", "unified/memory.max": MIB}, root)
    assert (usable_cpus(), usable_memory()) == (16, PHYSICAL)


@pytest.mark.parametrize(("quota", "cores"), [(2, Cores(2, 0)), (6, Cores(4, 2)), (12, Cores(4, 4))])
def test_a_quota_goes_to_big_cores_first(confine, monkeypatch, quota, cores):
    monkeypatch.setattr(topology, "linux_cores", lambda *_: Cores(4, 4))
    confine("0::/", V2, {"unified/cpu.max": f"{quota}000 1000"})
    assert host_cores() == cores


def test_the_report_on_the_host_keeps_to_the_container(confine, monkeypatch):
    monkeypatch.setattr(host, "host_peaks", lambda refresh: Peaks({1: 10.0}, None, {}))
    for limit, fits in ((10**9, True), (260 * 10**6, False)):
        confine("0::/app", V2, {"unified/app/cpu.max": "100000 100000", "unified/app/memory.max": limit})
        report = forecast(0.28)
        assert (report.fits(), report.setup.machine.all_cores) == (fits, 1)


def test_a_small_container_neither_overruns_nor_spoils_the_measurement(confine, monkeypatch, tmp_path):
    monkeypatch.setenv("LAYOUTC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(peaks, "measure", lambda: Peaks({1: peaks.uncached_bytes() / MIB}, None, {}))
    for mib in (128, 256):
        confine("0::/app", V2, {"unified/app/memory.max": mib * MIB})
        assert peaks.host_peaks().read_bandwidth() == mib / 8
