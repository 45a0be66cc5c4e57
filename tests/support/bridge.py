"""Runs programs with the bridge, and makes the small models that its tests need."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFValueType as Kind

from layoutc.rewriter.model import open_model
from layoutc.runtime.bridge import core
from layoutc.runtime.bridge.launch import bridged_environment
from layoutc.runtime.hardware.cpu import host_target
from layoutc.runtime.toolchain import Compiler, find_compiler
from tests.support import llama
from tests.support.folders import ROOT
from tests.support.gguf_files import Tensor, write_gguf
from tests.support.harness import compile_c
from tests.support.rewriting import stored_bytes

HERE = ROOT / "tests/bridge"
RELEASE_FILE = ROOT / "tests/data/sample-0.1.0.layoutc.gguf"
LAYOUTC_RUN = (sys.executable, "-m", "layoutc", "run", "--")

needs_vectors = pytest.mark.skipif(host_target() == "portable", reason="plain models are left to ggml on this CPU")


def run(*command, bridged=True, ok=True, env=None, **options):
    """`ok` says whether it must succeed, or must fail without crashing. With None it may end in any way."""
    environment = {**(bridged_environment() if bridged else os.environ), **(env or {})}
    result = subprocess.run(
        list(map(str, command)),
        env={name: str(value) for name, value in environment.items()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=900,
        **options,
    )
    output = f"exit {result.returncode}\n{result.stdout[-1000:]}\n{result.stderr[-3000:]}"
    assert ok is None or (result.returncode == 0 if ok else result.returncode > 0), output
    return result


def said(result):
    """The bridge's lines, without those that come only while it fills its cache, or say what share gains."""
    lines = [line[line.index("layoutc: ") :] for line in result.stderr.splitlines() if "layoutc: " in line]
    return [line for line in lines if not re.match(r"layoutc: (compiling|warning|[\d.]+% of the)", line)]


def way_of(result):
    """Whether the matmuls that were announced read interleaved weights, mapped ones, or both."""
    lists = re.findall(rf"layoutc: using (?:{host_target()}|\w+-bf16) kernels for (.*)", result.stderr)
    names = (name for each in lists for name in each.split(", "))
    return " and ".join(sorted({"interleaved" if re.search(r"_r\d+c\d+$", name) else "mapped" for name in names}))


def assert_says(result, *words):
    assert any(all(word in line for word in words) for line in said(result)), result.stderr[-3000:]


def driver(build="native", compiler=None, shared=False, source="driver.c"):
    """A program of tests/bridge, linked with that build's libraries."""
    folder = llama.library_dir(build)
    includes = [f"-I{each}" for each in llama.include_dirs(build)]
    flags = [*includes, f"-L{folder}", f"-Wl,-rpath,{folder}", "-Wl,--allow-shlib-undefined", "-lllama", "-lggml"]
    flags += ["-lggml-base", *["-shared", "-fPIC"] * shared, *["-DHAS_LOAD_MODE"] * (build != "conda")]
    return compile_c((HERE / source).read_text(), compiler or find_compiler(), flags, ".driver")


# Stands for add_subdirectory(llama.cpp), with the objects of a finished build, which take minutes to compile.
PROJECT = """
cmake_minimum_required(VERSION 3.14)
project(app C CXX)
find_package(OpenMP)
foreach(name ggml-base ggml-cpu ggml llama)
  file(GLOB_RECURSE objects ${BUILT}/ggml/src/CMakeFiles/${name}.dir/*.o ${BUILT}/src/CMakeFiles/${name}.dir/*.o)
  add_library(${name} ${objects})
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
endforeach()
target_link_libraries(ggml-base PUBLIC $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
target_link_libraries(ggml-cpu PUBLIC ggml-base)
target_link_libraries(ggml PUBLIC ggml-cpu ${CMAKE_DL_LIBS})
target_link_libraries(llama PUBLIC ggml)

include(bridge/layoutc.cmake)
layoutc_bridge(llama)

add_executable(driver driver.c)
target_include_directories(driver PRIVATE ${SOURCE}/include ${SOURCE}/ggml/include)
target_link_libraries(driver PRIVATE llama)
set_target_properties(driver PROPERTIES LINKER_LANGUAGE CXX)
"""


def linked_driver(folder, build, c_compiler, cxx_compiler, **settings):
    """The driver, with the bridge whose source is in `folder`/bridge linked in."""
    (folder / "CMakeLists.txt").write_text(PROJECT)
    shutil.copy(HERE / "driver.c", folder)
    settings |= {"BUILT": llama.build_dir(build), "SOURCE": llama.SOURCE}
    settings |= {"CMAKE_C_COMPILER": c_compiler, "CMAKE_CXX_COMPILER": cxx_compiler}
    definitions = (f"-D{name}={value}" for name, value in settings.items())
    run("cmake", "-G", "Ninja", "-B", "build", *definitions, bridged=False, cwd=folder)
    run("cmake", "--build", "build", bridged=False, cwd=folder)
    return folder / "build/driver"


