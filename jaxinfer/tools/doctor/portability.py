"""`--save` and `--compare`: a user's model, recorded on one machine and checked on another."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxinfer.backends.dispatch import choose_backend
from jaxinfer.backends.storage import default_device
from jaxinfer.config import ModelConfig
from jaxinfer.errors import CapacityError, InputError
from jaxinfer.loaders.assemble import assemble
from jaxinfer.loaders.held import warn_of_widening
from jaxinfer.loaders.open import describe, open_checkpoint
from jaxinfer.loaders.recipes import find_recipe
from jaxinfer.models.decoder import Decoder
from jaxinfer.sources.files import open_file
from jaxinfer.sources.fingerprint import fingerprint
from jaxinfer.sources.resolve import Source, resolve
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.tools.bench.texts import TEXTS
from jaxinfer.tools.doctor import comparison, machine, record_file, recording
from jaxinfer.tools.doctor.record_file import Origin, Sizes


def _sizes(config: ModelConfig) -> Sizes:
    return Sizes(config.num_loops, config.layers, config.width, config.vocab_size)


def _recipe_name(quantize: str | None) -> str:
    recipe = find_recipe(quantize)
    return recipe.name if recipe else ""


def whole_hash(source: Source) -> str:
    """The fingerprint only samples the weights, and a damaged copy would then look like a fault of the hardware."""
    digest = hashlib.sha256(fingerprint(source).encode())
    for path in source.files:
        with open_file(path) as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()[:32]


@contextmanager
def _loaded(
    source: Source, quantize: str, backend: str = "auto", threads: int | None = None, progress: bool | None = None
) -> Iterator[tuple[Decoder, Origin]]:
    chosen = choose_backend(backend, threads)
    source = resolve(source, progress=progress)
    checkpoint = open_checkpoint(source, quantize=quantize or None, threads=threads, progress=progress)
    warn_of_widening(checkpoint.config, checkpoint.tensors, chosen)
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions().items())
    name = "".join(character if character.isprintable() else "?" for character in source.name)
    origin = Origin(
        name, whole_hash(source), quantize, str(chosen), machine.describe(default_device(chosen))["kind"], versions
    )
    try:
        yield assemble(checkpoint, chosen, progress=progress), origin
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise CapacityError(f"{name} does not fit the {origin.device} whole; compare a smaller model") from None


def save(
    model: str,
    path: Path,
    *,
    quantize: str | None = None,
    tokenizer: str | None = None,
    revision: str | None = None,
    **loading: Any,
) -> dict[str, Any]:
    """The tokens are those of a fixed text, since a model's activations on random ones are not its usual ones."""
    described = describe(model, quantize=quantize, revision=revision)
    config, sizes = described.config, _sizes(described.config)
    ids = Tokenizer.load(tokenizer or described.source).encode(TEXTS["rewrite"])[
        : min(recording.TOKENS, config.context)
    ]
    if len(ids) < 2 or max(ids) >= config.vocab_size:
        raise InputError(
            f"the tokenizer does not give {model} two or more ids that it knows; pass its own as --tokenizer"
        )
    record_file.check_destination(path, sizes, len(ids))
    with _loaded(described.source, _recipe_name(quantize), **loading) as (decoder, origin):
        recorded = recording.record(decoder, np.array(ids, np.int32))
    record_file.write(path, origin, sizes, recorded)
    is_finite = bool(np.isfinite(recorded.logits).all())
    return {"ok": is_finite, "file": str(path), "bytes": path.stat().st_size, "tokens": len(ids), **origin._asdict()}


def _recorded_model(name: str, path: Path) -> str:
    """A file from elsewhere must not start a download, so only a path on this machine is followed."""
    if not os.path.exists(os.path.expanduser(name)):
        raise InputError(f"{path} was recorded from {name!r:.200}, which is no path here; name the model with --model")
    return name


def compare(
    model: str | None, path: Path, *, quantize: str | None = None, revision: str | None = None, **loading: Any
) -> dict[str, Any]:
    """A model with another hash but the same sizes fails, and is still compared, to show where it differs."""
    there, sizes, saved = record_file.read(path)
    if quantize is not None and _recipe_name(quantize) != there.quantize:
        raise InputError(
            f"{path} was recorded with --quantize {there.quantize or 'none'}; leave the flag out to follow it"
        )
    model = model or _recorded_model(there.model, path)
    described = describe(model, quantize=there.quantize or None, revision=revision)
    own = _sizes(described.config)
    for name, theirs, ours in zip(Sizes._fields, sizes, own, strict=True):
        if theirs != ours:
            raise InputError(f"{path} records another model: {there.model} has {name} {theirs}, and {model} has {ours}")
    if len(saved.tokens) > described.config.context:
        raise InputError(f"{path} records another model: its {len(saved.tokens)} tokens pass the context of {model}")
    with _loaded(described.source, there.quantize, **loading) as (decoder, here):
        result = comparison.compare(decoder, saved)
    same_model = here.hash == there.hash
    origins = {"saved": there._asdict(), "here": here._asdict()}
    return result | origins | {"ok": result["ok"] and same_model, "same_model": same_model, "tokens": len(saved.tokens)}
