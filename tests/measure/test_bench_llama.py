"""What a timed llama.cpp is asked to do, and whose memory is counted. A script stands in for llama-bench."""

import sys

import pytest

from layoutc.errors import LayoutcError
from layoutc.measure import bench_llama
from layoutc.measure.bench_llama import LAYOUTC, NO_FLASH, RUNTIME_REPACK, Contender

BALLAST_MIB = 200
# Like the bridge, it starts a large "compiler" the first time that it meets a model.
SCRIPT = """#!/bin/sh
cd "$(dirname "$0")"
[ "$1" = --help ] && {{ echo '{usage}'; exit; }}
echo "$@" >> calls
[ -e compiled ] || {{ {python} -c 'b"x" * ({mib} << 20)'; touch compiled; }}
echo '{{"avg_ts": 30}}'; echo '{{"avg_ts": 10}}'
"""


@pytest.fixture
def llama_bench(tmp_path, monkeypatch):
    monkeypatch.setattr(bench_llama, "_UNDER_LAYOUTC", ())

    def write(usage="  -dev, --device <dev0/dev1/...>"):
        program = tmp_path / "llama-bench"
        program.write_text(SCRIPT.format(usage=usage, python=sys.executable, mib=BALLAST_MIB))
        program.chmod(0o755)
        return program

    return write


@pytest.mark.parametrize("case", [RUNTIME_REPACK, LAYOUTC])
def test_no_gpu_takes_part(tmp_path, llama_bench, case):
    Contender(case, tmp_path / "model.gguf", 1).speeds(llama_bench(), 8, 2)
    calls = (tmp_path / "calls").read_text().splitlines()
    assert calls and all(" -dev none " in call for call in calls)


def test_an_older_build_is_not_given_an_option_that_it_lacks(tmp_path, llama_bench):
    Contender(RUNTIME_REPACK, tmp_path / "model.gguf", 1).speeds(llama_bench("  -ngl <n>"), 8, 2)
    call = (tmp_path / "calls").read_text()
    assert " -ngl 0 " in call and " -dev " not in call


def test_a_depth_and_no_flash_attention_are_passed_on(tmp_path, llama_bench):
    program = llama_bench()
    Contender(NO_FLASH, tmp_path / "model.gguf", 1).speeds(program, 8, 2, 512)
    assert " -d 512 -fa 0 " in (tmp_path / "calls").read_text()


def test_the_peak_is_neither_the_compilers_nor_our_own(tmp_path, llama_bench):
    ballast = b"x" * (BALLAST_MIB << 20)
    figures = Contender(LAYOUTC, tmp_path / "model.gguf", 1).speeds(llama_bench(), 8, 2)
    assert (figures["prefill_tps"], figures["decode_tps"]) == (30, 10)
    assert figures["peak_mib"] < len(ballast) / 2**20 / 4


def test_the_peak_counts_what_the_program_uses(tmp_path, llama_bench):
    assert Contender(RUNTIME_REPACK, tmp_path / "model.gguf", 1).speeds(llama_bench(), 8, 2)["peak_mib"] > BALLAST_MIB


def test_a_failure_is_quoted(tmp_path, llama_bench):
    program = llama_bench()
    program.write_text("#!/bin/sh\necho 'no such model' >&2; exit 3")
    with pytest.raises(LayoutcError, match=r"llama-bench failed on .*\nno such model"):
        Contender(RUNTIME_REPACK, tmp_path / "model.gguf", 1).speeds(program, 8, 2)


def test_ggml_starts_no_debugger_when_it_aborts(tmp_path, llama_bench, monkeypatch):
    monkeypatch.delenv("GGML_NO_BACKTRACE", raising=False)
    program = llama_bench()
    program.write_text('#!/bin/sh\necho "${GGML_NO_BACKTRACE:+no }debugger" >&2; exit 134')
    with pytest.raises(LayoutcError, match="no debugger"):
        Contender(RUNTIME_REPACK, tmp_path / "model.gguf", 1).speeds(program, 8, 2)


LOSES_A_LINE_ONCE = """#!/bin/sh
[ "$1" = --help ] && exit
echo '{"pl": 2, "speed_tg": 20}'
[ -e "$0.ran" ] && echo '{"pl": 8, "speed_tg": 80}'
touch "$0.ran"
"""


def test_a_batched_run_that_loses_its_last_line_is_repeated(tmp_path):
    program = tmp_path / "llama-batched-bench"
    program.write_text(LOSES_A_LINE_ONCE)
    program.chmod(0o755)
    assert Contender(RUNTIME_REPACK, tmp_path / "model.gguf", 1).batched(program, (2, 8), 4) == {2: 20, 8: 80}
