"""Llama 2 to 3.3, SmolLM2 and Mistral, which GGUF files all call `llama`."""

from jaxinfer.models.family import ATTENTION_BIASES, FFN_BIASES, Family

LLAMA = Family(
    architecture="llama",
    model_types=("llama", "mistral"),
    interleaved_in_gguf=True,
    roles_by_flag={"attention_bias": ATTENTION_BIASES, "mlp_bias": FFN_BIASES},
)
