"""A program as text for people: `layoutc explain --ir`."""

from collections.abc import Iterable, Iterator

from layoutc.compiler.ir.nodes import (
    Address,
    Buffer,
    Call,
    Comment,
    Do,
    Expression,
    Function,
    If,
    Let,
    Loop,
    Program,
    Statement,
    Statements,
    Value,
    Variable,
)
from layoutc.compiler.ir.operations import OPERATIONS, Operation

_LONGEST_CONSTANT = 64  # bytes that are printed in full
_SUM = OPERATIONS["index_add"].precedence


class Printer:
    """C is printed by a subclass, since expressions read alike in both."""

    def program(self, program: Program) -> str:
        return "\n".join("\n".join(self.function(function)) + "\n" for function in program.functions)

    def function(self, function: Function) -> Iterator[str]:
        yield f"# {function.comment}"
        yield f"function {function.name}({', '.join(map(self.declaration, function.parameters))}):"
        yield from self.block(function.body)
        if function.result is not None:
            yield f"    return {self.expression(function.result)}"

    def block(self, statements: Statements) -> Iterator[str]:
        return (f"    {line}" for statement in statements for line in self.statement(statement))

    def statement(self, statement: Statement) -> Iterator[str]:
        text = self.expression
        match statement:
            case Let(variable, value):
                yield f"{self.declaration(variable)} = {text(value)}"
            case Do(effect):
                yield text(effect)
            case Comment(words):
                yield f"# {words}"
            case Buffer(variable, size):
                yield f"{self.declaration(variable)} = {size} bytes of the stack"
            case Call(function, arguments):
                yield f"call {function.name}({self.listed(arguments)})"
            case If(condition, then, otherwise):
                yield from (f"if {text(condition)}:", *self.block(then))
                yield from ("else:", *self.block(otherwise)) if otherwise else ()
            case Loop(counter, start, stop, step, body, reductions, unroll):
                yield from (
                    f"reduce {self.declaration(each.variable)} from {text(each.initial)}" for each in reductions
                )
                how = "" if step == 1 else f" by {text(step)}"
                if unroll is not None:
                    how += f", {unroll} at a time"
                yield from (f"for {counter.name} from {text(start)} until {text(stop)}{how}:", *self.block(body))
                yield from (f"    next {each.variable.name} = {text(each.next)}" for each in reductions)

    def declaration(self, variable: Variable) -> str:
        return f"{variable.name}: {variable.type.name.lower()}"

    def expression(self, expression: Expression, outer_precedence: int = 0) -> str:
        if isinstance(expression, Variable):
            return expression.name
        if isinstance(expression, Value):
            operation, arguments = expression.operation, expression.arguments
            if operation.precedence:
                return self._infix(str(operation.c), operation.precedence, outer_precedence, *arguments)
            listed = format(arguments[0], "#010x") if operation.name == "splat" else self.listed(arguments)
            return f"{self.name(operation)}({listed})"
        if isinstance(expression, Address):
            if expression.offset == 0:
                return self.expression(expression.base, outer_precedence)
            return self._infix("+", _SUM, outer_precedence, expression.base, expression.offset)
        return self.constant(expression)

    def listed(self, expressions: Iterable[Expression]) -> str:
        return ", ".join(map(self.expression, expressions))

    def name(self, operation: Operation) -> str:
        return operation.name

    def constant(self, value: object) -> str:
        if isinstance(value, bytes) and len(value) > _LONGEST_CONSTANT:
            return f"[{value[:8].hex(' ', 4)} ... {len(value)} bytes]"
        return f"[{value.hex(' ', 4)}]" if isinstance(value, bytes) else repr(value)

    def _infix(self, symbol: str, precedence: int, outer_precedence: int, *sides: Expression) -> str:
        text = f"{self.expression(sides[0], precedence)} {symbol} {self.expression(sides[1], precedence + 1)}"
        return f"({text})" if precedence < outer_precedence else text
