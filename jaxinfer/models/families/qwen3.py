"""Qwen3: an RMS norm over each query and key head."""

from jaxinfer.models.families.qwen2 import QWEN2
from jaxinfer.models.family import ATTENTION_BIASES, QK_NORMS, Family

QWEN3 = Family(
    architecture="qwen3",
    model_types=("qwen3",),
    roles=QK_NORMS,
    roles_by_flag={"attention_bias": ATTENTION_BIASES},
    hf_defaults={**QWEN2.hf_defaults, "head_dim": 128},
)
