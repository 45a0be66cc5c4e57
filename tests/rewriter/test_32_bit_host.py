"""A 32-bit system can rewrite for another machine, but cannot run the result."""

from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from layoutc import rewriter
from layoutc.cli.rewrite import command
from layoutc.report import api
from layoutc.runtime.hardware import cpu
from tests.support.gguf_files import write_gguf
from tests.support.rewriting import refused


@pytest.fixture
def model(tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "m.gguf")
    rewriter.rewrite(path).paths[0].unlink()  # so that no cached fact about this host is the pretended one
    monkeypatch.setattr(cpu, "sys", SimpleNamespace(maxsize=2**31 - 1, platform="linux"))
    monkeypatch.setattr(api, "after_rewrite", lambda *args: SimpleNamespace(text=str))
    return path


def run(model, *options):
    return CliRunner().invoke(command, [str(model), *options], catch_exceptions=False)


@pytest.mark.parametrize("options", [(), ("--device", "host")])
def test_it_warns_and_will_not_replace(model, tmp_path, options):
    result = run(model, *options)
    assert "warning: this is a 32-bit system" in result.stderr and "On a 64-bit system, run" in result.stdout
    assert run(model, *options, "--replace", "--dry-run").stdout.startswith("Would not write")
    with refused(tmp_path, "--replace", "32-bit system", "--device"):
        run(model, *options, "--replace")


@pytest.mark.parametrize("options", [("--device", "rpi5"), ("--target", "neon"), ("--for", "ik_llama")])
def test_it_replaces_for_another_machine_or_program(model, options):
    result = run(model, *options, "--replace")
    assert result.stdout.startswith("Wrote") and "32-bit" not in result.stderr
