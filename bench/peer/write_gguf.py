"""Writes a Llama of some shape, with random weights and no vocabulary, for llama.cpp to time.

Usage: write_gguf.py CONFIG.json TYPE OUT.gguf, where TYPE is bf16 or f16.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np


def describe(writer: gguf.GGUFWriter, config: dict[str, int]) -> None:
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")


def shapes(config: dict[str, int]) -> dict[str, tuple[int, ...]]:
    """The output layer is left out, which ties it to the embeddings."""
    width, hidden = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer: dict[str, tuple[int, ...]] = {
        "attn_norm": (width,),
        "attn_q": (width, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, width),
        "ffn_norm": (width,),
        "ffn_gate": (hidden, width),
        "ffn_up": (hidden, width),
        "ffn_down": (width, hidden),
    }
    layers = {f"blk.{i}.{name}": shape for i in range(config["num_hidden_layers"]) for name, shape in layer.items()}
    return {"token_embd": (config["vocab_size"], width), "output_norm": (width,), **layers}


def main(config_path: str, type_name: str, out: str) -> None:
    config = json.loads(Path(config_path).read_text())
    stored = gguf.GGMLQuantizationType[type_name.upper()]
    writer = gguf.GGUFWriter(out, "llama")
    describe(writer, config)
    values = np.random.default_rng(1).normal(0, 0.02, (1, 1 << 20)).astype(np.float32)
    pattern = gguf.quantize(values, stored).view(np.uint16)
    for name, shape in shapes(config).items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            writer.add_tensor(f"{name}.weight", np.resize(pattern, shape).view(np.uint8), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
