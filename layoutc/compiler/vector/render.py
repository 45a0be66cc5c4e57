"""Renders IR values as C statements, in terms of one macro for each operation."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby

from layoutc.compiler.targets.target import VectorIsa
from layoutc.compiler.vector.ir import OPERATIONS, Address, Argument, Reads, Value, Variable, inputs


class Renderer:
    """Collects the operations and constants that a file uses, so that it defines no others."""

    def __init__(self, isa: VectorIsa) -> None:
        self.isa = isa
        self._operations: set[str] = set()
        self._constants: dict[bytes, str] = {}
        self._names: dict[Value, str] = {}

    def statements(self, values: Sequence[Value]) -> list[str]:
        """A value gets a line if it has a name or several uses; the others stand where they are used."""
        uses = Counter(argument for value in values for argument in inputs(value))
        last_use = {argument: value for value in values for argument in inputs(value)}
        numbers: Counter[str] = Counter()
        self._names = {}
        lines = []
        for phase, members in groupby(filter(lambda value: _gets_line(value, uses), values), lambda value: value.phase):
            lines.append(f"/* {phase} */")
            results = []
            for value in members:
                kind = OPERATIONS[value.operation].result
                if kind == "void":
                    lines.append(f"{self.expression(value)};")
                    continue
                stem = value.name or ("act" if Reads.TOKENS in value.reads else "weights")
                name = f"{stem}_{numbers[stem]}"
                numbers[stem] += 1
                lines.append(f"const {kind} {name} = {self.expression(value)};")
                self._names[value] = name
                if value.name and last_use.get(value, value).phase != phase:
                    results.append(f"settle({name});")
            lines += [" ".join(results)] if results else []
        return lines

    def expression(self, argument: Argument) -> str:
        match argument:
            case Value() if argument in self._names:
                return self._names[argument]
            case Value(operation="splat", arguments=(int(word),)):
                return self.call("splat", f"{word:#010x}")
            case Value():
                return self.call(argument.operation, *map(self.expression, argument.arguments))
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


def _gets_line(value: Value, uses: Counter[Value]) -> bool:
    return value.operation == "store" or (value.reads != Reads.NOTHING and (bool(value.name) or uses[value] > 1))
