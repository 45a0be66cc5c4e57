"""From an operator's name and a target to a C file."""

from collections.abc import Callable, Iterator
from importlib.resources import files
from string import Template

from layoutc.compiler import scalar
from layoutc.compiler.headers import header_text
from layoutc.compiler.ir.c import c_text
from layoutc.compiler.ir.nodes import Call, Function, If, Loop, Program, Statements
from layoutc.compiler.operators.convolution import convolve
from layoutc.compiler.operators.head import head_functions
from layoutc.compiler.operators.recurrence.nest import delta_net, scan
from layoutc.compiler.operators.rotary import rotate_halves, rotate_neighbours
from layoutc.compiler.operators.rowwise import row_functions
from layoutc.compiler.operators.weighted_sum import weighted_sum
from layoutc.compiler.targets import FLOAT_TARGETS
from layoutc.compiler.targets.target import VectorIsa

# Each gives its entry points, which are the fields of `struct layoutc_NAME` in operators.h.
OPERATORS: dict[str, Callable[[VectorIsa], list[Function]]] = {
    "rowwise": lambda isa: [*row_functions(isa), rotate_halves(isa), rotate_neighbours(isa)],
    "weighted_sum": lambda isa: [weighted_sum(isa)],
    "convolution": lambda isa: [convolve(isa)],
    "delta_net": delta_net,
    "scan": scan,
    "head": head_functions,
}


def operator_program(name: str, target_name: str) -> tuple[Program, list[str]]:
    """With the names of its entry points."""
    isa = FLOAT_TARGETS[target_name].isa
    entries = OPERATORS[name](isa)
    functions = dict.fromkeys(function for entry in entries for function in _with_callees(entry))
    return Program(isa, tuple(functions)), [entry.name for entry in entries]


def _with_callees(function: Function) -> Iterator[Function]:
    yield from _callees(function.body)
    yield function


def _callees(statements: Statements) -> Iterator[Function]:
    for statement in statements:
        match statement:
            case Call(Function() as function):
                yield from _with_callees(function)
            case If(_, then, otherwise):
                yield from _callees(then + otherwise)
            case Loop(body=body):
                yield from _callees(body)


def operator_flags(target_name: str) -> tuple[str, ...]:
    """A square root that set errno would need libm, and a contraction would change how a sum rounds."""
    return *FLOAT_TARGETS[target_name].flags, "-fno-math-errno", "-ffp-contract=off"


def generate_operator(name: str, target_name: str, symbol: str) -> str:
    """The file defines `symbol`, a `struct layoutc_NAME`, and nothing else."""
    program, entries = operator_program(name, target_name)
    return Template(files(__package__).joinpath("source.c").read_text()).substitute(
        name=name,
        target=target_name,
        flags=" ".join(operator_flags(target_name)),
        symbol=symbol,
        pragmas=header_text("pragmas.h"),
        abi=header_text("kernel.h", "operators/operators.h"),
        code="\n".join(["#include <string.h>", program.isa.prelude, scalar.HELPERS, c_text(program)]),
        entries="\n".join(f"    .{entry} = {entry}," for entry in entries),
    )
