"""Every constant of the gain model. None belongs to one model or one run."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

FITTED_FILE = Path(__file__).with_name("fitted.json")

# Attention, in cycles of a core that does 16 f32 multiply-adds a cycle, for each multiply-add.
OUR_ATTENTION_CYCLES = 0.085  # these three fit benchmarks.arm_attention
OUR_DOT_ATTENTION_CYCLES = 0.06  # with quantised keys
OUR_CELL_CYCLES = 0.2  # for each cached element, once a step
ARM_ATTENTION_CYCLES = 0.5  # llama.cpp's flash attention, a token at a time; from benchmarks.arm_attention
X86_ATTENTION_CYCLES = 1.5  # likewise; these three are from benchmarks.attention
TILED_ATTENTION_CYCLES = 0.2
UNFUSED_ATTENTION_CYCLES = 0.4  # -fa off
SVE_ATTENTION_CYCLES = 2.0  # SVE builds multiply tiles without vectors; from llama.cpp's issue 27086

# For each value of a recurrent state and each token, in the same cycles: in a batch, and for one token with any copies
# of the state. They are the means of N1 and N2 in benchmarks.arm_recurrence, but for "other", which is assumed.
PEER_STATE_CYCLES = {"delta net": (0.89, 1.56), "scan": (0.37, 0.6), "scan by row": (9.0, 9.2), "other": (0.5, 0.5)}
OUR_STATE_CYCLES = {"delta net": (0.24, 0.45), "scan": (0.16, 0.33), "scan by row": (2.2, 3.1), "other": (0.5, 0.5)}

FINISHED_SHARE = 0.04  # of a head's rows, for one token under --fast-head. From benchmarks.head, on real models

# A --fast gemm's time, whatever the type, over that of the exact Q4_K one. From benchmarks.fast.
ROUNDED_MODELLED, ROUNDED_TIMED = 0.77, 0.85

# llama.cpp's other work, in the same cycles. From profiles on an Ice Lake Xeon.
ELEMENTWISE_CYCLES = 3.0  # per output of a matmul, and per element of a norm or a bias: one more pass over floats
ROW_CYCLES = 25.0  # its plain kernels, per output: a call, and a sum across lanes
X86_STALL = 1.0  # its x86 kernels do not prefetch, so their reading and arithmetic add up

# Starting llama.cpp with the file in the page cache, measured with SmolLM2-1.7B on a Zen 3 at about 3.5 GHz.
MAP_CYCLES = 0.8  # per byte mapped
REPACK_CYCLES = 6.6  # per byte repacked, on one thread
INTERLEAVE_CYCLES = 4.0  # per byte of a plain file, on all threads; from benchmarks.plain on an Ice Lake Xeon
PROGRAM_BYTES = 65e6  # code, vocabulary and scratch buffers

# A measured host, whose probes lack what the fit to published runs takes in. From runs on an Ice Lake Xeon.
MAPPED_SHARE = 0.9  # of the probed bandwidth that a mapped file's small pages deliver
HOST_BARRIER = 3e-6  # seconds, in place of the fitted `barrier`: threads meet, and their streams start cold

HOST_SPREAD = 1.25  # the range on a measured host, which drifts


@dataclass(frozen=True)
class Fitted:
    """What `python -m benchmarks.forecast --update` finds from published runs."""

    efficiency: float  # real speed of a kernel over its modelled speed
    stall: float  # of the shorter of a core's reading and its arithmetic, the share that the longer does not hide
    barrier: float  # seconds for each tensor of a step, times the root of the thread count, which spans the mesh
    imbalance: float  # the share of a step's arithmetic that each further thread spends waiting for the last one
    knee: (
        float  # how sharply the cores' limit gives way to the bus's: 1 adds their times, and infinity takes the longer
    )
    decode_spread: float  # the range is the forecast divided and multiplied by this
    prefill_spread: float


@functools.cache
def fitted() -> Fitted:
    return Fitted(**json.loads(FITTED_FILE.read_text()))
