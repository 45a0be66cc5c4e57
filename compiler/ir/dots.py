"""What a dot instruction computes, as numpy. All of it follows from the digits and element types of its record."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutc.compiler.ir.memory import Bytes
from layoutc.compiler.ir.types import Type
from layoutc.compiler.targets.element_types import ElementType
from layoutc.compiler.targets.target import Dot

_NUMPY_KINDS = {"signed": "i", "unsigned": "u", "float": "f"}


def operand_register(element: ElementType) -> Type:
    """Floats of 16 bits travel as plain bits, like integers."""
    return Type.FLOATS if element is ElementType.F32 else Type.INTS


def sum_register(element: ElementType) -> Type:
    return Type.NARROW if element is ElementType.I16 else operand_register(element)


def add_products(dot: Dot, sums: NDArray[Any] | None, w: NDArray[Any], x: NDArray[Any], n: int = 0) -> NDArray[Any]:
    """Integer sums wrap. Float sums are rounded once, where a CPU may round after each product."""
    total = _products(dot, _numbers(w, dot.weight_type), _numbers(x, dot.activation_type), n)
    if sums is not None:
        total = total + _numbers(sums, dot.sum_type)
    result = total.astype(_dtype(dot.sum_type))
    return result if sum_register(dot.sum_type) is Type.FLOATS else result.view(np.uint8)


def bfloats(numbers: NDArray[np.float32]) -> NDArray[np.uint16]:
    """The bits of the nearest bf16, or of the even one."""
    bits = numbers.view("u4")
    rounded = np.where(np.isnan(numbers), bits | 1 << 22, bits + (0x7FFF + (bits >> 16 & 1)))
    upper: NDArray[np.uint16] = (rounded >> 16).astype("u2")
    return upper


def _dtype(element: ElementType) -> str:
    return f"{_NUMPY_KINDS[element.kind]}{element.bits // 8}"


def _numbers(register: Bytes, element: ElementType) -> NDArray[Any]:
    """In a type that holds their products exactly."""
    if element is ElementType.BF16:
        bits: NDArray[np.uint32] = register.view("u2").astype("u4") << 16
        return bits.view("f4").astype("f8")
    return register.view(_dtype(element)).astype("f8" if element.is_float else "i8")


def _products(dot: Dot, w: NDArray[Any], x: NDArray[Any], n: int) -> NDArray[Any]:
    """An einsum in which each digit is an axis of two, after one axis for the 128-bit lanes."""
    every = sorted({*dot.weights.split(), *dot.activations.split()})

    def axes(digits: str) -> list[Any]:
        return [..., *(every.index(digit) for digit in reversed(digits.split()))]

    def operand(values: NDArray[Any], digits: str) -> tuple[NDArray[Any], list[Any]]:
        return values.reshape(-1, *[2] * len(digits.split())), axes(digits)

    activations, its_axes = operand(x, dot.activations)
    for place, digit in enumerate(digit for digit in dot.activations.split() if digit.startswith("n")):
        axis = its_axes.index(every.index(digit))
        activations = activations.take(n >> place & 1, axis)  # the immediate picks, where other digits pair or sum
        del its_axes[axis]
    products: NDArray[Any] = np.einsum(*operand(w, dot.weights), activations, its_axes, axes(dot.sums))
    return products.ravel()
