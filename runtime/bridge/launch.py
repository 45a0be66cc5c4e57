"""Puts the bridge into a process. This copy holds no kernels: it has each built when a model first needs it."""

import ctypes
import hashlib
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NoReturn

from layoutc.errors import LayoutcError
from layoutc.runtime import schedules
from layoutc.runtime.bridge import core
from layoutc.runtime.bridge.registry import registry_text, targets_of
from layoutc.runtime.cache import cache_folders, cached, package_version
from layoutc.runtime.hardware.cpu import host_architecture, require_64_bits
from layoutc.runtime.private_files import claim_folder, is_closed, read_private, write_private
from layoutc.runtime.toolchain import find_compiler, loadable

_MACOS = sys.platform == "darwin"
_PRELOAD = "DYLD_INSERT_LIBRARIES" if _MACOS else "LD_PRELOAD"


def on_demand_bridge() -> tuple[Path, dict[str, str]]:
    """The library, and the variables that tell it where its kernels are and who builds them."""
    if os.name != "posix":
        raise LayoutcError("the llama.cpp bridge cannot work on Windows. Use WSL, or the original model.")
    require_64_bits()
    compiler = find_compiler()
    targets = targets_of(host_architecture())
    library = cached(
        ("bridge", package_version(), host_architecture(), compiler.identity),
        ".dylib" if _MACOS else ".so",
        lambda path: core.link(compiler, path, registry_text(targets), ["-DLAYOUTC_ON_DEMAND"]),
    )
    # The C knows a kernel by its descriptor alone, so all else that shapes one is in its folder's name.
    inputs = (package_version(), schedules.fingerprint(), compiler.identity, host_architecture())
    kernels = _kernels_folder(f"kernels-{hashlib.sha256(ascii(inputs).encode()).hexdigest()[:16]}")
    return loadable(library), {"LAYOUTC_KERNELS": str(kernels), "LAYOUTC_PYTHON": sys.executable}


def _kernels_folder(name: str) -> Path:
    """With a copy of each kernel that a shared or read-only cache holds."""
    folders = cache_folders()
    kernels = claim_folder(folders.code / name)
    for kept in filter(is_closed, (home / name for home in folders.originals)):
        for library in kept.glob("*.so"):
            if not (kernels / library.name).is_file() and (code := read_private(library)):
                write_private(kernels / library.name, code)
    return kernels


def bridged_environment(base: Mapping[str, str] = os.environ) -> dict[str, str]:
    """`base`, changed so that a program started with it has the bridge."""
    library, settings = on_demand_bridge()
    environment = {**base, **settings}

    def prepend(variable: str, entry: object) -> None:
        others = (each for each in environment.get(variable, "").split(":") if each and each != str(entry))
        environment[variable] = ":".join([str(entry), *others])

    if set(str(library)) & set(":;$"):
        raise LayoutcError(f"{library.parent}: the loader cannot take a path with ':', ';' or '$'. Set LAYOUTC_CACHE.")
    if " " in str(library) and not _MACOS:  # LD_PRELOAD splits at spaces, but the search path does not
        prepend("LD_LIBRARY_PATH", library.parent)
        prepend(_PRELOAD, library.name)
    else:
        prepend(_PRELOAD, library)
    return environment


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is no program's name"
        raise LayoutcError(f"cannot run '{command[0]}': {cause}. Give the path of a llama.cpp program.") from error


@cache
def load_into_this_process() -> None:
    if _MACOS:
        raise LayoutcError(
            "on macOS the bridge cannot reach a llama.cpp that Python loads: the system binds it as a program starts. "
            "Use `layoutc run -- llama-server ...` and talk to that, or load the plain model."
        )
    if hasattr(ctypes.CDLL(None), "layoutc_ggml_problem"):  # `layoutc run` or LD_PRELOAD has done it
        return
    if "llama_cpp" in sys.modules or _ggml_is_loaded():
        raise LayoutcError("llama.cpp is loaded already. Call layoutc.runtime.preload() before importing llama_cpp.")
    library, settings = on_demand_bridge()
    os.environ.update(settings)
    try:
        ctypes.CDLL(str(library), os.RTLD_GLOBAL | os.RTLD_NODELETE)
    except OSError as error:
        raise LayoutcError(f"cannot load the bridge ({error}). Set LAYOUTC_CACHE to another folder.") from error


def _ggml_is_loaded() -> bool:
    try:
        return b"/libggml-base" in Path("/proc/self/maps").read_bytes()
    except OSError:
        return False
