"""Runs a program for any target on any host, through each operation's meaning. It is slow, and checks every access."""

from typing import Any

import numpy as np

from layoutc.compiler.ir.memory import Pointer
from layoutc.compiler.ir.nodes import (
    Address,
    Buffer,
    Call,
    Do,
    Expression,
    External,
    Function,
    If,
    Let,
    Loop,
    Program,
    Statements,
    Value,
    Variable,
)


def run(program: Program, function: str, *arguments: object) -> Any:
    """Arrays stand for pointers to them, and None for a null pointer."""
    pointers = (Pointer.to(each) if isinstance(each, np.ndarray) else each for each in arguments)
    with np.errstate(all="ignore"):  # integers wrap and floats overflow, as in the CPU
        return _Frame(program.isa.vector_bytes, program[function], *pointers).run()


class _Frame:
    def __init__(self, vector_bytes: int, function: Function, *arguments: object) -> None:
        self._vector_bytes, self._function = vector_bytes, function
        self._variables = {each.name: value for each, value in zip(function.parameters, arguments, strict=True)}

    def run(self) -> Any:
        self._block(self._function.body)
        return None if self._function.result is None else self._value(self._function.result)

    def _block(self, statements: Statements) -> None:
        for statement in statements:
            match statement:
                case Let(variable, value):
                    self._variables[variable.name] = self._value(value)
                case Do(effect):
                    self._value(effect)
                case Buffer(variable, size):
                    self._variables[variable.name] = Pointer(np.full(size, 0xFF, np.uint8))  # NaN, if read unwritten
                case Call(External() as external, arguments):
                    external.meaning(*map(self._value, arguments))
                case Call(Function() as function, arguments):
                    _Frame(self._vector_bytes, function, *map(self._value, arguments)).run()
                case If(condition, then, otherwise):
                    self._block(then if self._value(condition) else otherwise)
                case Loop():
                    self._loop(statement)

    def _loop(self, loop: Loop) -> None:
        for each in loop.reductions:
            self._variables[each.variable.name] = self._value(each.initial)
        start, stop, step = map(self._value, (loop.start, loop.stop, loop.step))
        for counter in range(start, stop, step) if start != stop else ():
            self._variables[loop.counter.name] = counter
            self._block(loop.body)
            for each in loop.reductions:
                self._variables[each.variable.name] = self._value(each.next)

    def _value(self, expression: Expression) -> Any:
        match expression:
            case Variable(name):
                return self._variables[name]
            case Value(operation, arguments):
                return operation.meaning(self._vector_bytes, *map(self._value, arguments))
            case Address(base, offset):
                return self._value(base) + self._value(offset)
            case bytes():
                return Pointer(np.frombuffer(expression, np.uint8))
            case float():
                return np.float32(expression)
            case _:
                return expression
