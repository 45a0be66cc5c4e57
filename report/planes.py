"""What a step reads of a head under `run --fast-head`."""

from typing import NamedTuple

from layoutc.compiler.language.builtin import source_layout
from layoutc.compiler.model import Layout
from layoutc.compiler.planes import coarse_layout
from layoutc.compiler.targets import target_named
from layoutc.report.constants import FINISHED_SHARE
from layoutc.report.uses import Kind, Use
from layoutc.report.workload import Workload
from layoutc.runtime.hardware.defaults import FEWEST_HEAD_ROWS, MOST_HEAD_TOKENS, head_formats, head_layout


class HeadReading(NamedTuple):
    coarse: Layout
    high: float  # the share of its bytes in the high plane
    finished: float  # and the share of its rows that are then read whole

    @property
    def share(self) -> float:
        return self.high + self.finished


def head_reading(workload: Workload, kind: Kind, tokens: int, target: str) -> HeadReading | None:
    """None for any other tensor, and where the head stays exact."""
    if kind.use is not Use.HEAD or kind.type not in head_formats() or not (kind.layout and workload.replies):
        return None
    if tokens > MOST_HEAD_TOKENS or workload.groups[kind].outputs < FEWEST_HEAD_ROWS:
        return None
    if not target_named(target).serves_plain or any(tensor.name == "output.bias" for tensor in workload.header.tensors):
        return None
    planes = head_layout(source_layout(kind.type), target)
    return HeadReading(
        coarse_layout(planes), len(planes.planes[0]) / planes.tile_bytes, 1 - (1 - FINISHED_SHARE) ** tokens
    )
