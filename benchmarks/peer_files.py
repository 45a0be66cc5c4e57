"""Where llama.cpp and the models are. scripts/setup_llama_cpp.sh and scripts/make_model.py put them there."""

import subprocess
import sys
from pathlib import Path

from layoutc.errors import LayoutcError
from layoutc.runtime.hardware.cpu import host_target
from scripts import make_model

NATIVE = make_model.CACHE / "native"


def source_dir() -> Path:
    return _present(make_model.CACHE / "llama.cpp")


def program(name: str) -> Path:
    return _present(NATIVE / "bin" / name)


def model(name: str, quant: str = "Q4_K_M") -> Path:
    path = make_model.CACHE / "models" / f"{name}-{quant}.gguf"
    if not path.exists():
        subprocess.run([sys.executable, make_model.__file__, name, "--quant", quant], check=True, stdout=sys.stderr)
    return path


def backend_dir(target: str) -> Path:
    """The libggml-cpu that a CPU whose best target is `target` would run: the fair peer for that target."""
    if target == host_target():
        return _present(NATIVE / "bin")
    if target != "avx2":
        raise LayoutcError(f"llama.cpp is built here for {host_target()} and avx2, not for {target}")
    build = make_model.CACHE / target
    if not (build / "ready").exists():
        native = (NATIVE / "CMakeCache.txt").read_text().splitlines()
        compilers = [f"-D{line}" for line in native if line.startswith(("CMAKE_C_COMPILER:", "CMAKE_CXX_COMPILER:"))]
        features = [f"-DGGML_{feature}=ON" for feature in ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")]
        unwanted = ["-DGGML_NATIVE=OFF", *(f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TOOLS", "APP"))]
        configure = ["-S", source_dir(), "-B", build, "-GNinja", "-DCMAKE_BUILD_TYPE=Release"]
        for arguments in ([*configure, *compilers, *features, *unwanted], ["--build", build, "--target", "ggml-cpu"]):
            subprocess.run(["cmake", *map(str, arguments)], check=True, stdout=sys.stderr)
        (build / "ready").touch()
    return build / "bin"


def _present(path: Path) -> Path:
    if not path.exists():
        raise LayoutcError(f"{path} is missing: run scripts/setup_llama_cpp.sh native")
    return path
