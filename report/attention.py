"""What attention costs, in layoutc's kernels and on each of llama.cpp's three paths."""

from typing import Literal

from layoutc.errors import LayoutcError, printable
from layoutc.report import constants
from layoutc.report.caches import Cache
from layoutc.report.machine import Machine
from layoutc.report.scenario import Scenario, Step
from layoutc.report.workload import Workload

Path = Literal["ours", "flash", "matmuls"]  # the last is -fa off
_TILED_FROM = 64  # tokens of a sequence
_SHORTEST_HEAD = 32  # that our kernels take


def attention_cycles(cache: Cache, step: Step, path: Path, machine: Machine, scenario: Scenario) -> float:
    """For one cell, and all the tokens of the step."""
    work = step.tokens * cache.multiply_adds
    key, value = scenario.cache_types
    if path == "matmuls" or cache.index:
        return work * constants.UNFUSED_ATTENTION_CYCLES
    if path == "ours" and cache.key >= _SHORTEST_HEAD:
        dots = key.is_quantized and machine.has_byte_dots
        decoding = step.sequences * cache.heads * (cache.key + cache.value) * constants.OUR_CELL_CYCLES
        return decoding + work * (constants.OUR_DOT_ATTENTION_CYCLES if dots else constants.OUR_ATTENTION_CYCLES)
    if step.tokens >= _TILED_FROM * step.sequences and key == value and key.name in ("F16", "F32"):
        return work * (constants.SVE_ATTENTION_CYCLES if machine.device.sve else constants.TILED_ATTENTION_CYCLES)
    return work * (constants.ARM_ATTENTION_CYCLES if machine.core.modelled else constants.X86_ATTENTION_CYCLES)


def require_usable_cache(workload: Workload, scenario: Scenario) -> None:
    """As llama.cpp does."""
    refuses = f"{printable(workload.header.name)}: llama.cpp refuses a KV cache of {scenario.kv_type} for it, since"
    key, value = scenario.cache_types
    for cache in (cache for cache in workload.memory.caches if cache.heads):
        if key != value and not (cache.value or cache.index):
            raise LayoutcError(f"{refuses} its keys serve as its values. Give --kv-type one type.")
        for length, kind in ((cache.key, key), (cache.value, value)):
            if length % kind.block_size:
                raise LayoutcError(f"{refuses} heads of {length} are no multiple of {kind.block_size}. Use f16.")
