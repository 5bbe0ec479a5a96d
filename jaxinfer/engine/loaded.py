"""What `LLM` does differently for a model that `load_model` has already put into memory."""

import hashlib
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxinfer.backends.dispatch import requested_backend
from jaxinfer.errors import InputError, UnsupportedError
from jaxinfer.loaders.open import Description
from jaxinfer.models.decoder import Decoder, Origin
from jaxinfer.planner.budget import parse_bytes, round_down
from jaxinfer.planner.planning import Machine, Options

SAMPLED_VALUES = 1 << 16  # of each large array, in a fingerprint


def describe_loaded(model: Decoder, options: Options, devices: int, lora: Any, **loading: Any) -> Description:
    """Refuses the options that cannot apply any more. `loading` has those that `load_model` takes too."""
    if model.origin.description is None:
        raise InputError("this model has lost track of its files, as when it is pickled; use `load_model`'s own result")
    if not all(
        isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(model)
    ):
        raise InputError("LLM takes a model whose weights are JAX arrays, outside `jax.jit`; see `jax.device_put`")
    if requested_backend(loading["backend"])[0] == model.backend.name or loading["backend"] == "auto":
        del loading["backend"]
    if given := [name for name, value in loading.items() if value is not None]:
        raise InputError(f"{given[0]} cannot be set for a model that is loaded already; give it to load_model")
    if lora and model.block.adapters:
        raise InputError("this model has an adapter already; give LLM `model.with_lora(None)`, or leave out lora")
    checked = options.checked(model.config)
    moves = "host" in (checked.kv_placement, checked.expert_placement)
    if devices > 1 or moves or checked.device_layers not in (None, model.config.layers):
        raise UnsupportedError(
            "a model that is loaded already stays whole on its device, with its cache; for devices, device_layers, "
            "kv_placement='host' or expert_placement='host', give LLM the model's path"
        )
    return replace(model.origin.description, config=model.config)  # `num_loops` may have changed it


def for_engine(model: Decoder) -> Decoder:
    """Without what the engine's programs do not take."""
    return replace(model, per_layer_token_embd=None, origin=Origin())  # type: ignore[arg-type]


def room_beside(model: Decoder, machine: Machine, memory: int | str | None) -> Machine:
    """The plan counts the weights, which free memory has already left out. Nothing goes to the host."""
    held = sum(leaf.nbytes for leaf in jax.tree.leaves(for_engine(model)))
    room = machine.device_bytes + held // machine.replicas * (machine.on_cpu or machine.replicas == 1)
    room = (room if machine.on_cpu else round_down(room, 64)) if memory is None else min(room, parse_bytes(memory))
    return replace(machine, device_bytes=room, host_bytes=0)


def fingerprint_loaded(model: Decoder) -> str:
    """As `sources.fingerprint`, from the arrays: the caller may have changed them. Adapters count whole."""

    def sampled(leaf: jax.Array) -> jax.Array:
        step = leaf.size // SAMPLED_VALUES | 1  # odd, so that it meets every place within a block
        return leaf.reshape(-1)[::step]

    samples = jax.jit(lambda leaves: jax.tree.map(sampled, leaves))(jax.tree.leaves(model.with_lora(None)))
    total = hashlib.sha256(repr((model.config, model.config.layer_specs)).encode())
    for array in (*samples, *jax.tree.leaves(model.block.adapters)):
        total.update(np.asarray(array).tobytes())
    return total.hexdigest()[:32]
