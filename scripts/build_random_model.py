"""Writes a Q4_K_M GGUF with a real model's exact shapes and mix of types, but random weights and a made-up vocabulary.

It runs as fast as the real model and says nothing sensible. Its name tells the benchmarks to label their figures.
"""

import argparse
import itertools
import string
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from jaxinfer.loaders.gguf import ROPE_DIVISORS
from jaxinfer.loaders.gguf_writer import add_keys
from jaxinfer.loaders.recipes import RECIPES
from jaxinfer.models.gguf_config import spec_to_gguf
from jaxinfer.models.hf_config import spec_from_hf
from jaxinfer.models.spec import ModelSpec
from jaxinfer.tools.bench.rows import RANDOM_WEIGHTS

F32, F16, Q4_K, Q6_K = (gguf.GGMLQuantizationType[name] for name in ("F32", "F16", "Q4_K", "Q6_K"))
# With the sub-block scales below, weights have an RMS near 0.02, as trained ones do. It is a normal f16 number.
BLOCK_SCALE = 2.0**-13


@dataclass(frozen=True)
class Shape:
    title: str
    model_type: str
    layers: int
    width: int
    ffn_width: int
    heads: int
    vocab_size: int
    context: int
    rope_base: float | None
    kv_heads: int = 8
    head_dim: int = 128
    num_loops: int = 1
    settings: dict[str, Any] = field(default_factory=dict, hash=False)  # further ones, as config.json names them

    def spec(self) -> ModelSpec:
        settings = {
            "model_type": self.model_type,
            "vocab_size": self.vocab_size,
            "hidden_size": self.width,
            "intermediate_size": self.ffn_width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "max_position_embeddings": self.context,
            "rope_theta": self.rope_base,
            "rms_norm_eps": 1e-5,
        }
        spec = spec_from_hf(settings | self.settings, self.title)
        return replace(spec, config=replace(spec.config, num_loops=self.num_loops))


SHAPES = {
    "nanbeige": Shape("Nanbeige4.2-3B", "nanbeige", 22, 3072, 10752, 48, 166144, 262144, 7e7, num_loops=2),
    "llama3-8b": Shape("Llama-3-8B", "llama", 32, 4096, 14336, 32, 128256, 8192, 5e5),
    "mistral-7b": Shape("Mistral-7B-v0.2", "llama", 32, 4096, 14336, 32, 32000, 32768, 1e6),
}
_TIED = {"tie_word_embeddings": True}
_E4B = {"hidden_size_per_layer_input": 256, "num_kv_shared_layers": 18, "final_logit_softcapping": 30.0}
_A3B = {"num_experts": 256, "num_experts_per_tok": 8}
_A3B |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
# Models whose layers differ from one another.
MIXED_SHAPES = {
    "qwen35-4b": Shape("Qwen3.5-4B", "qwen3_5_text", 32, 2560, 9216, 16, 248320, 262144, 1e7, 4, 256, settings=_TIED),
    "qwen35-9b": Shape("Qwen3.5-9B", "qwen3_5_text", 32, 4096, 12288, 16, 248320, 262144, 1e7, 4, 256),
    "gemma4-e4b": Shape("Gemma 4 E4B", "gemma4_text", 42, 2560, 10240, 8, 262144, 131072, None, 2, 256, settings=_E4B),
    "qwen36-35b": Shape("Qwen3.6-35B-A3B", "qwen3_5_moe_text", 40, 2048, 512, 16, 248320, 262144, 1e7, 2, 256, 1, _A3B),
}


def tensor_table(shape: Shape) -> dict[str, tuple[tuple[int, ...], gguf.GGMLQuantizationType]]:
    spec, table = shape.spec(), {}
    for name, dims in spec.shapes().items():
        format = RECIPES["q4_k_m"].format_for(name, dims[1], spec.config, spec.tied).name if len(dims) == 2 else "F32"
        table[name] = dims, gguf.GGMLQuantizationType[format]
    return table


def tensor_bytes(dims: tuple[int, ...], kind: gguf.GGMLQuantizationType) -> int:
    return int(np.prod(gguf.quant_shape_to_byte_shape(dims, kind)))


def random_tensor(dims: tuple[int, ...], kind: gguf.GGMLQuantizationType, rng: np.random.Generator) -> np.ndarray:
    """Packed blocks as uint8 [blocks, bytes], whose values have zero mean; norm weights are ones."""
    if len(dims) == 1:
        return np.ones(dims, np.float32)
    if kind in (F16, F32):
        return (0.02 * rng.standard_normal(dims, np.float32)).astype(np.float16 if kind == F16 else np.float32)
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
    spec = shape.spec()
    keys = spec_to_gguf(spec)
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"))
    writer.add_name(f"{shape.title} shape, {RANDOM_WEIGHTS}")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_keys(writer, keys)
    add_vocabulary(writer, shape.vocab_size)

    table = tensor_table(shape)
    for name, (dims, kind) in table.items():
        name, dims = spec.gguf_name(name), spec.tensors[name].file_shape or dims
        writer.add_tensor_info(name, dims, np.dtype(np.float32), tensor_bytes(dims, kind), raw_dtype=kind)
    if divisors := spec.rope.divisors:
        writer.add_tensor_info(ROPE_DIVISORS, (len(divisors),), np.dtype(np.float32), 4 * len(divisors))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(seed)
    for name, (dims, kind) in table.items():
        values = random_tensor(dims, kind, rng)
        writer.write_tensor_data(-values if name.endswith(".ssm_a.weight") else values)  # a decay is negative
    if spec.rope.divisors:
        writer.write_tensor_data(np.array(spec.rope.divisors, np.float32))
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES | MIXED_SHAPES)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.output.exists():
        parser.error(f"{args.output} exists; remove it or choose another name")
    build((SHAPES | MIXED_SHAPES)[args.shape], args.output, args.seed)


if __name__ == "__main__":
    main()
