"""The tutorial, the language reference and examples/ do what they say."""

import os
import re
import shlex

import pytest

from layoutc.compiler.language import limits, parse
from layoutc.compiler.language.builtin import builtin_layouts, source_layouts
from layoutc.rewriter.model import open_model
from tests.support import llama
from tests.support.bridge import mock
from tests.support.folders import ROOT

REFERENCE = (ROOT / "docs/language.md").read_text("utf-8")
TUTORIAL = (ROOT / "docs/tutorial.md").read_text("utf-8")


def blocks(page, kind):
    found = re.findall(rf"^```{kind}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert found
    return found


def test_the_references_examples_are_legal():
    assert all(parse(text, "language.md") for text in blocks(REFERENCE, "layout"))


def test_the_reference_lists_every_built_in():
    names = {source.format.name for source in source_layouts().values()} | set(builtin_layouts())
    assert names <= set(re.findall(r"\w+", REFERENCE.partition("## Built in")[2]))


def test_the_reference_states_every_limit():
    table = REFERENCE.partition("## Limits")[2].replace(",", "")
    stated = [2 ** int(power) if power else int(number) for power, number in re.findall(r"2\^(\d+)|(\d+)", table)]
    assert sorted(stated) == sorted(value for name, value in vars(limits).items() if name.isupper())


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.layout")), ids=lambda path: path.name)
def test_examples_suit_an_arm_dot_instruction(cli, path):
    target = "neon-i8mm" if path.stem == "q4k_x4" else "neon-dotprod"
    result = cli("explain", path, "--target", target)
    assert "SDOT" in result.stdout
    assert result.stderr == ""


@pytest.mark.llama
@pytest.mark.models
def test_the_tutorial_ends_with_a_new_layout_running_in_llama_cpp(cli, tmp_path):
    for name, text in re.findall(r"as `(\w+\.layout)`:\n\n```layout\n(.*?)```", TUTORIAL, re.DOTALL):
        (tmp_path / name).write_text(text)
    (tmp_path / "model.gguf").symlink_to(llama.model("smollm2-135m"))
    env = {"PATH": f"{llama.program('llama-completion').parent}{os.pathsep}{os.environ['PATH']}"}
    env |= mock("DRAIN_LOG", bridged=False)

    def run(line, status=0):
        program, *arguments = shlex.split(line)
        assert program == "layoutc"
        return cli(*arguments, status=status, env=env, input="")

    for block in blocks(TUTORIAL, "console"):
        command, _, shown = block.removeprefix("$ ").partition("\n")
        assert run(command, status=1).stderr == shown
    results = [run(line) for block in blocks(TUTORIAL, "sh") for line in block.splitlines()]
    assert "Friday, Saturday" in results[-1].stdout
    assert "q5_mine" in {layout.name for layout in open_model(tmp_path / "mine.gguf").layouts}
