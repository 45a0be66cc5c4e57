"""Programs written against release 0.1.0 keep working. tests/compiler/test_builtin_formats.py pins the shorthand."""

import json
import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest

from layoutc.runtime.toolchain import find_compiler
from tests.release import promises
from tests.release.promises import DATA
from tests.support.folders import ROOT

PROMISED = json.loads((DATA / "promises.json").read_text())
# Promises that were taken back, each with the words by which CHANGELOG.md gives its upgrade step.
WITHDRAWN = {"--llama-bench==": "bench --llama-bench"}
MODELLED = (pytest.mark.qemu, pytest.mark.toolchains)

# A pointer of another type is an error under -Werror.
C_PROGRAM = """
#include "q4k_x4.h"
void (*pack)(void *, const void *, int64_t, int64_t) = q4k_x4_pack;
void (*unpack)(void *, const void *, int64_t, int64_t) = q4k_x4_unpack;
size_t (*act_size)(int64_t, int64_t) = q4k_x4_act_size;
void (*quantize)(void *, const float *, int64_t, int64_t) = q4k_x4_quantize;
void (*matmul)(float *, int64_t, const void *, const void *, int64_t, int64_t, int64_t) = q4k_x4_matmul;
int main(void) { return act_size(1, 256) < 256; }
"""


def missing(kind, name, present):
    return set(PROMISED[kind][name].split()) - set(present) - set(WITHDRAWN)


@pytest.mark.parametrize("words", WITHDRAWN.values())
def test_what_is_withdrawn_has_an_upgrade_step(words):
    steps = re.findall(r"^### Upgrading$(.*?)^## ", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE | re.DOTALL)
    assert words in "".join(steps)


@pytest.mark.parametrize("call", PROMISED["calls"])
def test_a_call_keeps_its_parameters_and_needs_no_new_one(call):
    parameters = promises.parameters(call)
    assert not missing("calls", call, parameters)
    assert {each for each in parameters if "=" not in each} <= set(PROMISED["calls"][call].split())


@pytest.mark.parametrize("name", PROMISED["commands"])
def test_a_command_keeps_its_flags(name):
    assert not missing("commands", name, promises.spellings(name))


@pytest.mark.parametrize(
    "command", [pytest.param(each, marks=MODELLED if "--core" in each else ()) for each in PROMISED["json"]]
)
def test_json_keeps_its_keys(command, tmp_path):
    assert not missing("json", command, promises.json_keys(command, tmp_path))


def test_built_in_layouts_keep_their_digests():
    assert PROMISED["digests"].items() <= promises.digests().items()


def test_the_five_c_entry_points(cli, tmp_path):
    cli("compile", "q4k_x4.layout", "--target", "portable", "--no-check")
    (tmp_path / "main.c").write_text(C_PROGRAM)
    sources = [tmp_path / "main.c", tmp_path / "generated/portable/q4k_x4.c"]
    find_compiler().run(["-Werror", f"-I{tmp_path / 'generated'}", *sources, "-o", tmp_path / "main"])
    assert subprocess.run(tmp_path / "main").returncode == 0


def test_the_rewriting_example(tmp_path, monkeypatch):
    from layoutc.errors import LayoutcError
    from layoutc.rewriter import inspect, restore, rewrite, verify

    monkeypatch.chdir(tmp_path)
    shutil.copy(DATA / "plain.gguf", "model.gguf")
    result = rewrite("model.gguf", target="neon-i8mm", exclude=[r"attn_q\."])
    verify(result.paths, against="model.gguf")
    excluded, taken, _ = inspect(result.paths)
    assert (excluded.tensor.name, excluded.layout) == ("blk.0.attn_q.weight", None) and "exclude" in excluded.reason
    assert taken.layout.name.startswith("q6_k")
    restore(result.paths, "back.gguf")
    assert (tmp_path / "back.gguf").read_bytes() == (DATA / "plain.gguf").read_bytes()
    with pytest.raises(LayoutcError):
        verify("absent.gguf")


def test_the_report_example():
    from layoutc.report import Scenario, forecast

    report = forecast("llama-3.1-8b", "graviton4", scenario=Scenario(threads=16, context=4096))
    assert "tokens/s" in report.text()
    assert report.as_json()["decode"]["layoutc"]["tps"] > 0


def test_the_kernels_example():
    from layoutc.runtime import LayoutWarning, load

    tensor = next(each for each in gguf.GGUFReader(DATA / "plain.gguf").tensors if each.tensor_type.name == "Q4_K")
    kernels = load("q4k_x4.layout", target="portable")
    packed = kernels.pack(tensor.data)
    assert (kernels.unpack(packed) == tensor.data).all()
    assert kernels.matmul(packed, np.ones((3, 256), np.float32)).shape == (3, 8)
    assert kernels.dequantize(packed, rows=[1]).shape == (1, 256)
    assert (kernels.target, list(kernels.warnings)) == ("portable", []) and kernels.path.exists()
    assert issubclass(LayoutWarning, Warning)
