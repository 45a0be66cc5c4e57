"""How attention is divided among threads. Results cannot show that, so the driver is made to list its jobs."""

from collections import namedtuple

import numpy as np
import pytest

from layoutc.runtime.hardware.cpu import runnable_float_targets
from tests.support.attention import Attender, causal, make_problem

Job = namedtuple("Job", "kernel_rows rows heads cells")
STEP = "        w->listed = *job;\n    }\n"
REPORT = r'fprintf(stderr, "%ld %ld %ld %ld\n", job->kernel->rows, job->rows, job->heads, w->listing.count); return;'


def jobs_of(threads, **shape):
    def reporting(source):
        return "#include <stdio.h>\n" + source.replace(STEP, STEP + REPORT)

    with Attender("f16", runnable_float_targets()[0], "host", sanitize=["-O0"], edit=reporting) as attender:
        attender(make_problem("f16", np.random.default_rng(0), **shape), threads)
        return [Job(*map(int, line.split())) for line in attender.printed().splitlines()]


def side_by_side(lengths, depths):
    """The mask of sequences that share a cache, each with consecutive tokens in the batch."""
    mask = np.full((sum(lengths), sum(depths)), -np.inf, np.float16)
    for tokens, depth, row, column in zip(lengths, depths, np.cumsum(lengths), np.cumsum(depths), strict=True):
        mask[row - tokens : row, column - depth : column] = causal(tokens, depth)
    return mask


@pytest.mark.parametrize("cells", [256, 512, 1024])
@pytest.mark.parametrize(
    ("sharing", "cache_heads", "threads"), [(16, 1, 16), (71, 1, 16), (6, 2, 12), (128, 1, 64), (4, 1, 4), (4, 8, 8)]
)
def test_a_short_context_with_few_kv_heads_keeps_the_threads_busy(sharing, cache_heads, threads, cells):
    jobs = jobs_of(threads, cells=cells, sharing=sharing, cache_heads=cache_heads)
    assert max(job.rows * job.heads * job.cells for job in jobs) < 2 * sharing * cache_heads * cells / threads


def test_decode_reads_each_cell_once():
    assert sum(job.heads * job.cells for job in jobs_of(16, cells=4096, sharing=8, cache_heads=2)) == 2 * 4096


@pytest.mark.parametrize("lengths", [(4, 5, 3, 4), (9, 1, 1, 1), (1, 1, 1, 1), (1, 100, 1, 30)])
def test_no_sequence_is_shown_the_cells_of_another(lengths):
    mask = side_by_side(lengths, [1000] * 4)
    jobs = jobs_of(4, tokens=sum(lengths), cells=4000, sharing=4, cache_heads=2, mask=mask)
    assert sum(job.rows * job.heads * job.cells for job in jobs) <= 1.05 * 8 * (mask == 0).sum()


def test_a_new_prompt_beside_deep_conversations_gets_the_prefill_kernel():
    mask = side_by_side((1, 1, 510), (8192, 8192, 510))
    jobs = jobs_of(4, tokens=512, cells=mask.shape[1], sharing=4, cache_heads=1, mask=mask)
    assert sum(job.rows for job in jobs if job.kernel_rows > 4) == 4 * 510
