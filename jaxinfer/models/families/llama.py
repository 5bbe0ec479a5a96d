"""Llama 2 to 3.3, SmolLM2 and Mistral, which GGUF files all call `llama`."""

from jaxinfer.models.spec import LLAMA_BIASES, Family

LLAMA = Family(
    architecture="llama",
    model_types=("llama", "mistral"),
    interleaved_in_gguf=True,
    biases_by_flag=LLAMA_BIASES,
)
