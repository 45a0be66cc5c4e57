"""A tiny llama model with seeded random weights, to try layoutc without a download. It runs, and talks nonsense.

python -m layoutc.rewriter.sample sample.gguf
"""

from pathlib import Path

import click
import gguf
import numpy as np
from gguf import GGMLQuantizationType, TokenType
from numpy.typing import NDArray

_WIDTH, _HEADS, _KV_HEADS = 256, 4, 1
_BYTE_TOKENS = slice(3, 3 + 256)
_WORDS = ("the", "a", "of", "and", "to", "in", "is", "it", "row", "tile", "block", "bit", "byte", "lane")

# Where each block keeps its f16 scales, and values that centre the weights on zero.
_SCALES = {GGMLQuantizationType.Q4_K: (0, (2**-12, 7.5 * 2**-12)), GGMLQuantizationType.Q6_K: (208, (2**-14,))}


def write_sample(path: Path, layers: int = 2) -> None:
    """The mix of a Q4_K_M file: Q4_K, with Q6_K for `attn_v`, `ffn_down` and a tied embedding table."""
    rng = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    _add_shape(writer, layers)
    vocabulary = _add_vocabulary(writer)
    q4, q6 = _SCALES
    table = _random_matrix(rng, q6, vocabulary)
    table[_BYTE_TOKENS, _SCALES[q6][0] :].view(np.float16)[:] /= 16  # so that it seldom says a stray byte
    writer.add_tensor("token_embd.weight", table, raw_dtype=q6)
    writer.add_tensor("output_norm.weight", np.full(_WIDTH, 4, np.float32))
    kv_rows = _WIDTH // _HEADS * _KV_HEADS
    for layer in range(layers):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(_WIDTH, np.float32))
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            kind = q6 if name in ("attn_v", "ffn_down") else q4
            rows = kv_rows if name in ("attn_k", "attn_v") else _WIDTH
            writer.add_tensor(f"blk.{layer}.{name}.weight", _random_matrix(rng, kind, rows), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _random_matrix(rng: np.random.Generator, kind: GGMLQuantizationType, rows: int) -> NDArray[np.uint8]:
    """One block a row."""
    blocks = rng.integers(0, 256, (rows, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    offset, scales = _SCALES[kind]
    blocks[:, offset : offset + 2 * len(scales)] = np.array(scales, np.float16).view(np.uint8)
    return blocks


def _add_shape(writer: gguf.GGUFWriter, layers: int) -> None:
    writer.add_name("layoutc sample")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_context_length(2048)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(layers)
    writer.add_head_count(_HEADS)
    writer.add_head_count_kv(_KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)


def _add_vocabulary(writer: gguf.GGUFWriter) -> int:
    tokens = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    tokens |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    pieces = ["▁", *map(chr, range(ord("!"), ord("~") + 1)), *(f"▁{word}" for word in _WORDS)]
    tokens |= dict.fromkeys(pieces, TokenType.NORMAL)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * len(tokens))
    return len(tokens)


@click.command(help=__doc__)
@click.argument("path", type=click.Path(dir_okay=False, path_type=Path))
def _main(path: Path) -> None:
    try:
        path.touch(exist_ok=False)
    except OSError as error:
        raise click.FileError(str(path), error.strerror) from error
    write_sample(path)
    click.echo(path)


if __name__ == "__main__":
    _main()
