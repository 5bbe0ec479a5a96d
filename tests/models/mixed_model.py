"""A tiny looped model whose layers differ in kind, head size, window, RoPE and width, and its maths in NumPy."""

from contextlib import contextmanager
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.layer_spec import COLUMNS, LayerSpec, Part, RowGeometry, matrix, norm
from jaxinfer.loaders.open import open_checkpoint
from jaxinfer.models import registry
from jaxinfer.models.executor import Rotation
from jaxinfer.models.parts.attention import Attention
from jaxinfer.models.parts.dense import Dense
from jaxinfer.models.spec import Family
from tests.tiny_models import hf_config, hf_weights, write_folder

# By letter: heads, KV heads, head size, RoPE's theta, window and feed-forward width. "S" is a `Shift`.
KINDS = {"A": (4, 2, 16, 1e4, 20, 128), "B": (2, 2, 32, 1e6, None, 96), "C": (4, 2, 16, None, 20, 128)}
PASSES = 2


@dataclass(frozen=True)
class Shift(Part):
    """A mixer with the least state of a fixed size: it projects the previous token's normed input."""

    def tensors(self, width):
        return norm("shift_norm", "shift_norm", width) | matrix("shift", "shift", (width, width), COLUMNS)

    def state(self):
        return RowGeometry((64,))

    def activations(self, width):
        return 128

    def __call__(self, x, weights, slot, run):
        return run.compute(self.add_output, weights, x, run.recur(self.shift, weights, self.state(), slot, x))

    def shift(self, weights, rows, slot, batch, x):
        normed, sequence, slot = weights.norm(x, "shift_norm"), batch.sequences(len(x)), sum(slot)
        last = jnp.where(batch.past[:, None] > 0, rows[batch.tails, slot], 0)
        is_first = jnp.arange(len(x)) == batch.starts[sequence]
        places = jnp.where(jnp.diff(batch.starts) > 0, batch.tails, len(rows))
        rows = rows.at[places, slot].set(normed[batch.starts[1:] - 1], mode="drop")
        return jnp.where(is_first[:, None], last[sequence], jnp.roll(normed, 1, 0)), rows

    def add_output(self, weights, x, shifted):
        return weights.add_to_stream(x, shifted, "shift")


def _layer(letter):
    if letter == "S":
        return LayerSpec(Shift(), Dense(128))
    heads, kv_heads, dim, theta, window, ffn_width = KINDS[letter]
    rope = theta and Rotation(tuple(theta ** (-pair * 2 / dim) for pair in range(dim // 2)))
    return LayerSpec(Attention(heads, kv_heads, dim, rope, window), Dense(ffn_width))


@contextmanager
def mixed_folder(folder, letters, **overrides):
    """A model with one layer for each letter, and its weights. Its family is known only within this block."""
    layers = tuple(map(_layer, letters))
    family = Family(
        "mixed", ("mixed",), from_hf=lambda config, _: replace(config, layer_specs=layers, num_loops=PASSES)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "FAMILIES", (family,))
        weights = hf_weights(hf_config("mixed", num_hidden_layers=len(letters)), dtype=np.float32)
        yield write_folder(folder, "mixed", weights=weights, num_hidden_layers=len(letters), **overrides), weights


def mixed_checkpoint(folder, letters):
    with mixed_folder(folder, letters) as (path, weights):
        return open_checkpoint(path), weights


def plain_logits(letters, weights, tokens):
    """[T, V] in float64, with none of the package's code."""
    position = np.arange(len(tokens))
    distance = position[:, None] - position

    def normed(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"]

    def project(x, name):
        return x @ weights[f"{name}.weight"].T

    def attention(x, at, heads, kv_heads, dim, theta, window):
        def rope(x):
            turn = np.exp(1j * position[:, None, None] * theta ** (-np.arange(0, dim, 2) / dim)) if theta else 1
            turned = (x[..., : dim // 2] + 1j * x[..., dim // 2 :]) * turn
            return np.concatenate([turned.real, turned.imag], -1)

        q, k, v = (project(x, f"{at}.{role}_proj").reshape(len(x), -1, dim) for role in "qkv")
        k, v = (np.repeat(cached.astype(np.float16), heads // kv_heads, 1) for cached in (rope(k), v))
        scores = np.exp(np.einsum("thd,shd->hts", rope(q), k) / np.sqrt(dim))
        scores *= (distance >= 0) & (distance < (window or len(tokens)))
        mixed = np.einsum("hts,shd->thd", scores / scores.sum(-1, keepdims=True), v)
        return project(mixed.reshape(len(x), -1), f"{at}.o_proj")

    x = weights["model.embed_tokens.weight"][tokens].astype(np.float64)
    for _ in range(PASSES):
        for layer, letter in enumerate(letters):
            at = f"model.layers.{layer}"
            if letter == "S":
                x = x + project(np.pad(normed(x, f"{at}.shift_norm"), ((1, 0), (0, 0)))[:-1], f"{at}.shift")
            else:
                x = x + attention(normed(x, f"{at}.input_layernorm"), f"{at}.self_attn", *KINDS[letter][:5])
            gate, up = (
                project(normed(x, f"{at}.post_attention_layernorm"), f"{at}.mlp.{n}_proj") for n in ("gate", "up")
            )
            x = x + project(gate / (1 + np.exp(-gate)) * up, f"{at}.mlp.down_proj")
        x = normed(x, "model.norm")
    return project(x, "lm_head")
