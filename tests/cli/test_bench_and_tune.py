"""What `bench` and `tune` print, write and refuse. No time is judged."""

import json
import tomllib

import pytest
from click.testing import CliRunner

from layoutc.cli.tune import command
from layoutc.measure import tune
from layoutc.runtime import schedules
from layoutc.runtime.hardware.cpu import float_target, host_architecture, host_target
from layoutc.runtime.sources import read_layout

FOREIGN = "avx2" if host_architecture() == "aarch64" else "neon-i8mm"
QUICK = ("--rounds", 1, "--threads", 2)


@pytest.fixture
def run_tune(tmp_path, monkeypatch):
    """A small search, since each try is a build. Its schedules stay out of the cache that the other tests share."""
    monkeypatch.setattr(schedules, "cache_dir", lambda: tmp_path / "cache")
    monkeypatch.setattr(tune, "ROWS", (4,))
    monkeypatch.setattr(tune, "SCHEDULE_CHOICES", ([{"gemv_vectors": 1}, {"gemv_vectors": 2}],))
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(command, arguments, catch_exceptions=False)


@pytest.mark.slow
def test_bench_times_layouts_side_by_side(cli, tmp_path):
    (tmp_path / "mine.layout").write_text("layout mine = interleave Q8_0 rows 16 chunk 4;")
    result = json.loads(cli("bench", "mine.layout", "q4_k", "--attention", "q8_0/f16", *QUICK, "--json").stdout)
    (attention,) = result["attention"]
    assert (attention["keys"], attention["values"], attention["target"]) == ("q8_0", "f16", float_target())
    assert attention["decode_gb_s"]["median"] > 0 < attention["prefill_gmac_s"]["median"]
    assert (result["modelled"], result["target"], list(result["read_gb_s"])) == (False, host_target(), ["1", "2"])
    assert [kernel["type"] for kernel in result["kernels"]] == ["Q8_0", "Q4_K"]
    assert result["kernels"][0]["layout"] == "mine"
    assert all(list(kernel["gemv_gb_s"]) == ["1", "2"] for kernel in result["kernels"])


@pytest.mark.slow
def test_bench_prints_kernels_and_attention_beside_the_limits(cli):
    out = cli("bench", "Q4_K", "--attention", "f16", *QUICK).stdout
    assert all(expected in out for expected in ("Read bandwidth", "of peak", "f16/f16"))


@pytest.mark.qemu
@pytest.mark.toolchains
def test_bench_says_that_a_core_is_modelled(cli):
    arguments = ("bench", "q4k_x4.layout", "Q4_K", "--core", "neoverse-n2")
    text, result = cli(*arguments).stdout, json.loads(cli(*arguments, "--json").stdout)
    assert "modelled" in text.splitlines()[0]
    assert result["modelled"] is True
    for kernel in result["kernels"]:
        assert kernel["gemv_cycles"] < kernel["gemm_cycles"] < kernel["llama_cpp_gemm_cycles"]
        assert f"{kernel['gemm_cycles']:,}" in text


@pytest.mark.qemu
@pytest.mark.toolchains
def test_tune_writes_the_winner_and_remembers_its_schedule(run_tune, tmp_path):
    (tmp_path / "poor.layout").write_text("layout poor = interleave Q8_0 rows 4 chunk 8;")
    out = run_tune("poor.layout", "--core", "neoverse-n1").stdout
    assert "modelled" in out
    winner = read_layout(tmp_path / "q8_0_tuned.layout")
    pasted = tomllib.loads(out[out.index("\n#") :])["neon-dotprod"]
    assert (winner.name, pasted["formats"]["Q8_0"]) == ("q8_0_r4c4", {"rows": 4, "chunk": 4})
    assert f"# {schedules.schedule_for(winner, 'neon-dotprod')!r}\n" in out and list(pasted) == ["formats"]
    assert "Forgot 1" in run_tune("--forget").stdout


@pytest.mark.slow
def test_tune_on_the_host_tries_schedules_and_can_keep_the_layout(run_tune, tmp_path):
    result = run_tune("Q4_K", "--keep-layout", "--rounds", "1")
    assert "gemv_vectors" in result.stderr
    assert "modelled" not in result.stdout
    assert not list(tmp_path.glob("*.layout"))


@pytest.mark.slow
def test_every_command_takes_the_greatest_block(run_tune, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(tune, "ROWS", (16,))  # more than its tile may have
    text = "format Big[1024] { f16 d; i8 q [k]; value = d*q; } layout big of Big { all: d [k] q; }"
    (tmp_path / "big.layout").write_text(f"{text} layout big_x = interleave Big rows 4 chunk 4;")
    on_any_cpu = ("big.layout", "--target", "portable")
    assert "Wrote big_tuned.layout" in run_tune(*on_any_cpu, "--rounds", "1").stdout
    assert read_layout(tmp_path / "big_tuned.layout").format.block_size == 1024
    assert "checked against the reference" in cli("compile", *on_any_cpu).stdout
    assert "big_x" in cli("bench", *on_any_cpu, *QUICK).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["bench", "missing.layout"], 1, "missing.layout"),
        (["bench", "Q4K"], 1, "Q4_K"),
        (["bench", "--attention", "q4_k"], 1, "no cache type"),
        (["bench", "--target", FOREIGN], 1, "cannot time"),
        (["bench", "--core", "neoverse-n1", "--target", "neon-i8mm"], 1, "cannot run"),
        (["bench", "--core", "neoverse-n1", "--target", "portable"], 1, "cannot run"),
        (["bench", "--core", "neoverse-n1", "--threads", "2"], 2, "leave out"),
        (["tune", "two.layout"], 1, "holds 2 layouts"),
        (["tune", "-o", "two.layout"], 1, "--force"),
        (["tune", "-o", "nowhere/best.layout"], 1, "cannot write"),
        (["tune", "--keep-layout", "-o", "best.layout"], 2, "-o"),
        (["tune", "Q4_K", "--forget"], 2, "no other arguments"),
    ],
)
def test_refusals(cli, tmp_path, arguments, status, said):
    text = "layout a = interleave Q8_0 rows 4 chunk 4;\nlayout b = interleave Q8_0 rows 8 chunk 4;\n"
    (tmp_path / "two.layout").write_text(text)
    result = cli(*arguments, status=status)
    assert said in result.stderr
    assert (result.stdout, (tmp_path / "two.layout").read_text()) == ("", text)


def test_the_model_names_the_tool_that_is_missing(cli, tmp_path):
    assert "llvm-mca" in cli("bench", "--core", "neoverse-n1", status=1, env={"PATH": tmp_path}).stderr
