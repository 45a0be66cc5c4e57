"""Holds a program to the IR's rules: types agree, names are in scope, and the target has every operation."""

from collections.abc import Collection, Sequence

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
    type_of,
)
from layoutc.compiler.ir.operations import operations_of
from layoutc.compiler.ir.types import Type

_Scope = dict[str, Type]


class MalformedProgram(Exception):
    """A bug in the compiler, never in its input."""


def check(program: Program) -> None:
    for number, function in enumerate(program.functions):
        _Checker(program, function, program.functions[:number]).check()


class _Checker:
    def __init__(self, program: Program, function: Function, callable: Collection[Function]) -> None:
        self._operations, self._function, self._callable = operations_of(program.isa), function, callable

    def check(self) -> None:
        scope: _Scope = {}
        for parameter in self._function.parameters:
            self._define(parameter, scope)
        self._block(self._function.body, scope)
        if self._function.result is not None:
            self._type(self._function.result, scope)

    def _block(self, statements: Statements, scope: _Scope) -> None:
        for statement in statements:
            match statement:
                case Let(variable, value):
                    self._expect([variable.type], [value], scope, variable.name)
                    self._define(variable, scope)
                case Do(effect):
                    self._expect([Type.VOID], [effect], scope, "a statement")
                case Buffer(variable):
                    self._define(variable, scope)
                case Call(function, arguments):
                    defined = isinstance(function, External) or function in self._callable
                    self._require(defined, f"{function.name} does not come before it")
                    self._expect([each.type for each in function.parameters], arguments, scope, function.name)
                case If(condition, then, otherwise):
                    self._expect([Type.FLAG], [condition], scope, "a condition")
                    self._block(then, dict(scope))
                    self._block(otherwise, dict(scope))
                case Loop():
                    self._loop(statement, scope)

    def _loop(self, loop: Loop, scope: _Scope) -> None:
        self._expect([Type.INDEX] * 3, [loop.start, loop.stop, loop.step], scope, loop.counter.name)
        if isinstance(loop.step, int):
            self._require(loop.step > 0 or loop.step == -1, f"{loop.counter.name} steps by {loop.step}")
        for each in loop.reductions:
            self._expect([each.variable.type], [each.initial], scope, each.variable.name)
            self._define(each.variable, scope)
        inside = dict(scope)
        self._define(loop.counter, inside)
        self._block(loop.body, inside)
        for each in loop.reductions:
            self._expect([each.variable.type], [each.next], inside, each.variable.name)

    def _type(self, expression: Expression, scope: _Scope) -> Type:
        match expression:
            case Variable(name, type):
                self._require(scope.get(name) is type, f"no {type.name} called {name} is in scope")
            case Address(base, offset):
                self._expect([Type.INPUT, Type.INDEX], [base, offset], scope, "an address")
            case Value(operation, arguments):
                self._require(self._operations.get(operation.name) is operation, f"the target lacks {operation.name}")
                self._expect(list(operation.parameters.values()), arguments, scope, operation.name)
        return type_of(expression)

    def _expect(self, wanted: Sequence[Type], given: Sequence[Expression], scope: _Scope, user: str) -> None:
        found = [self._type(each, scope) for each in given]
        if len(found) != len(wanted) or not all(map(Type.accepts, wanted, found)):
            names = [", ".join(type.name for type in types) for types in (wanted, found)]
            self._require(False, f"{user} takes ({names[0]}), not ({names[1]})")

    def _define(self, variable: Variable, scope: _Scope) -> None:
        self._require(variable.name not in scope, f"{variable.name} is defined twice")
        scope[variable.name] = variable.type

    def _require(self, holds: bool, fault: str) -> None:
        if not holds:
            raise MalformedProgram(f"in {self._function.name}: {fault}")
