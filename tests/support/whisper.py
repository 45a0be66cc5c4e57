"""Writes OpenAI's whisper-tiny in whisper.cpp's own format, with its matrices in Q8_0 or F16."""

import re
import struct

import gguf
import numpy as np

from scripts.make_model import published_json, published_tensors

REPO = "openai/whisper-tiny"
_MAGIC, _FILE_TYPES = 0x67676D6C, {"Q8_0": 2007, "F16": 1}
_NAMES = {  # Hugging Face's, and OpenAI's
    r"^model\.": "",
    "layers": "blocks",
    "self_attn_layer_norm": "attn_ln",
    "encoder_attn_layer_norm": "cross_attn_ln",
    "final_layer_norm": "mlp_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
    "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
}


def _ints(*numbers):
    return struct.pack(f"<{len(numbers)}i", *numbers)


def _vocabulary():
    """Its tokens spell the bytes that cannot be printed with the characters from 256 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted(set(range(256)) - set(printable))
    bytes_of = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
    numbers = published_json(REPO, "vocab.json")
    return [bytes(map(bytes_of.get, token)) for token in sorted(numbers, key=numbers.get) if token != "<|endoftext|>"]


def _tensor(name, values, type):
    for old, new in _NAMES.items():
        name = re.sub(old, new, name)
    values = values[:, None] if re.search(r"conv\d\.bias", name) else values
    is_matrix = values.ndim == 2 and name.endswith(".weight")
    kind = gguf.GGMLQuantizationType[type if is_matrix else "F16" if values.ndim == 3 else "F32"]
    return (
        _ints(values.ndim, len(name), kind, *values.shape[::-1]) + name.encode() + gguf.quantize(values, kind).tobytes()
    )


def write_whisper(path, type):
    config, tokens = published_json(REPO, "config.json"), _vocabulary()
    filters = np.array(published_json(REPO, "preprocessor_config.json")["mel_filters"], np.float32)
    halves = ("max_source_positions", "encoder"), ("max_target_positions", "decoder")
    keys = (key for places, half in halves for key in (places, "d_model", f"{half}_attention_heads", f"{half}_layers"))
    with path.open("wb") as out:
        out.write(
            _ints(_MAGIC, config["vocab_size"], *map(config.get, keys), config["num_mel_bins"], _FILE_TYPES[type])
        )
        out.write(_ints(*filters.shape) + filters.tobytes() + _ints(len(tokens)))
        out.writelines(_ints(len(token)) + token for token in tokens)
        out.writelines(_tensor(name, values, type) for name, values in published_tensors(REPO))
    return path
