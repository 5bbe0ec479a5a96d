"""A looped model small enough to build in memory: three layers that run twice, in Q4_K_M's mix of formats."""

import zlib
from collections.abc import Iterator
from functools import cache

import jax
import numpy as np

from jaxinfer.backends.dispatch import Backend
from jaxinfer.backends.kernel_cases import host_device
from jaxinfer.backends.quantize import quantize
from jaxinfer.loaders.assemble import assemble
from jaxinfer.loaders.checkpoint import TensorInfo
from jaxinfer.loaders.recipes import RECIPES
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.hf_config import spec_from_hf
from jaxinfer.quant.formats import F32
from jaxinfer.tools.doctor.recording import TOKENS, Recording, run_stages

_SETTINGS = {
    "model_type": "nanbeige",
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 3,
    "num_loops": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "attention_bias": True,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
}


class TinyCheckpoint:
    """Implements `Checkpoint` with seeded weights, scaled so that activations stay near 1."""

    def __init__(self) -> None:
        spec, recipe = spec_from_hf(_SETTINGS, "the tiny model"), RECIPES["q4_k_m"]
        self.config = spec.config
        self.tensors = {
            name: TensorInfo(
                recipe.format_for(name, shape[1], spec.config, spec.tied) if len(shape) == 2 else F32, shape
            )
            for name, shape in spec.shapes().items()
        }

    def read(self, name: str) -> Iterator[np.ndarray]:
        info = self.tensors[name]
        values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(info.shape, np.float32)
        if len(info.shape) == 2:
            yield quantize(values * info.shape[1] ** -0.5, info.format)
        else:
            yield (0.2 * values + name.endswith("norm.weight")).view(np.uint8)[None]


def build(backend: Backend, device: jax.Device | None) -> Decoder:
    return assemble(TinyCheckpoint(), backend, device=device, progress=False)


@cache
def reference_recording() -> Recording:
    model = build(Backend("xla"), host_device())
    tokens = np.random.default_rng(0).integers(0, model.config.vocab_size, TOKENS, np.int32)
    return run_stages(model, tokens, decoded=0)  # the reference gives the same bits either way, and compiles slowly
