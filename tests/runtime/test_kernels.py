"""The Python API, through cffi."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from layoutc.compiler import generate, reference
from layoutc.compiler.language import parse
from layoutc.errors import LayoutcError
from layoutc.runtime import LayoutWarning, load
from layoutc.runtime.building import kernel_text
from layoutc.runtime.check import check_kernels
from layoutc.runtime.hardware.cpu import host_architecture, host_target
from layoutc.runtime.kernels import Kernels, Repacker, build, repacker
from layoutc.runtime.schedules import schedule_for
from layoutc.runtime.toolchain import Compiler, find_compiler
from tests.support.harness import arm_python, compile_c, compiler_named
from tests.support.kernel_checks import Case, layout_named


@pytest.fixture(scope="module")
def kernels():
    with warnings.catch_warnings(action="ignore", category=LayoutWarning):
        return load("q4k_x4.layout")


@pytest.fixture(scope="module")
def case(kernels):
    return Case(kernels.layout, 8, 512, 6)


def test_the_promised_calls(kernels, case):
    packed = kernels.pack(case.blocks)
    y = kernels.matmul(packed, case.x)
    assert (kernels.target, y.dtype, y.shape) == (host_target(), np.float32, (6, 8))
    case.expect(y, "matmul")
    assert (kernels.unpack(packed) == case.blocks).all()


def test_other_shapes(kernels, case):
    case.expect(kernels.matmul(case.packed, case.x[0])[None], "one vector")
    case.expect(kernels.matmul(case.packed, case.x.reshape(2, 3, -1)).reshape(6, 8), "batches")
    assert kernels.matmul(case.packed, case.x[:0]).shape == (0, 8)
    assert kernels.matmul(case.packed[:0], case.x).shape == (6, 0)
    assert (kernels.pack(case.blocks.reshape(2, 4, -1)) == case.packed.reshape(2, 4, -1)).all()


def test_inputs_may_be_strided_unaligned_or_read_only(kernels, case):
    unaligned = np.frombuffer(b"\0" + case.x.tobytes(), np.float32, offset=1).reshape(case.x.shape)
    for x in (np.asfortranarray(case.x), unaligned):
        case.expect(kernels.matmul(np.asfortranarray(case.packed), x), "matmul")
    assert (kernels.pack(np.repeat(case.blocks, 2, axis=0)[::2]) == case.packed).all()


def test_out(kernels, case):
    packed, y = np.empty_like(case.blocks), np.empty((6, 8), np.float32)
    assert kernels.pack(case.blocks, out=packed) is packed and kernels.matmul(packed, case.x, out=y) is y
    case.expect(y, "matmul")


def test_look_ups(kernels, case):
    weights = reference.dequantize(kernels.layout, case.blocks)
    np.testing.assert_allclose(kernels.dequantize(case.packed), weights, atol=1e-5)
    np.testing.assert_allclose(kernels.dequantize(case.packed, [7, 2, 7]), weights[[7, 2, 7]], atol=1e-5)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda k, w, x: k.pack(w.astype(np.int32)), "uint8"),
        (lambda k, w, x: k.pack(w[0]), "rows, bytes"),
        (lambda k, w, x: k.pack(w[:7]), "7 rows"),
        (lambda k, w, x: k.pack(w.reshape(4, 2, -1)), "2 rows"),
        (lambda k, w, x: k.unpack(w[:, 1:]), "287 bytes"),
        (lambda k, w, x: k.pack(w, out=w), "overlap"),
        (lambda k, w, x: k.pack(w, out=w[:4].copy()), "out must"),
        (lambda k, w, x: k.pack(w, out=np.asfortranarray(w)), "out must"),
        (lambda k, w, x: k.pack(w, out=np.frombuffer(w.tobytes(), np.uint8).reshape(w.shape)), "writable"),
        (lambda k, w, x: k.matmul(w, x[:, :256]), "512"),
        (lambda k, w, x: k.matmul(w, x.astype(np.float64)), "float32"),
        (lambda k, w, x: k.matmul(w.reshape(2, 4, -1), x), "one matrix"),
        (lambda k, w, x: k.dequantize(w, [8]), "0 to 7"),
        (lambda k, w, x: k.dequantize(w, -1), "0 to 7"),
    ],
)
def test_bad_arrays_never_reach_c(kernels, case, call, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        call(kernels, case.packed, case.x)
    assert isinstance(caught.value, LayoutcError)


def test_threads_share_kernels(kernels, case):
    with ThreadPoolExecutor(4) as pool:
        for y in pool.map(lambda call: kernels.matmul(case.packed, case.x[: 1 + call % 6]), range(200)):
            case.expect(y, "matmul")


def test_a_target_that_this_cpu_cannot_run_is_refused():
    with pytest.raises(LayoutcError, match=r"cannot run.*Choose from.*portable"):
        load("q4k_x4.layout", target="neon" if host_architecture() == "x86_64" else "avx2")
    with pytest.raises(LayoutcError, match="no target"):
        load("q4k_x4.layout", target="sve")


def test_a_named_layout_warns_whether_or_not_it_was_cached(tmp_path):
    path = tmp_path / "two.layout"
    path.write_text("layout a = interleave Q8_0 rows 4 chunk 4; layout b of Q8_0 rows 4 { d: [r] d; qs: [k r] q; }")
    for _ in range(2):
        with pytest.warns(LayoutWarning, match="b on"):
            assert load(path, name="b").layout.name == "b"


def test_a_hit_generates_and_compiles_nothing(kernels, monkeypatch):
    monkeypatch.delattr(generate, "generate")
    monkeypatch.delattr(Compiler, "run")
    assert build(kernels.layout).path == kernels.path


def test_each_part_of_the_key_gives_another_library(monkeypatch):
    def path(name="a", chunk=4, schedule=None):
        (layout,) = parse(f"layout {name} = interleave Q8_0 rows 2 chunk {chunk};", "a.layout")
        return build(layout, "portable", schedule and replace(schedule_for(layout, "portable"), **schedule)).path

    paths = [path(), path(name="b"), path(chunk=8), path(schedule={"prefetch": 64})]
    monkeypatch.setenv("CC", f"{compiler_named('host')} -g0")
    assert len({*paths, path()}) == 5


@pytest.mark.parametrize("compiled", [True, False])
def test_repacking_needs_no_compiler(case, monkeypatch, compiled):
    if not compiled:
        monkeypatch.setenv("CC", "false")
    mover, out = repacker(case.layout), np.empty_like(case.blocks)
    assert (type(mover) is not Repacker) == compiled
    assert (mover.pack(case.blocks) == case.packed).all()
    assert mover.unpack(case.packed, out) is out and (out == case.blocks).all()


@pytest.mark.parametrize(
    ("right", "wrong", "what"),
    [
        ("{ pack(dst", "{ unpack(dst", "pack"),
        ("(int)(row % 4)", "0", "look-up"),
        ("product = total0 *", "product = 1.001 * total0 *", "matmul"),
    ],
)
def test_the_check_finds_a_wrong_kernel(right, wrong, what):
    layout = layout_named("Q4_0:4:4", "portable")
    source = kernel_text(layout, "portable").source
    assert right in source
    library = compile_c(source.replace(right, wrong), find_compiler(), ["-shared", "-fPIC"], ".so")
    with pytest.raises(LayoutcError, match=f"{what}.* differs from the reference"):
        check_kernels(Kernels(layout, "portable", library))


@pytest.mark.qemu
@pytest.mark.toolchains
def test_cffi_in_an_arm_python():
    """The whole path as on a board: detection, generating, building, loading and calling."""
    script = """
from layoutc.runtime import load
from layoutc.runtime.check import check_kernels
kernels = load("q4k_x4.layout")
check_kernels(kernels)
print(kernels.target)
"""
    assert arm_python("max,sve=off,pauth=off", script).strip() == "neon-i8mm"
