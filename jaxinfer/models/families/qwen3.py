"""Qwen3: an RMS norm over each query and key head."""

from jaxinfer.models.families.qwen2 import QWEN2
from jaxinfer.models.spec import ATTENTION_BIAS, Family

QWEN3 = Family(
    architecture="qwen3",
    model_types=("qwen3",),
    attention={"qk_norm": True},
    biases_by_flag=ATTENTION_BIAS,
    hf_defaults={**QWEN2.hf_defaults, "head_dim": 128},
)
