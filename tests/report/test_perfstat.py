import json
from pathlib import Path

import pytest

from layoutc.errors import LayoutcError
from layoutc.report.perfstat import read_perf_stat

SAMPLES = Path(__file__).with_name("perf")
PLAIN, CSV = ((SAMPLES / name).read_text() for name in ("reference.txt", "reference.csv"))
HYBRID = """
     8,000,000,000      cpu_core/cycles/u                  (99.00%)
   100,000,000,000      cpu_atom/cycles/u                  (1.00%)
     4,000,000,000      cpu_core/instructions/u    # 0.50  insn per cycle    (99.00%)
    50,000,000,000      cpu_atom/instructions/u            (1.00%)
     6,000,000,000      cpu_core/stalled-cycles-backend/u  (99.00%)
   <not supported>      cpu_atom/stalled-cycles-backend/u
"""
SAME_AS_THE_REFERENCE = {
    "plain": PLAIN,
    "-x,": CSV,
    "-x; in German": CSV.replace(",", ";").replace(".", ","),
    "-x tab": CSV.replace(",", "\t"),
    "-x|": CSV.replace(",", "|"),
    "-x space": CSV.replace(",", " "),
    "-x, -r": CSV.replace(",3435459555", ",0.31%,3435459555"),
    "-x, -A": "".join(f"CPU{cpu},{line}\n" for cpu in (0, 1) for line in CSV.splitlines()[2:]),
    "-r": PLAIN.replace("':", "' (5 runs):").replace("      cycles", "      cycles    ( +-  0.31% )  (83.33%)"),
    "-I": "".join(f"  {second}.001021934 {line}\n" for second in (1, 2) for line in PLAIN.splitlines()[3:7]),
    "-j": "".join(
        json.dumps({"counter-value": f"{line.split(',')[0]}.000000", "unit": "", "event": line.split(",")[2]}) + "\n"
        for line in CSV.splitlines()[2:]
    ),
    "--append": PLAIN * 2,
    "an event twice": PLAIN + "     8,245,102,931      cycles\n",
    "user mode": PLAIN.replace("  cycles", "  cycles:u").replace("ions ", "ions:u ").replace("-backend", "-backend:u"),
    "no separators": PLAIN.replace(",", ""),
    "Indian": PLAIN.replace("8,245,102,931", "8,24,51,02,931"),
    "after the program's output": "| 12 cycles of 3 | pp512 |\nRead the instructions\n" + PLAIN,
    "core types": HYBRID,
} | {f"groups by {mark!r}": PLAIN.replace(",", mark) for mark in ".' \u2019\u00a0\u202f"}


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "perf.txt").write_bytes(text.encode(encoding))
    return read_perf_stat(tmp_path / "perf.txt")


@pytest.mark.parametrize("form", SAME_AS_THE_REFERENCE)
def test_every_form_gives_the_reference_figures(tmp_path, form):
    result = read(tmp_path, SAME_AS_THE_REFERENCE[form])
    assert "0.50 instructions a cycle, 75.0% of cycles stalled" in result.text()
    assert result.memory_bound


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_encodings(tmp_path, encoding):
    result = read(tmp_path, PLAIN.replace(",", "\u00a0").replace("\n", "\r\n"), encoding)
    assert result.ipc == pytest.approx(4120450112 / 8245102931)


def test_a_core_type_counts_by_the_time_that_it_ran(tmp_path):
    result = read(tmp_path, HYBRID.replace("50,000,000,000", "200,000,000,000"))
    assert result.ipc == pytest.approx((0.99 * 4 + 0.01 * 200) / (0.99 * 8 + 0.01 * 100))


@pytest.mark.parametrize("absent", ["<not supported>", "<not counted>", "0"])
def test_a_missing_stall_count_is_not_zero_stalls(tmp_path, absent):
    result = read(tmp_path, PLAIN.replace("6,183,827,198", absent))
    assert result.stalled_percent is None
    assert "probably (it has no count of back-end stalls) memory-bound" in result.text()


def test_busy_cores_are_not_memory_bound(tmp_path):
    assert not read(tmp_path, PLAIN.replace("4,120,450,112", "24,120,450,112")).memory_bound
    assert not read(tmp_path, PLAIN.replace("6,183,827,198", "183,827,198")).memory_bound


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no counts"),
        ("<html>cycles</html>", "no counts"),
        ("  <not supported>  cycles\n  <not supported>  instructions\n", "virtual machines"),
        (PLAIN.replace("8,245,102,931", "8,245,102,93"), "line 4: cannot read '8,245,102,93'"),
        (PLAIN.replace("8,245,102,931", "0"), "no counts"),
    ],
)
def test_refusals_name_the_cause(tmp_path, text, cause):
    with pytest.raises(LayoutcError, match=f"perf.txt.*{cause}"):
        read(tmp_path, text)
