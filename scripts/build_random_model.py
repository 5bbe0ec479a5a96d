"""Writes a Q4_K_M GGUF with a real model's exact shapes and mix of types, but random weights and a made-up vocabulary.

It runs as fast as the real model and says nothing sensible. Its name tells the benchmarks to label their figures.
"""

import argparse
import itertools
import string
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from jaxinfer.tools.bench.rows import RANDOM_WEIGHTS

F32, Q4_K, Q6_K = (gguf.GGMLQuantizationType[name] for name in ("F32", "Q4_K", "Q6_K"))
# With the sub-block scales below, weights have an RMS near 0.02, as trained ones do. It is a normal f16 number.
BLOCK_SCALE = 2.0**-13


@dataclass(frozen=True)
class Shape:
    title: str
    architecture: str
    layers: int
    width: int
    ffn_width: int
    heads: int
    vocab_size: int
    context: int
    rope_base: float
    kv_heads: int = 8
    head_dim: int = 128
    num_loops: int = 1


SHAPES = {
    "nanbeige": Shape("Nanbeige4.2-3B", "nanbeige", 22, 3072, 10752, 48, 166144, 262144, 7e7, num_loops=2),
    "llama3-8b": Shape("Llama-3-8B", "llama", 32, 4096, 14336, 32, 128256, 8192, 5e5),
    "mistral-7b": Shape("Mistral-7B-v0.2", "llama", 32, 4096, 14336, 32, 32000, 32768, 1e6),
}


def mixed_type(layer: int, layers: int) -> gguf.GGMLQuantizationType:
    """Q4_K_M spends more bits on the first and last eighth of the layers and on every third one between."""
    eighth = layers // 8
    return Q4_K if eighth <= layer < 7 * layers // 8 and (layer - eighth + 1) % 3 else Q6_K


def tensor_table(shape: Shape) -> dict[str, tuple[tuple[int, ...], gguf.GGMLQuantizationType]]:
    width, queries, keys = shape.width, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    table = {
        "output": ((shape.vocab_size, width), Q6_K),
        "output_norm": ((width,), F32),
        "token_embd": ((shape.vocab_size, width), Q4_K),
    }
    for layer in range(shape.layers):
        roles = {
            "attn_norm": ((width,), F32),
            "attn_q": ((queries, width), Q4_K),
            "attn_k": ((keys, width), Q4_K),
            "attn_v": ((keys, width), mixed_type(layer, shape.layers)),
            "attn_output": ((width, queries), Q4_K),
            "ffn_norm": ((width,), F32),
            "ffn_gate": ((shape.ffn_width, width), Q4_K),
            "ffn_up": ((shape.ffn_width, width), Q4_K),
            # llama.cpp's quantizer counts every pass's layers for this role only.
            "ffn_down": ((width, shape.ffn_width), mixed_type(layer, shape.layers * shape.num_loops)),
        }
        table |= {f"blk.{layer}.{role}": entry for role, entry in roles.items()}
    return {f"{name}.weight": entry for name, entry in table.items()}


def tensor_bytes(dims: tuple[int, ...], kind: gguf.GGMLQuantizationType) -> int:
    return int(np.prod(gguf.quant_shape_to_byte_shape(dims, kind)))


def random_tensor(dims: tuple[int, ...], kind: gguf.GGMLQuantizationType, rng: np.random.Generator) -> np.ndarray:
    """Packed blocks as uint8 [blocks, bytes], whose values have zero mean; norm weights are ones."""
    if kind == F32:
        return np.ones(dims, np.float32)
    size = tensor_bytes(dims, kind)
    noise = rng.bit_generator.random_raw(-(-size // 8)).view(np.uint8)
    blocks = noise[:size].reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    if kind == Q4_K:  # each sub-block's minimum copies its scale, so codes 0..15 are centred on 7.5
        blocks[:, :4] = np.array([BLOCK_SCALE, 7.5 * BLOCK_SCALE], np.float16).view(np.uint8)
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
    else:
        blocks[:, 192:208].view(np.int8)[:] >>= 3
        blocks[:, 208:] = np.array([BLOCK_SCALE], np.float16).view(np.uint8)
    return blocks


def add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """SentencePiece with byte fallback; the pieces are all short runs of letters, shortest first."""
    fixed = {"<unk>": gguf.TokenType.UNKNOWN, "<s>": gguf.TokenType.CONTROL, "</s>": gguf.TokenType.CONTROL}
    fixed |= {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    fixed["▁"] = gguf.TokenType.NORMAL
    words = (
        space + "".join(letters)
        for length in itertools.count(1)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
        for space in ("", "▁")
    )
    pieces = list(itertools.islice(words, size - len(fixed)))
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*fixed, *pieces])
    writer.add_token_types([*map(int, fixed.values()), *[int(gguf.TokenType.NORMAL)] * len(pieces)])
    writer.add_token_scores([-float(rank) for rank in range(size)])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def build(shape: Shape, path: Path, seed: int = 0) -> None:
    writer = gguf.GGUFWriter(path, shape.architecture)
    writer.add_name(f"{shape.title} shape, {RANDOM_WEIGHTS}")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.ffn_width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_rope_dimension_count(shape.head_dim)
    writer.add_rope_freq_base(shape.rope_base)
    writer.add_layer_norm_rms_eps(1e-5)
    if shape.num_loops > 1:
        writer.add_uint32(f"{shape.architecture}.num_loops", shape.num_loops)
    add_vocabulary(writer, shape.vocab_size)

    table = tensor_table(shape)
    for name, (dims, kind) in table.items():
        writer.add_tensor_info(name, dims, np.dtype(np.float32), tensor_bytes(dims, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(seed)
    for dims, kind in table.values():
        writer.write_tensor_data(random_tensor(dims, kind, rng))
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.output.exists():
        parser.error(f"{args.output} exists; remove it or choose another name")
    build(SHAPES[args.shape], args.output, args.seed)


if __name__ == "__main__":
    main()
