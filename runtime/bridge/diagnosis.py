"""Tells whether a user's llama.cpp can run rewritten files."""

import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from layoutc.errors import LayoutcError
from layoutc.runtime.bridge.launch import on_demand_bridge
from layoutc.runtime.toolchain import NoCompilerError

_PROGRAMS = ("llama-server", "llama-cli", "llama-completion", "llama-bench", "llama")
_GPU_BACKEND = re.compile(r"libggml-(cann|cuda|hexagon|hip|metal|musa|opencl|openvino|sycl|vulkan|webgpu)\b")
_SECONDS = 60
_OUR_ATTENTION = "layoutc can compute its attention, unless you pass `-fa off`"
_ITS_ATTENTION = "its flash attention is new to layoutc, so it keeps its own, and long conversations gain little"

# In a process of its own, because a ggml that differs enough may crash it.
_PROBE = """\
import ctypes, sys
ctypes.CDLL(sys.argv[1], ctypes.RTLD_LOCAL)
bridge = ctypes.CDLL(sys.argv[2])
bridge.layoutc_ggml_problem.restype = ctypes.c_char_p
if problem := bridge.layoutc_ggml_problem():
    sys.exit(problem.decode())
print(bridge.layoutc_ggml_attention_is_known())
"""


class Finding(NamedTuple):
    ok: bool
    text: str


class Installation(NamedTuple):
    ggml: Path
    knows_attention: bool
    gpus: tuple[str, ...]  # backends, whether or not this machine has their devices


def examine_program(name: str | Path) -> Installation | None:
    """Raises if it cannot run rewritten models. None if there is no telling, as for a script."""
    found = shutil.which(name)
    if not (found and sys.platform == "linux" and shutil.which("ldd") and _is_compiled(Path(found))):
        return None
    try:
        return _installation(Path(found))
    except (OSError, subprocess.TimeoutExpired):
        return None
    except LayoutcError as error:
        raise LayoutcError(f"{found} cannot run a rewritten model: {error}.") from error


def diagnose(program: str | Path | None = None) -> list[Finding]:
    """Looks at a program or library, or at whatever llama.cpp is on the PATH or in this Python. It starts neither."""
    if sys.platform != "linux":
        return [Finding(False, "only on Linux can a llama.cpp be checked; try `layoutc run` on a rewritten model")]
    if program is not None:
        path = Path(shutil.which(program) or program)
        return _examine(path) if path.is_file() else [Finding(False, f"{program}: no such program")]
    nothing = Finding(False, "no llama.cpp is on the PATH, and llama-cpp-python is not installed")
    return [finding for path in _installed() for finding in _examine(path)] or [nothing]


def _installed() -> list[Path]:
    programs = [Path(path) for path in map(shutil.which, _PROGRAMS) if path]
    package = importlib.util.find_spec("llama_cpp")
    bundled = Path(package.origin).parent.glob("lib/libllama.so") if package and package.origin else ()
    return [*programs[:1], *bundled]


def _examine(path: Path) -> list[Finding]:
    try:
        base, knows_attention, gpus = _installation(path)
    except (NoCompilerError, OSError, subprocess.TimeoutExpired) as error:
        return [Finding(False, f"{path} could not be checked: {error}")]
    except LayoutcError as error:
        return [Finding(False, f"{path} cannot be used: {error}")]
    findings = [Finding(True, f"{path} can run rewritten models, with {base.resolve().name}")]
    findings.append(Finding(knows_attention, _OUR_ATTENTION if knows_attention else _ITS_ATTENTION))
    if gpus:
        findings.append(Finding(True, f"it has a GPU backend ({', '.join(gpus)}): pass `-dev none` with those models"))
    return findings


def _installation(path: Path) -> Installation:
    libraries = _libraries(path)
    base = _ggml_among(libraries, path)
    names = [*libraries, *(each.name for each in base.parent.iterdir())]  # plug-ins lie beside it
    gpus = sorted({match[1] for match in map(_GPU_BACKEND.match, names) if match})
    return Installation(base, _probe(base), tuple(gpus))


def _is_compiled(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def _libraries(path: Path) -> dict[str, str]:
    """What the loader would load for it, and from where."""
    if path.name == "ollama":
        raise LayoutcError("Ollama reads GGUF files itself and refuses rewritten ones; use llama-server")
    if not _is_compiled(path):
        raise LayoutcError("it is not a compiled program; if it is a script, name the program that it starts")
    ldd = shutil.which("ldd") or "/usr/bin/ldd"  # a service's PATH may be bare
    listing = subprocess.run([ldd, path.absolute()], capture_output=True, timeout=_SECONDS).stdout
    libraries = dict(re.findall(r"^\s*(\S+) => (.+?)(?: \(0x\w+\))?$", listing.decode(errors="replace"), re.MULTILINE))
    if missing := [name for name, where in libraries.items() if where == "not found"]:
        raise LayoutcError(f"the loader cannot find its {missing[0]}; set LD_LIBRARY_PATH")
    return libraries


def _ggml_among(libraries: dict[str, str], path: Path) -> Path:
    for name, where in {path.name: str(path.absolute()), **libraries}.items():
        if name.startswith("libggml-base"):
            return Path(where)
    raise LayoutcError(
        "it loads no shared ggml. If it is a static llama.cpp, build that with -DBUILD_SHARED_LIBS=ON, or link the "
        "bridge in with `layoutc bridge --source`"
    )


def _probe(ggml: Path) -> bool:
    """Raises if the bridge cannot work with it, and otherwise says whether the bridge knows its attention."""
    command = [sys.executable, "-I", "-c", _PROBE, str(ggml), str(on_demand_bridge()[0])]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SECONDS)
    if result.returncode:
        problem = (result.stderr.strip().splitlines() or ["it crashes when probed"])[-1]
        raise LayoutcError(f"the bridge cannot work with {ggml}: {problem}; use a llama.cpp from b9222 on")
    return result.stdout.split()[-1:] == ["1"]
