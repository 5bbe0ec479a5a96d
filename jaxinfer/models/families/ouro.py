"""Ouro: looped like Nanbeige, with a norm on each sublayer's output as well."""

from dataclasses import replace

from jaxinfer.config import ModelConfig
from jaxinfer.models.families.qwen2 import QWEN2
from jaxinfer.models.settings import Settings
from jaxinfer.models.spec import MAX_LOOPS, Family, loops_from_gguf, loops_to_gguf


def _from_hf(config: ModelConfig, settings: Settings) -> ModelConfig:
    passes = settings.integer("total_ut_steps", 4, maximum=MAX_LOOPS)
    settings.require("early_exit_threshold", 1.0)  # the last pass always feeds the head, so the gate is unused
    settings.require("early_exit_step", passes - 1)
    return replace(config, num_loops=passes)


OURO = Family(
    architecture="ouro",
    model_types=("ouro",),
    runs_in_llama_cpp=False,
    attention={"output_norm": True},
    ffn={"output_norm": True},
    unused_tensors=lambda config: r"model\.early_exit_gate\.(weight|bias)",
    hf_defaults=QWEN2.hf_defaults,
    from_hf=_from_hf,
    from_gguf=loops_from_gguf,
    to_gguf=loops_to_gguf,
)
