"""What `LLM` does differently for a model that `load_model` has already put into memory."""

import hashlib
from dataclasses import fields, replace
from typing import Any

import jax
import numpy as np

from jaxinfer.backends.dispatch import requested_backend
from jaxinfer.errors import InputError, UnsupportedError, warn_once
from jaxinfer.loaders.open import Description
from jaxinfer.models.decoder import Decoder, Origin, named_weights
from jaxinfer.planner.budget import parse_bytes, round_down
from jaxinfer.planner.planning import Machine, Options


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
    _warn_of_a_doubtful_origin(model)
    return replace(model.origin.description, config=model.config)  # `num_loops` may have changed it


def _warn_of_a_doubtful_origin(model: Decoder) -> None:
    origin, weights = model.origin, named_weights(model).items()
    if any(name in origin.weights and origin.weights[name]() is weight for name, weight in weights):
        return
    if any(_is_replaced(weight, name, origin) for name, weight in weights):
        warn_once(
            f"this model's arrays are not those loaded from {origin.description.source.name}, whose tokenizer, chat "
            "template and sampling defaults it gets. If it is another model, give LLM `load_model`'s own result"
        )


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
    """The files' fingerprint if the model is as they describe it, and otherwise a digest of that and of each change.

    Stored state holds these values: changing the recipe orphans it.
    """
    origin, weights = model.origin, named_weights(model)
    changes = [
        f"{setting.name}={getattr(model.config, setting.name)!r}"
        for setting in fields(model.config)
        if getattr(model.config, setting.name) != getattr(origin.description.config, setting.name)
    ]
    changes += [f"without {name}" for name in origin.weights.keys() - weights.keys()]
    changes += [f"{name}={_digest(weight)}" for name, weight in weights.items() if _is_replaced(weight, name, origin)]
    for stack, terms in enumerate(model.block.adapters):
        changes += [f"lora {stack} {role}={_digest(term)}" for role, term in terms.items()]
    if not changes:
        return origin.fingerprint
    return hashlib.sha256("\n".join([origin.fingerprint, *sorted(changes)]).encode()).hexdigest()[:32]


def _is_replaced(weight: jax.Array, name: str, origin: Origin) -> bool:
    """A copy, such as `jax.jit` returns, is known for one as long as the original lives."""
    original = origin.weights[name]() if name in origin.weights else None
    if original is None or original.is_deleted():
        return True
    return weight is not original and not np.array_equal(weight, original)


def _digest(arrays: Any) -> str:
    total = hashlib.sha256()
    for array in jax.tree.leaves(arrays):
        total.update(np.ascontiguousarray(array).view(np.uint8).data)
    return total.hexdigest()
