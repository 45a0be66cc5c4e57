"""The IR's types, each with its spelling in C."""

from enum import Enum


class Type(Enum):
    VOID = "void"
    FLAG = "int"
    INDEX = "int64_t"
    SIZE = "size_t"
    FLOAT = "float"
    DOUBLE = "double"

    INTS = "ints"  # a register of bytes or integers; lanes have 32 bits unless an operation's name ends in 8 or 16
    FLOATS = "floats"
    NARROW = "narrow"  # two 16-bit sums for each 32-bit lane, in one register or in two
    BYTES16 = "bytes16"

    # Kernels address bytes. The other pointers are only what entry points are given.
    INPUT = "const uint8_t *"
    OUTPUT = "uint8_t *"
    SOLE_OUTPUT = "uint8_t *restrict"
    FLOAT_INPUT = "const float *"
    FLOAT_OUTPUT = "float *"
    INDICES = "const int64_t *"
    ANY_INPUT = "const void *"
    ANY_OUTPUT = "void *"

    # Only parameters of operations have these.
    IMMEDIATE = "an integer that is known when the kernel is generated"
    REGISTER = "ints or floats"

    def accepts(self, given: "Type") -> bool:
        return given is self or given in _ALSO_ACCEPTED.get(self, ())


_WRITABLE = {Type.OUTPUT, Type.SOLE_OUTPUT, Type.FLOAT_OUTPUT, Type.ANY_OUTPUT}
_ALSO_ACCEPTED = {
    Type.INDEX: {Type.IMMEDIATE},
    Type.REGISTER: {Type.INTS, Type.FLOATS},
    Type.INPUT: {Type.OUTPUT, Type.SOLE_OUTPUT},
    Type.OUTPUT: {Type.SOLE_OUTPUT},
    Type.SOLE_OUTPUT: {Type.OUTPUT},
    Type.ANY_OUTPUT: _WRITABLE,
    Type.ANY_INPUT: {Type.INPUT, Type.FLOAT_INPUT, *_WRITABLE},
}
