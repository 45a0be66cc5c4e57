"""Writes SmolVLM-256M's vision tower as a projector in F16. Its embeddings are as wide as SmolLM2-135M's."""

import gguf
import numpy as np

from scripts.make_model import gguf_name, published_json, published_tensors

REPO = "HuggingFaceTB/SmolVLM-256M-Instruct"


def write_smolvlm(path):
    config, writer = published_json(REPO, "config.json"), gguf.GGUFWriter(path, "clip")
    vision, layers = config["vision_config"], 12  # SigLIP's usual count, which the file leaves out
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_use_gelu(True)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    numbers = {
        **dict.fromkeys(("image_size", "preproc_image_size"), vision["image_size"]),
        "patch_size": vision["patch_size"],
        "embedding_length": vision["hidden_size"],
        "feed_forward_length": 4 * vision["hidden_size"],
        "block_count": layers,
        "attention.head_count": vision["num_attention_heads"],
        "projection_dim": config["text_config"]["hidden_size"],
        "projector.scale_factor": config["scale_factor"],
    }
    for key, value in numbers.items():
        writer.add_uint32(f"clip.vision.{key}", value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, layers)
    for name, values in published_tensors(REPO):
        if "vision_model" in name or "connector" in name:
            is_exact = values.ndim != 2 or "embeddings" in name
            writer.add_tensor(gguf_name(names, name), np.ascontiguousarray(values, "f4" if is_exact else "f2"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
