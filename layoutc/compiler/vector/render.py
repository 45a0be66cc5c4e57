"""Renders IR values as C statements, in terms of one macro for each operation."""

from collections import Counter
from collections.abc import Iterable, Sequence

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
        numbers: Counter[str] = Counter()
        self._names = {}
        lines, phase = [], ""
        for value in values:
            kind = OPERATIONS[value.operation].result
            if kind != "void" and (value.reads == Reads.NOTHING or not (value.name or uses[value] > 1)):
                continue
            if value.phase != phase:
                phase = value.phase
                lines.append(f"/* {phase} */")
            if kind == "void":
                lines.append(f"{self.expression(value)};")
                continue
            stem = value.name or ("act" if Reads.TOKENS in value.reads else "weights")
            name = f"{stem}_{numbers[stem]}"
            numbers[stem] += 1
            lines.append(f"const {kind} {name} = {self.expression(value)};")
            self._names[value] = name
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