def logits(folder, *command, **options):
    """Runs a command that ends with a driver and its model."""
    path = Path(folder, "logits.f32")
    path.unlink(missing_ok=True)
    result, settings = run(*command, path, **options), options.get("env", {})
    if result.returncode:
        return None, result
    tokens = (settings.get("DRIVER_PROMPT", 27) + 13) * settings.get("DRIVER_SEQUENCES", 1)
    return np.fromfile(path, np.float32).reshape(tokens, -1), result


def token_errors(ours, theirs):
    return np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)


def assert_close(ours, theirs):
    """Rounding grows through a network, and now and then flips an expert, so judge the typical token."""
    errors = token_errors(ours, theirs)
    assert np.isfinite(errors).all() and np.median(errors) < 0.05 and (errors > 0.25).sum() < 4, errors


def like_termux(gcc, folder):
    """Stands in for a compiler for Android: its macro, what Bionic has beyond glibc, and no spawn.h."""
    (folder / "android").mkdir()
    (folder / "android/log.h").write_text(
        "enum { ANDROID_LOG_WARN };\nint __android_log_write(int, const char *, const char *);\n"
    )
    (folder / "stdio.h").write_text(
        "#include_next <stdio.h>\n#define fpos_t long\n"
        "FILE *funopen(void *, int (*)(void *, char *, int), void *, long (*)(void *, long, int), void *);\n"
    )
    (folder / "spawn.h").write_text("#error Termux has no such header\n")
    gcc.run(["-shared", "-fPIC", HERE / "bionic.c", "-o", folder / "liblog.so"])
    return Compiler((*gcc.command, "-D__ANDROID__", f"-I{folder}", f"-L{folder}", f"-Wl,-rpath,{folder}"))


def build_simulated_cpu(path):
    tuner = (f"autotuner/{name}" for name in ("autotuner", "candidates", "search", "records"))
    parts = (*tuner, "base/settings", "base/files")
    sources = [HERE / "simulated_cpu.c", *(core.FOLDER / f"{name}.c" for name in parts)]
    find_compiler().run(["-O1", "-pthread", *core.include_flags(), *sources, "-o", path])
    return path


def mock_library(name, *flags):
    """One of the pretences in tests/bridge/mocks.c."""
    return compile_c((HERE / "mocks.c").read_text(), find_compiler(), ["-shared", "-fPIC", f"-D{name}", *flags], ".so")


def mock_gpu():
    flags = ["-shared", "-fPIC", *(f"-I{llama.SOURCE}/ggml/{each}" for each in ("include", "src"))]
    flags.append(f'-DCPU_LIBRARY="{llama.library_dir() / "libggml-cpu.so"}"')
    return compile_c((HERE / "mock_gpu.c").read_text(), find_compiler(), flags, ".so")


def mock(name, bridged=True):
    """The variable that preloads it, behind the bridge if that is wanted."""
    first = [bridged_environment()["LD_PRELOAD"]] if bridged else []
    return {"LD_PRELOAD": ":".join([*first, str(mock_library(name))])}


def write_small_moe(path):
    """The tiny MoE model with a vocabulary of bytes, which makes tens of thousands of tokens cheap."""
    source = llama.model("tiny-moe")
    model, data = open_model(source), stored_bytes(source)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁etaoinshrdlu"]
    keys = {name: value for name, value in model.metadata.items() if name.startswith("llama.")} | {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": (Kind.STRING, tokens),
        "tokenizer.ggml.token_type": (Kind.INT32, [2, 3, 3] + [6] * 256 + [1] * 13),
    }
    tensors = []
    for tensor in model.tensors:
        shape, size = tensor.shape, tensor.size
        if tensor.name in ("token_embd.weight", "output.weight"):
            shape, size = (shape[0], len(tokens)), size // shape[1] * len(tokens)
        tensors.append(Tensor(tensor.name, tensor.type.name, shape, data[tensor.name][:size]))
    return write_gguf(path, tensors, keys)


def write_adapter(path, rewritten):
    """A LoRA adapter on every interleaved tensor in the layers of a model."""
    model, rng, tensors = open_model(rewritten), np.random.default_rng(0), []
    for tensor in model.tensors:
        if tensor.layout and "blk." in tensor.name:
            k, rows, *experts = tensor.shape
            for half, shape in {"a": (k, 4, *experts), "b": (4, rows, *experts)}.items():
                values = rng.normal(0, 0.1, shape).astype(np.float32)
                tensors.append(Tensor(f"{tensor.name}.lora_{half}", "F32", shape, values.tobytes()))
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 4.0}
    return write_gguf(path, tensors, keys, architecture=model.metadata["general.architecture"])
