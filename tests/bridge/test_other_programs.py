"""Ollama and whisper.cpp, as conda-forge builds them, with their answers held to stock's."""

import os
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from layoutc.runtime.bridge.diagnosis import diagnose
from layoutc.runtime.hardware.cpu import host_architecture, host_target
from tests.support import llama
from tests.support.bridge import LAYOUTC_RUN, needs_vectors, run, way_of
from tests.support.programs import free_port, listening
from tests.support.whisper import write_whisper

pytestmark = [pytest.mark.sweep, pytest.mark.llama, pytest.mark.models, needs_vectors]


@contextmanager
def ollama(folder, model, prefix=(), **env):
    """Gives a function that continues a text."""
    program, port = llama.program("ollama", "ollama"), free_port()
    env |= {"HOME": folder, "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": 1, "NO_PROXY": "127.0.0.1"}
    with listening([*prefix, program, "serve"], os.environ | env, folder, port, "/api/version") as request:
        (folder / "Modelfile").write_text(f"FROM {model}\n")
        run(program, "create", "small", "-f", folder / "Modelfile", env=env, bridged=False)
        options = {"temperature": 0, "repeat_penalty": 1, "num_predict": 12, "num_thread": 2}
        question = {"model": "small", "raw": True, "stream": False, "options": options}
        yield lambda prompt: request("/api/generate", question | {"prompt": prompt})["response"]


def count(folder, model, *prefix, **env):
    with ollama(folder, model, prefix, **env) as complete:
        return complete(" ".join(f"{number}," for number in range(10, 70)))


@pytest.mark.parametrize("own_engine", [0, 1])
def test_ollama(tmp_path, smollm2, own_engine):
    """Its loaders and their ggml are built in, so only its CPU plug-in reaches the bridge."""
    assert count(tmp_path, smollm2.plain, OLLAMA_NEW_ENGINE=own_engine) == " 70, 71, 72,"
    assert count(tmp_path, smollm2.plain, *LAYOUTC_RUN, OLLAMA_NEW_ENGINE=own_engine) == " 70, 71, 72,"
    assert way_of(SimpleNamespace(stderr=(tmp_path / "server.log").read_text(errors="replace"))) == "mapped"


def test_ollama_with_a_library_built_ahead_of_time(tmp_path, cli, smollm2):
    """As its service runs: with no Python, and no compiler."""
    cli("bridge", smollm2.plain, "--target", host_target(), "-o", "lib.so")
    assert count(tmp_path, smollm2.plain, LD_PRELOAD=tmp_path / "lib.so", PATH="") == " 70, 71, 72,"
    assert f"layoutc: using {host_target()} kernels" in (tmp_path / "server.log").read_text(errors="replace")


@pytest.mark.parametrize("type", ["Q8_0", "F16"])
def test_whisper_cpp(tmp_path, type):
    speech, model = tmp_path / "speech.wav", write_whisper(tmp_path / "tiny.bin", type)
    sentence = "Today is a very good day to go to the beach with my family."
    subprocess.run(["espeak-ng", "-s", "140", "-w", speech, sentence], check=True)
    command = (llama.program("whisper-cli", "whisper"), "-m", model, "-f", speech, "-t", 2, "-nt")
    stock, ours = (run(*prefix, *command, bridged=False) for prefix in ((), LAYOUTC_RUN))
    assert ours.stdout == stock.stdout and "good day" in ours.stdout
    assert f"kernels for {type.lower()}" in ours.stderr or (type, host_architecture()) == ("F16", "aarch64")


@pytest.mark.parametrize(("program", "build"), [("ollama", "ollama"), ("whisper-cli", "whisper")])
def test_doctor_says_that_they_gain(program, build):
    first, *_ = diagnose(llama.program(program, build))
    assert first.ok and "will gain on plain models" in first.text
