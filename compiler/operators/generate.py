"""From an operator's name and a target to a C file."""

from importlib.resources import files
from string import Template

from layoutc.compiler import scalar
from layoutc.compiler.headers import header_text
from layoutc.compiler.ir.c import c_text
from layoutc.compiler.ir.nodes import Program
from layoutc.compiler.operators.rms_norm import rms_norm
from layoutc.compiler.operators.weighted_sum import weighted_sum
from layoutc.compiler.targets import FLOAT_TARGETS

OPERATORS = {generator.__name__: generator for generator in (rms_norm, weighted_sum)}


def operator_program(name: str, target_name: str) -> Program:
    isa = FLOAT_TARGETS[target_name].isa
    return Program(isa, (OPERATORS[name](isa),))


def operator_flags(target_name: str) -> tuple[str, ...]:
    """A square root that set errno would need libm, and a contraction would change how a sum rounds."""
    return *FLOAT_TARGETS[target_name].flags, "-fno-math-errno", "-ffp-contract=off"


def generate_operator(name: str, target_name: str, symbol: str) -> str:
    """The file defines `symbol`, a `struct layoutc_operator`, and nothing else."""
    program = operator_program(name, target_name)
    return Template(files(__package__).joinpath("source.c").read_text()).substitute(
        name=name,
        target=target_name,
        flags=" ".join(operator_flags(target_name)),
        symbol=symbol,
        pragmas=header_text("pragmas.h"),
        abi=header_text("kernel.h", "operators/operators.h"),
        code="\n".join(["#include <string.h>", program.isa.prelude, scalar.HELPERS, c_text(program)]),
    )
