"""Each target's spelling of each operation does what the operation means."""

import subprocess

import numpy as np
import pytest
from hypothesis import given, settings

from layoutc.compiler import scalar
from layoutc.compiler.ir.body import Body
from layoutc.compiler.ir.c import c_text
from layoutc.compiler.ir.checker import check
from layoutc.compiler.ir.interpreter import run
from layoutc.compiler.ir.nodes import Address, Do, Function, Program, Value, Variable, apply
from layoutc.compiler.ir.operations import OPERATIONS, operations_of
from layoutc.compiler.ir.types import Type
from layoutc.compiler.targets import EXTENSIONS, target_named
from layoutc.compiler.targets.portable import PLAIN_C
from tests.support.harness import Way, compile_c
from tests.support.kernel_checks import VECTOR_TARGETS
from tests.support.strategies import SEEDS

pytestmark = [pytest.mark.qemu, pytest.mark.toolchains]

ISAS = {
    **{name: (name, target_named(name).isa) for name in (*VECTOR_TARGETS, *EXTENSIONS)},
    "portable-attention": ("portable", target_named("portable").float_targets[0].isa),
    "plain-c": ("portable", PLAIN_C),
}
ROOM = 64  # for any argument or result
OUT, IN = Variable("out", Type.OUTPUT), Variable("in", Type.INPUT)
MAIN = """
#include <stdio.h>
int main(void) {{
    static uint8_t in[{inputs}], out[{outputs}];
    if (!fread(in, sizeof in, 1, stdin)) return 1;
    each_operation(out, in);
    return !fwrite(out, sizeof out, 1, stdout);
}}
"""


def any_bytes(rng):
    """With the ends of each range far likelier than chance has them."""
    return np.where(rng.random(ROOM) < 0.3, rng.choice([0, 127, 128, 255], ROOM), rng.integers(0, 256, ROOM)).astype(
        "u1"
    )


