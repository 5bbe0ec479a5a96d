"""Tiny seeded models as real files, for any test that needs one.

Their tokenizer is byte-level: ids 0-255 are the bytes, then come a few merges and ChatML's control tokens.
"""

import json
import zlib
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from jaxinfer.loaders.gguf_writer import add_keys
from jaxinfer.models.hf_config import spec_from_hf
from jaxinfer.sources.gguf_header import read_header

GOLDEN = Path(__file__).parent / "data" / "golden"

MERGES = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n"), ("Ġ", "a")]
END_OF_TEXT, IM_START, IM_END = 261, 262, 263
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_FAMILY_SETTINGS = {
    "nanbeige": {"num_loops": 2, "head_dim": 32},
    "ouro": {"total_ut_steps": 3, "early_exit_threshold": 1.0},
    "qwen3": {"head_dim": 32},
}


def hf_config(family="llama", **overrides):
    return {
        "model_type": family,
        "vocab_size": 288,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "eos_token_id": IM_END,
        **_FAMILY_SETTINGS.get(family, {}),
        **overrides,
    }


def hf_weights(config, seed=0, dtype=ml_dtypes.bfloat16):
    """Every tensor that the config implies, by its Hugging Face name, scaled so that activations stay near 1."""
    weights = {}
    for name, (hf_name, shape, *_) in spec_from_hf(config, "the test's config").tensors.items():
        values = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(shape, np.float32)
        if name.endswith("norm.weight"):
            values = 1 + 0.2 * values
        else:
            values *= 0.2 if name.endswith(".bias") else shape[-1] ** -0.5
        weights[hf_name] = values.astype(dtype)
    return weights


def write_folder(folder, family="llama", *, seed=0, dtype=ml_dtypes.bfloat16, shards=1, weights=None, **overrides):
    """A Hugging Face folder. `overrides` go into config.json; `weights` replaces the seeded tensors."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = hf_config(family, **overrides)
    weights = hf_weights(config, seed, dtype) if weights is None else weights
    files = {"config.json": config, **_tokenizer_files()}
    if shards == 1:
        save_file(weights, folder / "model.safetensors")
    else:
        homes = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(weights)}
        for shard in set(homes.values()):
            save_file({name: weights[name] for name in weights if homes[name] == shard}, folder / shard)
        files["model.safetensors.index.json"] = {"weight_map": homes}
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents, indent=1))
    return folder


def write_gguf(path, family="llama", *, quantize=None, **options):
    """`write_folder`'s model as a GGUF with its tokenizer. K-quants need widths that are multiples of 256."""
    from jaxinfer.tools.convert import convert

    path = Path(path)
    return convert(write_folder(path.with_suffix(".source"), family, **options), path, quantize=quantize)


def read_rows(checkpoint, name):
    """A checkpoint's whole tensor, uint8 [rows, row bytes]."""
    return np.concatenate([chunk.copy() for chunk in checkpoint.read(name)])


def read_raw_gguf(path):
    """A file's keys, and its tensors as name: (type name, uint8 [..., row bytes]), to edit and write back."""
    header, data = read_header(path), np.fromfile(path, np.uint8)
    return header.metadata, {
        name: (tensor.type.name, data[tensor.offset : tensor.offset + tensor.nbytes].reshape(*tensor.shape[:-1], -1))
        for name, tensor in header.tensors.items()
    }


def write_raw_gguf(path, keys, tensors, **writer_options):
    """Writes what it is given, valid model or not, through the `gguf` package."""
    keys = dict(keys)
    writer = gguf.GGUFWriter(Path(path), keys.pop("general.architecture"), **writer_options)
    add_keys(writer, keys)
    for name, (kind, rows) in tensors.items():
        writer.add_tensor(name, rows, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def _tokenizer_files():
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    stand_ins = iter(range(256, 512))
    pieces = [chr(byte if byte in printable else next(stand_ins)) for byte in range(256)] + list(map("".join, MERGES))
    controls = {END_OF_TEXT: "<|endoftext|>", IM_START: "<|im_start|>", IM_END: "<|im_end|>"}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": text, **flags} for index, text in controls.items()],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {piece: index for index, piece in enumerate(pieces)},
            "merges": [" ".join(pair) for pair in MERGES],
        },
    }
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": {"eos_token": "<|im_end|>", "chat_template": CHATML}}
