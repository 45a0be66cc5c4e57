"""Tells whether a user's program will gain, on plain files and on rewritten ones."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from layoutc.compiler.targets import target_named
from layoutc.errors import LayoutcError
from layoutc.runtime.bridge.launch import on_demand_bridge
from layoutc.runtime.hardware.cpu import host_target
from layoutc.runtime.toolchain import NoCompilerError

_PROGRAMS = ("llama-server", "llama-cli", "llama-completion", "llama-bench", "llama", "ollama", "whisper-cli")
_GPU_BACKEND = re.compile(r"libggml-(cann|cuda|hexagon|hip|metal|musa|opencl|openvino|sycl|vulkan|webgpu)\b")
_SECONDS = 60
_NEWER = "use a llama.cpp from b9222 on"
_OUR_ATTENTION = "layoutc can compute its attention, unless you pass `-fa off`"
_ITS_ATTENTION = "its flash attention is new to layoutc, so it keeps its own, and long conversations gain little"
_VERDICTS = {  # by whether it gains on plain models, and whether it opens rewritten ones
    (True, True): "will gain on plain and rewritten models",
    (True, False): "will gain on plain models, and cannot open rewritten ones",
    (False, True): "will gain on rewritten models alone: plain ones need vector kernels, and LAYOUTC_PLAIN not off",
    (False, False): "will not gain: plain models need vector kernels, and LAYOUTC_PLAIN not off",
}

# In a process of its own, because a ggml that differs enough may crash it.
_PROBE = """\
import ctypes, sys
ctypes.CDLL(sys.argv[1], ctypes.RTLD_LOCAL)
bridge = ctypes.CDLL(sys.argv[2])
bridge.layoutc_ggml_problem.restype = ctypes.c_char_p
if problem := bridge.layoutc_ggml_problem():
    sys.exit(problem.decode())
print(bridge.layoutc_ggml_opens_rewritten(), bridge.layoutc_ggml_attention_is_known())
"""


class Finding(NamedTuple):
    ok: bool
    text: str


class Installation(NamedTuple):
    ggml: Path
    opens_rewritten: bool
    knows_attention: bool
    gpus: tuple[str, ...]  # backends, whether or not this machine has their devices


def require_rewritten(name: str | Path) -> None:
    """Raises if it cannot run rewritten models. Where there is no telling, as for a script, it is trusted."""
    found = shutil.which(name)
    if not (found and sys.platform == "linux" and shutil.which("ldd") and _is_compiled(Path(found))):
        return
    try:
        if not _installation(Path(found)).opens_rewritten:
            raise LayoutcError(f"its ggml is too old; {_NEWER}")
    except (OSError, subprocess.TimeoutExpired):
        return
    except LayoutcError as error:
        raise LayoutcError(f"{found} cannot run a rewritten model: {error}.") from error


def diagnose(program: str | Path | None = None) -> list[Finding]:
    """Looks at a program or library, or at whatever llama.cpp is on the PATH or in this Python. It starts neither."""
    if sys.platform != "linux":
        return [Finding(False, "only on Linux can a llama.cpp be checked; try `layoutc run`")]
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
        base, opens_rewritten, knows_attention, gpus = _installation(path)
    except (NoCompilerError, OSError, subprocess.TimeoutExpired) as error:
        return [Finding(False, f"{path} could not be checked: {error}")]
    except LayoutcError as error:
        return [Finding(False, f"{path} cannot be used: {error}")]
    gains_on_plain = target_named(host_target()).serves_plain and os.environ.get("LAYOUTC_PLAIN") != "off"
    verdict = _VERDICTS[gains_on_plain, opens_rewritten]
    findings = [Finding(gains_on_plain or opens_rewritten, f"{path}, with {base.resolve().name}, {verdict}")]
    findings.append(Finding(knows_attention, _OUR_ATTENTION if knows_attention else _ITS_ATTENTION))
    if gpus:
        advice = "; a rewritten model needs `-dev none`" * opens_rewritten
        findings.append(Finding(True, f"it has a GPU backend ({', '.join(gpus)}): the CPU's share gains{advice}"))
    return findings


def _installation(path: Path) -> Installation:
    """Ollama reads GGUF files itself, and loads its ggml only once it has started."""
    bundled = _ollamas_ggml(path) if path.name == "ollama" else None
    libraries = _libraries(bundled or path)
    base = _ggml_among(libraries, bundled or path)
    beside = (
        each.name for folder in ("", "*/" if bundled else "ggml/*/") for each in base.parent.glob(f"{folder}lib*")
    )
    gpus = sorted({match[1] for match in map(_GPU_BACKEND.match, [*libraries, *beside]) if match})
    opens_rewritten, knows_attention = _probe(base)
    return Installation(base, opens_rewritten and not bundled, knows_attention, tuple(gpus))


def _ollamas_ggml(program: Path) -> Path:
    folder = program.resolve().parent.parent / "lib/ollama"
    if found := min(folder.glob("libggml-base.so*"), default=None):
        return found
    raise LayoutcError(f"{folder} holds no libggml-base.so, so this Ollama has its ggml built in, out of reach")


def _is_compiled(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def _libraries(path: Path) -> dict[str, str]:
    """What the loader would load for it, and from where."""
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


def _probe(ggml: Path) -> tuple[bool, bool]:
    """Raises if the bridge cannot work with it. Can it open rewritten files, and is its attention known?"""
    command = [sys.executable, "-I", "-c", _PROBE, str(ggml), str(on_demand_bridge()[0])]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SECONDS)
    if result.returncode:
        problem = (result.stderr.strip().splitlines() or ["it crashes when probed"])[-1]
        raise LayoutcError(f"the bridge cannot work with {ggml}: {problem}; {_NEWER}")
    *_, opens_rewritten, knows_attention = result.stdout.split()
    return opens_rewritten == "1", knows_attention == "1"
