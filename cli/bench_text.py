"""The text of `layoutc bench`, made from its JSON so that the two cannot disagree."""

from collections.abc import Mapping
from typing import Any

from layoutc.measure.attention import DECODE, MODELLED
from layoutc.measure.bench import PREFILL
from layoutc.measure.cycles_kernel import GEMM
from layoutc.words import plural, table

Json = Mapping[str, Any]


def timed(result: Json) -> str:
    reads, peak = result["read_gb_s"], result["dot_peak_gmac_s"]
    head = ["Layout", "Type"]
    for threads in reads:
        head += [f"gemv, {_threads(threads)}", "of limit"]
    rows = [[*head, "gemm, 1 thread", "of peak"]]
    for kernel in result["kernels"]:
        row = [kernel["layout"], kernel["type"]]
        for threads, rate in kernel["gemv_gb_s"].items():
            row += [_figure(rate, " GB/s"), f"{rate['median'] / reads[threads]:.0%}"]
        gemm = kernel["gemm_gmac_s"]
        rows.append([*row, _figure(gemm, " GMAC/s"), f"{gemm['median'] / peak:.0%}" if peak else "-"])
    return "\n".join(
        [
            f"{result['cpu']}, {result['target']}, {result['compiler']}",
            "Read bandwidth:   " + ", ".join(f"{rate:.1f} GB/s on {_threads(count)}" for count, rate in reads.items()),
            *([f"Dot-product peak: {peak:.1f} GMAC/s (10^9 multiply-adds a second) on 1 thread"] if peak else []),
            "",
            *_table(rows),
            "",
            f"gemv (decode) reads its weights from memory; gemm (prefill) has {PREFILL.tokens} tokens. "
            "Medians, with half the range.",
        ]
    )


def modelled(result: Json) -> str:
    rows = [["Layout", "Type", "gemv cycles", "against llama.cpp", "gemm cycles", "against llama.cpp"]]
    for kernel in result["kernels"]:
        row = [kernel["layout"], kernel["type"]]
        for key in ("gemv_cycles", "gemm_cycles"):
            theirs = kernel[f"llama_cpp_{key}"]
            row += [f"{kernel[key]:,}", f"{theirs / kernel[key]:.2f}x" if theirs else "-"]
        rows.append(row)
    return "\n".join(
        [
            f"{result['core']}, {result['target']}, modelled with {result['modeller']}; {result['compiler']}",
            "",
            *_table(rows),
            "",
            f"For {GEMM.rows} rows, k = {GEMM.k} and 1 or {GEMM.tokens} tokens; the peer is llama.cpp's faster kernel.",
            "The model sees no caches and no memory, which is what limits decode on most machines.",
        ]
    )


def attention(result: Json) -> str:
    if result["modelled"]:
        rows = [["Attention", "Keys/values", "decode cycles", "MACs a cycle", "prefill cycles", "MACs a cycle"]]
        decode, prefill = MODELLED["decode"], MODELLED["prefill"]
        note = f"For {decode.tokens} or {prefill.tokens} tokens and {decode.cells:,} cells of one KV head"
    else:
        rows = [["Attention", "Keys/values", "decode, 1 thread", "of limit", "prefill, 1 thread"]]
        note = f"For {DECODE.cells:,} cells, which decode reads from memory"
    for each in result["attention"]:
        rows.append([each["target"], f"{each['keys']}/{each['values']}"])
        if result["modelled"]:
            for phase, shape in MODELLED.items():
                rows[-1] += [f"{each[f'{phase}_cycles']:,}", f"{shape.multiply_adds / each[f'{phase}_cycles']:.1f}"]
        else:
            share = each["decode_gb_s"]["median"] / result["read_gb_s"]["1"]
            rows[-1] += [
                _figure(each["decode_gb_s"], " GB/s"),
                f"{share:.0%}",
                _figure(each["prefill_gmac_s"], " GMAC/s"),
            ]
    return "\n".join([*_table(rows), "", f"{note}; heads of {DECODE.key_size}, in groups of {DECODE.sharing}."])


def _table(rows: list[list[str]]) -> list[str]:
    return table(rows, "<<".ljust(len(rows[0]), ">"))


def _figure(figure: Json, unit: str = "") -> str:
    return f"{figure['median']:.1f}{unit}" + (f" +-{figure['spread']:.0%}" if figure["spread"] else "")


def _threads(count: int | str) -> str:
    return plural(int(count), "thread")
