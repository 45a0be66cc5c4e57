"""A program as C, in terms of one macro for each operation that it uses. It needs scalar.HELPERS before it."""

import re
from collections.abc import Iterator

from layoutc.compiler.ir.nodes import (
    Buffer,
    Call,
    Comment,
    Do,
    Function,
    If,
    Let,
    Loop,
    Program,
    Statement,
    Variable,
    type_of,
)
from layoutc.compiler.ir.operations import Operation
from layoutc.compiler.ir.printer import Printer
from layoutc.compiler.ir.types import Type
from layoutc.compiler.targets.target import VectorIsa

_WIDTH = 120
_ALIGN_FRAME = """\
/* Clang aligns a frame only for its variables, and a spilled register that straddles two pages halves the speed. */
#define align_frame() \\
    _Alignas(sizeof(ints)) char anchor; \\
    if (sizeof(ints) > 16) __asm__ volatile("" : "=m"(anchor))
"""


def c_text(program: Program) -> str:
    printer = _CPrinter()
    functions = printer.program(program)
    macros = (_macro(printer.operations[name], program.isa) for name in sorted(printer.operations))
    constants = (
        f"static const _Alignas({min(len(data) & -len(data), 64)}) uint8_t {name}[] = {{{', '.join(map(str, data))}}};"
        for data, name in printer.constants.items()
    )
    return "\n".join([_ALIGN_FRAME, *macros, *constants, "", *map(_wrapped, functions.split("\n"))])


def _wrapped(line: str) -> str:
    lines, indent = [], " " * (len(line) - len(line.lstrip()) + 4)
    while len(line) > _WIDTH and (comma := line.rfind(", ", 0, _WIDTH)) > 0:
        lines.append(line[: comma + 1])
        line = indent + line[comma + 2 :]
    return "\n".join([*lines, line])


def _macro(operation: Operation, isa: VectorIsa) -> str:
    spelling = isa.spellings[operation.name] if operation.name in isa.spellings or not operation.c else operation.c
    body = spelling if operation.result is Type.VOID else f"({spelling})"
    return f"#define v_{operation.name}({', '.join(operation.parameters)}) {body} /* {operation.words} */"


class _CPrinter(Printer):
    def __init__(self) -> None:
        self.operations: dict[str, Operation] = {}
        self.constants: dict[bytes, str] = {}

    def function(self, function: Function) -> Iterator[str]:
        result = Type.VOID if function.result is None else type_of(function.result)
        head = f"static {result.value} {function.name}"
        if function.fills_registers:
            head = f"__attribute__((noinline)) {head}"
        yield f"/* {function.comment} */"
        yield f"{head}({', '.join(map(self.declaration, function.parameters))}) {{"
        if function.fills_registers:
            yield "    align_frame();"
        lines = list(self.block(function.body))
        if function.result is not None:
            lines.append(f"    return {self.expression(function.result)};")
        used = set(re.findall(r"\w+", "\n".join(lines)))
        yield from (f"    (void){each.name};" for each in function.parameters if each.name not in used)
        yield from (*lines, "}")

    def statement(self, statement: Statement) -> Iterator[str]:
        text = self.expression
        match statement:
            case Let(variable, value):
                yield f"{self.declaration(variable)} = {text(value)};"
            case Do(effect):
                yield f"{text(effect)};"
            case Comment(words):
                yield f"/* {words} */"
            case Buffer(variable, size):
                yield f"_Alignas(64) uint8_t {variable.name}[{size}];"
            case Call(function, arguments):
                yield f"{function.name}({self.listed(arguments)});"
            case If(condition, then, otherwise):
                yield from (f"if ({text(condition)}) {{", *self.block(then))
                yield from ("} else {", *self.block(otherwise), "}") if otherwise else "}"
            case Loop(counter, start, stop, step, body, reductions, unroll):
                yield from (f"{self.declaration(each.variable)} = {text(each.initial)};" for each in reductions)
                if unroll is not None:
                    yield f"#pragma GCC unroll {unroll}"
                going = f"{counter.name} {'!=' if step == -1 else '<'} {text(stop)}"
                yield f"for ({self.declaration(counter)} = {text(start)}; {going}; {counter.name} += {text(step)}) {{"
                yield from self.block(body)
                yield from (f"    {each.variable.name} = {text(each.next)};" for each in reductions)
                yield "}"

    def declaration(self, variable: Variable) -> str:
        return f"{variable.type.value} {variable.name}".replace("* ", "*")

    def name(self, operation: Operation) -> str:
        self.operations[operation.name] = operation
        return f"v_{operation.name}"

    def constant(self, value: object) -> str:
        if isinstance(value, bytes):
            return self.constants.setdefault(value, f"constant{len(self.constants)}")
        return f"(float){value!r}" if isinstance(value, float) else str(value)
