"""The shapes of the random models."""

from dataclasses import replace

from build_random_model import MIXED_SHAPES, SHAPES, Shape

_TINY_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True}
REAL_SHAPES = SHAPES | MIXED_SHAPES
ALL_SHAPES = {
    **REAL_SHAPES,
    "tiny": Shape("Tiny", "llama", 1, 256, 256, 2, 512, 512, 1e4, kv_heads=1),  # for the interpreters
    "small": Shape("Small", "llama", 4, 512, 512, 16, 512, 16384, 1e4),  # its cache outweighs all else
    "experts": replace(MIXED_SHAPES["qwen36-35b"], layers=4, vocab_size=4096),  # a tenth of it, 2 GB
    "tiny-experts": Shape("Tiny", "qwen3_moe", 1, 256, 256, 2, 512, 512, 1e4, kv_heads=1, settings=_TINY_EXPERTS),
}
