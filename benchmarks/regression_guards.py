"""Records the Arm kernels' own instruction counts, so that the tests notice a rise. Run it after a deliberate change.

The counts come from the code that they guard: they show that a kernel got no worse, and never that it is good.
"""

import json
from pathlib import Path

from benchmarks.arm import modelled
from benchmarks.timing import main, progress
from layoutc.measure.choices import formats
from layoutc.measure.cycles_kernel import FAMILIES, GEMM, GEMV, QUANTIZE, arm_compiler
from layoutc.runtime.hardware.defaults import default_layout

TABLE = Path(__file__).with_suffix(".json")
# One format of each kind: with mins, with split bits, and with short blocks.
GUARDED = {"neon-i8mm": ("Q4_K", "Q6_K", "Q4_0"), "neon-dotprod": ("Q4_K", "Q6_K", "Q5_0"), "neon": ("Q4_K",)}
CASES = [f"{family} {target} {name}" for family in FAMILIES for target, names in GUARDED.items() for name in names]


def counts(case: str) -> dict[str, int]:
    family, target, name = case.split()
    model = modelled(default_layout(formats()[name], target), target, family)
    works = {"gemv": GEMV, "gemm": GEMM, "quantize": QUANTIZE}
    return {kernel: model.run(work).instructions for kernel, work in works.items()}


def compiler_version(family: str) -> str:
    return arm_compiler(family).run(["-dumpversion"]).strip().partition(".")[0]


def record() -> None:
    table: dict[str, object] = {family: compiler_version(family) for family in FAMILIES}
    for case in CASES:
        table[case] = counts(case)
        progress(f"{case}: {table[case]}")
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(record)
