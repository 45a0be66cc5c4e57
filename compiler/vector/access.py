"""The choices that concern memory alone. A caller may make them at run time, and none changes a bit of any result."""

import struct
from typing import NamedTuple

from layoutc.compiler.ir.nodes import Address, Value, Variable, apply
from layoutc.compiler.ir.types import Type
from layoutc.compiler.vector.plan import KernelPlan

L2_BLOCK_BYTES = 320 * 1024  # leaves room for weights and results in an L2 cache of 512 KiB
ACCESS = Variable("access", Type.INPUT)


class Access(NamedTuple):
    """kernel.h explains each, in `struct layoutc_access`."""

    streams: int
    prefetch: int
    prefetch_level: int
    panel_bytes: int
    l2_block_bytes: int

    @staticmethod
    def default(plan: KernelPlan) -> "Access":
        schedule, streams = plan.schedule, len(plan.tiles(plan.gemvs[0]))
        return Access(streams, schedule.prefetch, schedule.prefetch_level, schedule.panel_bytes, L2_BLOCK_BYTES)

    def packed(self) -> bytes:
        return struct.pack(f"<{len(self)}q", *self)


def chosen(name: str) -> Value:
    """That field of ACCESS."""
    return apply("read64", Address(ACCESS, 8 * Access._fields.index(name)))