def floats(rng):
    return (rng.integers(-400, 400, ROOM // 4) / rng.choice([2, 3, 1000], ROOM // 4)).astype("f4")  # with ties


def magnitudes(rng):
    return np.where(rng.random(ROOM // 4) < 0.05, rng.choice([np.nan, np.inf]), abs(floats(rng))).astype("f4")


def finite_halves(rng):
    return (any_bytes(rng).view("u2") & 0xFBFF).astype("u2")


def whole(dtype):
    """Instructions differ in how they round a sum, so these need no rounding. A bf16 is the upper half of an f32."""

    def make(rng):
        if dtype == "bf16":
            return rng.integers(-99, 99, ROOM // 2).astype("f4").view("u2")[1::2].copy()
        return rng.integers(-99, 99, ROOM // np.dtype(dtype).itemsize).astype(dtype)

    return make


def narrow_weights(rng):
    return any_bytes(rng) & 0x7F  # larger ones could overflow a pair of products


# What an operation asks of its arguments, where it cannot take any bits: by its name, or by that and the parameter's.
CONDITIONS = {
    ("shuffle", "index"): lambda rng: rng.choice([*range(16), 128], ROOM).astype("u1"),
    ("narrow_dot", "w"): narrow_weights,
    ("narrow_dot_add", "w"): narrow_weights,
    **{(name, "sum"): whole("f4") for name in ("bfloat_dot", "bfloat_matrix_dot", "half_dot")},
    **dict.fromkeys(["bfloat_dot", "bfloat_matrix_dot"], whole("bf16")),
    "half_dot": whole("f2"),
    "load_halves": finite_halves,
    "broadcast_half": finite_halves,
    "halves_to_floats": lambda rng: finite_halves(rng).view("u4") & 0xFFFF,
    "max_magnitude": magnitudes,
    "reduce_max_magnitude": magnitudes,
    **dict.fromkeys(["bytes_of_one", "bytes_of_two", "bytes_of_four"], lambda rng: rng.integers(-127, 128, 16, "i4")),
}
# Plain C neither wraps nor rounds more than the quantiser needs.
PLAIN_CONDITIONS = {
    **dict.fromkeys(["add", "multiply_add"], lambda rng: rng.integers(-30_000, 30_000, 16, "i4")),
    "round": lambda rng: floats(rng).clip(-127, 127),
}


def immediates(name):
    if name.startswith(("shift", "insert")):
        return 1, (32 if name.endswith("32") else 16 if name.endswith("16") else 8) - 1
    return {"splat": (0x80FF017F,), "repeat8": (0, 1), "butterfly": (1, 2)}.get(name, (0, 1, 2, 3))


class Trial:
    """One function that applies each spelt operation to inputs of its own, and stores each result."""

    def __init__(self, isa):
        self.conditions = CONDITIONS | PLAIN_CONDITIONS if isa is PLAIN_C else CONDITIONS
        self.operations, self.makers, self.names, self.body = operations_of(isa), [], [], Body()
        for name in sorted(isa.spellings.keys() - {"store", "compiler_barrier"}):  # every result passes through both
            operation = self.operations[name]
            for n in immediates(name) if Type.IMMEDIATE in operation.parameters.values() else [None]:
                arguments = (self.argument(name, *parameter, n) for parameter in operation.parameters.items())
                self.store(name, Value(operation, tuple(arguments)))
        self.program = Program(isa, (Function("each_operation", "", (OUT, IN), self.body.statements),))

    def argument(self, name, parameter, type, immediate):
        if type in (Type.IMMEDIATE, Type.FLOAT):
            return immediate if type is Type.IMMEDIATE else -0.3
        if type is Type.OUTPUT:
            return Address(OUT, ROOM * len(self.names))
        if type is Type.INDEX:  # of a table's entry
            self.makers.append(lambda rng: rng.integers(0, ROOM // 8, ROOM).astype("u1"))
            return apply("read8", Address(IN, ROOM * (len(self.makers) - 1)))
        if type is Type.NARROW:  # its bits are the target's own affair
            return Value(
                self.operations["narrow_dot"],
                tuple(self.argument("narrow_dot", each, Type.INTS, None) for each in "wx"),
            )
        usual = floats if type is Type.FLOATS else any_bytes
        self.makers.append(self.conditions.get((name, parameter)) or self.conditions.get(name, usual))
        place = Address(IN, ROOM * (len(self.makers) - 1))
        loaded = {Type.INPUT: place, Type.INTS: apply("load", place), Type.BYTES16: apply("load16", place)}
        return loaded.get(type) or apply("as_floats", loaded[Type.INTS])

    def store(self, name, value):
        if value.operation.result is Type.VOID:  # it is a store itself
            self.body.add([Do(value)])
            return self.names.append(name)
        as_ints = {Type.FLOATS: "as_ints", Type.NARROW: "widen"}.get(value.operation.result)
        result = self.body.let(f"result{len(self.names)}", apply(as_ints, value) if as_ints else value)
        if result.type is Type.INTS:
            self.body.do("compiler_barrier", result)
        store = {Type.INTS: "store", Type.BYTES16: "store16", Type.FLOAT: "write_float", Type.INDEX: "write32"}
        self.body.do(store[result.type], Address(OUT, ROOM * len(self.names)), result)
        self.names.append(name)

    def wrong_operations(self, way, source, seed):
        main = MAIN.format(inputs=ROOM * len(self.makers), outputs=ROOM * len(self.names))
        flags = ["-std=c11", "-O2", *way.flags]
        program = compile_c(way.source(f"#include <string.h>\n{source}{main}"), way.compiler, flags, ".exe")
        rng, meant = np.random.default_rng(seed), np.zeros((len(self.names), ROOM), np.uint8)
        inputs = np.concatenate([make(rng).view("u1") for make in self.makers])
        run(self.program, "each_operation", meant, inputs)
        output = subprocess.run(
            [*way.emulator, program], input=inputs.tobytes(), capture_output=True, check=True
        ).stdout
        found = np.frombuffer(output, np.uint8).reshape(meant.shape)
        return {name for name, a, b in zip(self.names, meant, found, strict=True) if (a != b).any()}

    @property
    def source(self):
        return "\n".join([self.program.isa.prelude, scalar.HELPERS, c_text(self.program)])


@pytest.mark.parametrize("compiler", ["clang", "gcc"])
@pytest.mark.parametrize(("target", "isa"), ISAS.values(), ids=ISAS)
def test_every_spelling_has_its_operations_meaning(target, isa, compiler):
    trial, way = Trial(isa), Way(target, compiler)
    check(trial.program)
    source = trial.source

    @settings(max_examples=15)
    @given(SEEDS)
    def holds(seed):
        assert trial.wrong_operations(way, source, seed) == set()

    holds()


def test_a_wrong_spelling_is_found():
    trial = Trial(target_named("neon-i8mm").isa)
    swapped = trial.source.replace("vmmlaq_s32(sum, S8(w), S8(x))", "vmmlaq_s32(sum, S8(x), S8(w))")
    assert trial.wrong_operations(Way("neon-i8mm"), swapped, 0) == {"matrix_dot"}


def test_every_operation_has_a_spelling_somewhere():
    assert {name for _, isa in ISAS.values() for name in operations_of(isa)} >= OPERATIONS.keys()
