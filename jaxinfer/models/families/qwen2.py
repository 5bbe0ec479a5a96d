"""Qwen2 and Qwen2.5: biases on the query, key and value."""

from jaxinfer.models.parts.attention import QKV
from jaxinfer.models.spec import Family

QWEN2 = Family(
    architecture="qwen2",
    model_types=("qwen2",),
    attention={"biases": QKV},
    hf_defaults={"max_position_embeddings": 32768, "use_sliding_window": False, "max_window_layers": 28},
)
