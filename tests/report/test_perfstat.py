import json
import re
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
    "after a model's answer": "1. Instructions\n2000 cycles\n" + PLAIN,
    "core types": HYBRID,
    "--no-merge": re.sub(r"(cpu_\w+)/([\w-]+)/u", r"\2:u [\1]", HYBRID),
    "modifiers inside the slashes": HYBRID.replace("/u", ":u/"),
    "a precise event": PLAIN.replace("  cycles", "  cycles:ppp"),
    "the cpu PMU": PLAIN.replace("  cycles", "  cpu/cycles/"),
    "-x: in user mode": re.sub(r"([a-z]):3", r"\1:u:3", CSV.replace(",", ":")),
    "-x ::": CSV.replace(",", "::"),
    "-x ', '": CSV.replace(",", ", "),
    "quoted by a spreadsheet": "".join(
        '"{:,}","{}"\n'.format(int(count), '","'.join(rest))
        for count, *rest in (line.split(",") for line in CSV.splitlines()[2:])
    ),
    "a metric in cycles": CSV + ",,,,,31.5,cycles\n",
} | {f"groups by {mark!r}": PLAIN.replace(",", mark) for mark in ".' \u2019\u00a0\u202f"}

CHATTER = "Latency of the divider:\n  20 cycles\n  7 instructions\n"
SAME_AS_THE_REFERENCE |= {
    f"{form} amid the program's output": (CHATTER + SAME_AS_THE_REFERENCE[form]) * 2 + CHATTER
    for form in ("plain", "-x,", "-x space", "-j", "-I")
} | {
    "-j after the program's CSV": "20,,cycles,1,100.00,,\n" + SAME_AS_THE_REFERENCE["-j"],
    "one PMU beside bare events": PLAIN.replace("stalled-cycles-backend", "armv8_pmuv3_0/stall_backend/"),
    "one PMU for the cycles": CSV.replace(",cycles,", ",armv8_pmuv3_0/cpu_cycles/,"),
    "one PMU that is a part of the whole": CSV + "1000,,armv8_cortex_a55/cpu_cycles/,1,100.00,,\n",
}


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "perf.txt").write_bytes(text.encode(encoding))
    return read_perf_stat(tmp_path / "perf.txt")


@pytest.mark.parametrize("form", SAME_AS_THE_REFERENCE)
def test_every_form_gives_the_reference_figures(tmp_path, form):
    result = read(tmp_path, SAME_AS_THE_REFERENCE[form])
    assert "0.50 instructions a cycle, 75.0% of cycles stalled" in result.text()
    assert result.memory_bound


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("perf-6.1/*.txt")), ids=lambda path: path.stem)
def test_what_perf_itself_printed(path):
    """Its counters were mocked, with the same counts everywhere. The name gives its options and its locale."""
    result = read_perf_stat(path)
    assert (result.ipc, result.stalled_percent, result.misses_per_thousand) == pytest.approx((0.79, 60, 10))


@pytest.mark.parametrize(
    "form",
    [
        "CPU{cpu}  {count:>18}      {event}",
        "     {cpu}.100135672 S0-D0-L3-ID0   4 {count:>18}      {event}",
        "  Web Content-12{cpu} {count:>18}      {event}",
        "{count:>18}      {event}    job{cpu}    #  1.0 GHz",
        "     1.100135672;S{cpu};4;{count};;{event};1000;100,00;;",
        "{count},,{event},job{cpu},0.31%,1000,100.00,,",
        '{{"cpu" : "{cpu}", "counter-value" : "{count}", "event" : "{event}", "metric-value" : -nan, ',
    ],
)
def test_counts_pair_up_only_where_both_were_taken(tmp_path, form):
    counts = {0: (1000, 3000), 1: (3000, 1000), 2: (90000, "<not counted>")}
    lines = (
        form.format(cpu=cpu, event=event, count=count)
        for cpu, pair in counts.items()
        for event, count in zip(("cycles", "instructions"), pair, strict=True)
    )
    assert read(tmp_path, "\n".join(lines)).ipc == 1


def test_bare_events_belong_to_neither_of_two_pmus(tmp_path):
    text = "2000,,cycles\n1000,,instructions\n200,,big/stall_backend/\n900,,little/stall_backend/\n"
    assert read(tmp_path, text).stalled_percent is None


def test_a_core_type_that_hardly_ran_hardly_counts(tmp_path):
    counts = [("core", "cycles", 1000, 99), ("core", "instructions", 500, 99)]
    counts += [("atom", "cycles", 1000, 0), ("atom", "instructions", 3000, 0)]
    text = "".join(f"{count},,cpu_{core}/{event}/,17,{percent}.00,,\n" for core, event, count, percent in counts)
    assert read(tmp_path, text).ipc == pytest.approx(0.5, abs=0.001)


def test_the_percentage_may_follow_a_second_metric(tmp_path):
    text = """
        1,000  cpu_core/cycles/         (75.00%)
        1,000  cpu_atom/cycles/         (25.00%)
        1,000  cpu_core/instructions/   #  1.00  insn per cycle
                                        #  0.50  stalled cycles per insn  (75.00%)
        1,000  cpu_atom/instructions/   #  1.00  insn per cycle           (25.00%)
            0  cpu_core/cache-misses/   (75.00%)
          100  cpu_atom/cache-misses/   (25.00%)
    """
    assert read(tmp_path, text).misses_per_thousand == pytest.approx(25)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32", "latin-1"])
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
        (PLAIN.replace("  cycles", "  cycles:k"), "different modes"),
        (CSV.replace("6183827198", "NaN"), "line 5: cannot read 'NaN'"),
        (json.dumps([{"counter-value": "1", "event": "cycles"}], indent=1), "line 3: .* one a line"),
        ("<not counted>,,cycles,0,100.00,,\n", "not counted"),
        ('\n{"counter-value" : "1.000000", "event" : "cycles", "event-run', "line 2: it is not one whole record"),
    ],
)
def test_refusals_name_the_cause(tmp_path, text, cause):
    with pytest.raises(LayoutcError, match=f"perf.txt.*{cause}"):
        read(tmp_path, text)
