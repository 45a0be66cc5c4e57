"""Renders IR values as C statements, in terms of one macro for each operation."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from layoutc.compiler.targets.target import VectorIsa
from layoutc.compiler.vector.ir import OPERATIONS, Address, Argument, Reads, Value, Variable, inputs
from layoutc.compiler.vector.roll import Loop, Phase, phases_of, roll


class Renderer:
    """Collects the operations and constants that a file uses, so that it defines no others."""

    def __init__(self, isa: VectorIsa) -> None:
        self.isa = isa
        self._operations: set[str] = set()
        self._constants: dict[bytes, str] = {}
        self._names: dict[Value, str] = {}
        self._numbers: Counter[str] = Counter()
        self._users: dict[Value, list[Value]] = {}
        self._strides: Mapping[Address, int] = {}

    def statements(self, values: Sequence[Value], rolled: bool = False) -> list[str]:
        self._names, self._numbers = {}, Counter()
        self._users = defaultdict(list)
        for value in values:
            for argument in inputs(value):
                self._users[argument].append(value)
        phases = phases_of(values)
        parts = roll(phases) if rolled else phases
        return [line for part in parts for line in (self._loop(part) if isinstance(part, Loop) else self._phase(part))]

    def _phase(self, phase: Phase) -> list[str]:
        """A value gets a line if it has a name or several uses; the others stand where they are used."""
        lines, results = [], []
        for value in phase:
            users = self._users[value]
            if value.operation == "store":
                lines.append(f"{self.expression(value)};")
            elif value.reads != Reads.NOTHING and (value.name or len(users) > 1):
                lines.append(f"const {self._declaration(value, value)}")
                one_register = OPERATIONS[value.operation].result != "narrow"  # that may be a pair
                if value.name and one_register and users and users[-1].phase != value.phase:
                    results.append(f"settle({self._names[value]});")
        return [f"/* {phase[0].phase} */", *lines, *[" ".join(results)] * bool(results)] if lines else []

    def _loop(self, loop: Loop) -> list[str]:
        variables = [self._declaration(each.final, each.initial) for each in loop.carried]
        outside = dict(self._names)
        self._names |= {each.initial: outside[each.final] for each in loop.carried}
        self._strides = loop.strides
        body = self._phase(loop.body)
        body += [f"{outside[each.final]} = {self.expression(each.next)};" for each in loop.carried]
        self._names, self._strides = outside, {}
        head = ["#pragma GCC unroll 1", f"for (int64_t turn = 0; turn < {loop.turns}; turn++) {{"]
        return [*variables, *head, *(f"    {line}" for line in body), "}"]

    def _declaration(self, value: Value, initial: Value) -> str:
        stem = value.name or ("act" if Reads.TOKENS in value.reads else "weights")
        name = f"{stem}_{self._numbers[stem]}"
        text = f"{OPERATIONS[value.operation].result} {name} = {self.expression(initial)};"
        self._numbers[stem] += 1
        self._names[value] = name
        return text

    def expression(self, argument: Argument) -> str:
        match argument:
            case Value() if argument in self._names:
                return self._names[argument]
            case Value(operation="splat", arguments=(int(word),)):
                return self.call("splat", f"{word:#010x}")
            case Value():
                return self.call(argument.operation, *map(self.expression, argument.arguments))
            case Address() if argument in self._strides:
                return f"{argument.pointer} + {argument.offset} + turn * {self._strides[argument]}"
            case Address():
                return f"{argument.pointer} + {argument.offset}"
            case Variable():
                return argument.name
            case bytes():
                return self._constants.setdefault(argument, f"constant{len(self._constants)}")
            case float():
                return f"(float){argument!r}"
            case _:
                return str(argument)

    def call(self, operation: str, *arguments: str) -> str:
        self._operations.add(operation)
        return f"v_{operation}({', '.join(arguments)})"

    def definitions(self) -> Iterable[str]:
        for name, operation in OPERATIONS.items():
            if name in self._operations:
                yield f"#define v_{name}({operation.parameters}) ({self.isa.spellings[name]}) /* {operation.meaning} */"
        for data, name in self._constants.items():
            yield f"static const _Alignas({len(data)}) uint8_t {name}[] = {{{', '.join(map(str, data))}}};"
