"""What the CPU under this process can run, asked of the CPU and the kernel themselves.

/proc/cpuinfo will not do: Android hides it, and under an emulator it describes the wrong machine.
"""

import ctypes
import importlib
import mmap
import platform
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from layoutc.compiler.targets import TARGET_NAMES, target_named
from layoutc.errors import LayoutcError

_Registers = tuple[int, int, int, int]  # eax, ebx, ecx, edx

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_HWCAP_BITS = {"neon": (_AT_HWCAP, 1), "dotprod": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13)}
_SYSCTL_NAMES = {
    "neon": "hw.optional.neon",
    "dotprod": "hw.optional.arm.FEAT_DotProd",
    "i8mm": "hw.optional.arm.FEAT_I8MM",
}

_EBX, _ECX = 1, 2
_OSXSAVE_AND_AVX = 3 << 27
_YMM_STATE, _ZMM_STATE = 0x06, 0xE6
_CPUID_BITS = {  # leaf, register, bit, and the registers that the system must save
    "fma": (1, _ECX, 12, _YMM_STATE),
    "f16c": (1, _ECX, 29, _YMM_STATE),
    "avx2": (7, _EBX, 5, _YMM_STATE),
    "avx512f": (7, _EBX, 16, _ZMM_STATE),
    "avx512bw": (7, _EBX, 30, _ZMM_STATE),
    "avx512vl": (7, _EBX, 31, _ZMM_STATE),
    "avx512vnni": (7, _ECX, 11, _ZMM_STATE),
}
# void f(uint32_t out[4], uint32_t eax), around one instruction, so that no compiler is needed to ask.
_BEFORE = bytes.fromhex("53 89f0 31c9")  # push rbx; mov eax, esi; xor ecx, ecx
_AFTER = bytes.fromhex("8907 895f04 894f08 89570c 5b c3")  # store eax, ebx, ecx, edx at rdi; pop rbx; ret
_CPUID, _XGETBV = bytes.fromhex("0fa2"), bytes.fromhex("0f01d0")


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
    architecture, system = host_architecture(), platform.system()
    if architecture == "x86_64":
        try:
            return x86_features(lambda leaf: _execute(_CPUID, leaf), lambda: _execute(_XGETBV, 0)[0])
        except OSError:
            return _features_seen_by_numpy()
    if architecture == "aarch64" and system == "Darwin":
        return frozenset(feature for feature, name in _SYSCTL_NAMES.items() if any(sysctl(name)))
    if architecture == "aarch64" and system in ("Linux", "Android"):
        return frozenset(feature for feature, (entry, bit) in _HWCAP_BITS.items() if _getauxval(entry) >> bit & 1)
    return frozenset()


def runnable_targets() -> tuple[str, ...]:
    """Best first."""
    return tuple(name for name in TARGET_NAMES if why_not_runnable(name) is None)


def why_not_runnable(target_name: str) -> str | None:
    target = target_named(target_name)
    if target.architecture not in (None, host_architecture()):
        return f"it is {target.architecture} code and this CPU is {host_architecture()}"
    missing = target.features - host_features()
    return f"this CPU lacks {', '.join(sorted(missing))}" if missing else None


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
            name = b"".join(struct.pack("<4I", *_execute(_CPUID, 0x80000002 + part)) for part in range(3))
        else:
            name = _board_name()
    return " ".join(name.split(b"\0")[0].decode(errors="replace").split()) or f"{host_architecture()} CPU"


def x86_features(cpuid: Callable[[int], _Registers], saved_state: Callable[[], int]) -> frozenset[str]:
    """A feature counts only if the operating system also saves its registers."""
    leaves = {1: cpuid(1), 7: cpuid(7) if cpuid(0)[0] >= 7 else (0, 0, 0, 0)}
    if leaves[1][_ECX] & _OSXSAVE_AND_AVX != _OSXSAVE_AND_AVX:
        return frozenset()
    saved = saved_state()
    return frozenset(
        feature
        for feature, (leaf, register, bit, state) in _CPUID_BITS.items()
        if leaves[leaf][register] >> bit & 1 and saved & state == state
    )


def _execute(instruction: bytes, eax: int) -> _Registers:
    if sys.platform == "win32":
        raise OSError("the stub follows the System V calling convention")
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC) as page:
        page.write(_BEFORE + instruction + _AFTER)
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        out = (ctypes.c_uint32 * 4)()
        ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint32)(address)(out, eax)
        return out[0], out[1], out[2], out[3]


def _features_seen_by_numpy() -> frozenset[str]:
    """For systems that forbid executable pages. numpy makes the same checks, but is slow to import."""
    for module in ("numpy._core._multiarray_umath", "numpy.core._multiarray_umath"):
        with suppress(ImportError, AttributeError):
            seen = importlib.import_module(module).__cpu_features__
            return frozenset(name for name in _CPUID_BITS if seen.get("FMA3" if name == "fma" else name.upper()))
    return frozenset()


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
