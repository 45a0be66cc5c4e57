"""What the CPU under this process can run, going by the features that the targets' records name."""

import ctypes
import importlib
import mmap
import platform
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from layoutc.compiler.targets import EXTENSIONS, FLOAT_TARGETS, TARGET_NAMES, target_named
from layoutc.compiler.targets.target import ArmFeature, X86Feature
from layoutc.errors import LayoutcError


def host_architecture() -> str:
    """That of this process: a 32-bit Python on a 64-bit kernel cannot load 64-bit code."""
    machine = platform.machine().lower()
    machine = {"arm64": "aarch64", "amd64": "x86_64"}.get(machine, machine)
    return machine if sys.maxsize > 2**32 else {"aarch64": "arm", "x86_64": "i686"}.get(machine, machine)


def require_64_bits() -> None:
    """The bridge knows ggml's structures only as they are with 64-bit pointers."""
    if sys.maxsize < 2**32:
        raise LayoutcError(
            f"this is a 32-bit system ({host_architecture()}), and rewritten models run only in a 64-bit llama.cpp. "
            "Install a 64-bit system and Python, or use the original model."
        )


@cache
def host_features() -> frozenset[str]:
    targets = (
        target
        for target in map(target_named, (*TARGET_NAMES, *EXTENSIONS))
        if target.architecture == host_architecture()
    )
    return frozenset(feature.name for target in targets for feature in target.needs if _has(feature))


def has_sve() -> bool:
    return host_architecture() == "aarch64" and _has(ArmFeature("sve", 16, 22, "hw.optional.arm.FEAT_SVE"))


def has_amx() -> bool:
    return host_architecture() == "x86_64" and _has(X86Feature("amx-int8", None, 7, 0, "edx", 25, state=0x60000))


def _has(feature: X86Feature | ArmFeature) -> bool:
    """/proc/cpuinfo will not do: some systems hide it, and under an emulator it describes the wrong machine."""
    if isinstance(feature, X86Feature):
        seen = _seen_by_numpy()
        return seen[feature.numpy] if feature.numpy else seen["AVX2"] and _cpuid_has(feature)
    if platform.system() == "Darwin":
        return any(sysctl(feature.sysctl))
    return platform.system() in ("Linux", "Android") and bool(_getauxval(feature.hwcap) >> feature.bit & 1)


def _seen_by_numpy() -> dict[str, bool]:
    """It asks the CPU, and whether the system saves the registers."""
    seen: dict[str, bool] = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    return seen


def _cpuid_has(feature: X86Feature) -> bool:
    """This takes an executable page. Where that is forbidden, the next best target serves."""
    from archspec.vendor.cpuid.cpuid import CPUID

    access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    with suppress(OSError):
        mmap.mmap(-1, 1, mmap.MAP_PRIVATE, access).close()  # CPUID() would fail noisily
        registers = CPUID().registers_for(feature.leaf, feature.subleaf)  # type: ignore[no-untyped-call]
        return bool(getattr(registers, feature.register) >> feature.bit & 1)
    return False


def runnable_targets() -> tuple[str, ...]:
    """Best first."""
    return tuple(name for name in TARGET_NAMES if why_not_runnable(name) is None)


def why_not_runnable(target_name: str) -> str | None:
    target = target_named(target_name)
    if target.architecture not in (None, host_architecture()):
        return f"it is {target.architecture} code and this CPU is {host_architecture()}"
    missing = target.features - host_features()
    return f"this CPU lacks {', '.join(sorted(missing))}" if missing else None


def runnable_float_targets() -> tuple[str, ...]:
    """Best first."""
    features = host_features()
    return tuple(name for name, each in FLOAT_TARGETS.items() if all(need.name in features for need in each.needs))


def float_target(forced: str | None = None) -> str:
    """That of a forced target, or else this CPU's best, as in the bridge."""
    names = [each.name for each in target_named(forced).float_targets] if forced else list(FLOAT_TARGETS)
    return next((name for name in names if name in runnable_float_targets()), names[0])


def host_target() -> str:
    return runnable_targets()[0]


@cache
def host_name() -> str:
    """The CPU's or the board's name, for people to read."""
    name = b""
    with suppress(OSError):
        if platform.system() == "Darwin":
            name = sysctl("machdep.cpu.brand_string")
        elif host_architecture() == "x86_64":
            name = Path("/proc/cpuinfo").read_bytes().partition(b"model name\t:")[2].partition(b"\n")[0]
        else:
            name = _board_name()
    return " ".join(name.split(b"\0")[0].decode(errors="replace").split()) or f"{host_architecture()} CPU"


def _getauxval(entry: int) -> int:
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype, getauxval.argtypes = ctypes.c_ulong, [ctypes.c_ulong]
    return int(getauxval(entry))


def sysctl(name: str) -> bytes:
    """Empty if this macOS does not know the name."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _board_name() -> bytes:
    paths = map(Path, ("/sys/firmware/devicetree/base/model", "/sys/class/dmi/id/product_name"))
    return next((path.read_bytes() for path in paths if path.exists()), b"")
