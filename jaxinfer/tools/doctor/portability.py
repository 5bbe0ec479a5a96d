"""`--save` and `--compare`: a user's model, recorded on one machine and checked on another.

Version 1 of the file, in the frame of `sources.saving`: the streams and then the logits, as little-endian float32.
"""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxinfer.backends.dispatch import choose_backend
from jaxinfer.backends.storage import default_device
from jaxinfer.config import ModelConfig
from jaxinfer.errors import CapacityError, InputError, UnsupportedError
from jaxinfer.loaders.assemble import assemble
from jaxinfer.loaders.held import warn_of_widening
from jaxinfer.loaders.open import describe, open_checkpoint
from jaxinfer.loaders.recipes import find_recipe
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.parts.attention import Attention
from jaxinfer.sources.files import format_bytes, open_file
from jaxinfer.sources.fingerprint import fingerprint
from jaxinfer.sources.resolve import Source, resolve
from jaxinfer.sources.saving import FileFormat, FrameReader
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.tools.bench.rows import TEXTS
from jaxinfer.tools.doctor import machine, recording
from jaxinfer.tools.doctor.recording import Recording

FORMAT = FileFormat(
    name="a recording",
    magic=b"jaxinfer logits\n",
    version=1,
    max_header_bytes=1 << 16,
    writer="`jaxinfer doctor --model MODEL --save FILE`",
    remedy="copy or save it again",
    version_remedy="use one version on both machines",
)
MAX_ARRAY_BYTES, MAX_TOKENS = 1 << 30, 1024


class Origin(NamedTuple):
    """What was recorded, and where. Only `hash` and `quantize` affect a comparison."""

    model: str  # as the user named it
    hash: str
    quantize: str  # empty if the weights were used as they are
    backend: str
    device: str
    versions: str


class Sizes(NamedTuple):
    passes: int
    layers: int
    width: int
    vocabulary: int

    def shapes(self, tokens: int) -> list[tuple[int, ...]]:
        """Of the streams and the logits."""
        return [(1 + self.passes * (self.layers + 1), tokens, self.width), (tokens, self.vocabulary)]

    def array_bytes(self, tokens: int) -> int:
        return 4 * sum(map(math.prod, self.shapes(tokens)))


def _check_destination(path: Path, sizes: Sizes, tokens: int) -> None:
    """Fails before the model is loaded instead of after it has run."""
    if (size := sizes.array_bytes(tokens)) > MAX_ARRAY_BYTES:
        raise CapacityError(f"a recording of this model takes {format_bytes(size)}, and the limit is 1 GiB")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: give a file name in a folder that exists and is writable")
    FORMAT.check_replaceable(path)


def write_recording(path: Path, origin: Origin, sizes: Sizes, recorded: Recording) -> None:
    header = {**origin._asdict(), **sizes._asdict(), "tokens": recorded.tokens.tolist()}
    arrays = (array.astype("<f4").tobytes() for array in (recorded.streams, recorded.logits))
    with FORMAT.create(path) as file:
        FORMAT.write(file, header, arrays)


def read_recording(path: Path) -> tuple[Origin, Sizes, Recording]:
    with FORMAT.open(path) as file:
        origin, sizes, tokens = _checked_header(file)
        if (array_bytes := sizes.array_bytes(len(tokens))) > MAX_ARRAY_BYTES:
            raise file.damaged(f"its header describes more than the limit of {format_bytes(MAX_ARRAY_BYTES)}")
        file.expect(array_bytes)
        streams, logits = (file.read_array(shape, "<f4") for shape in sizes.shapes(len(tokens)))
        file.check_sum()
    return origin, sizes, Recording(np.array(tokens, np.int32), streams, logits)


def _checked_header(file: FrameReader) -> tuple[Origin, Sizes, list[int]]:
    origin, sizes = Origin(*file.fields(Origin._fields)), Sizes(*file.fields(Sizes._fields))
    (tokens,) = file.fields(["tokens"])
    if not all(isinstance(text, str) and text.isprintable() for text in origin):
        raise file.damaged("its description of the model is not plain text")
    if not all(type(size) is int and size > 0 for size in sizes):
        raise file.damaged("its sizes are not positive whole numbers")
    is_list = isinstance(tokens, list) and 2 <= len(tokens) <= MAX_TOKENS
    if not is_list or not all(type(token) is int and 0 <= token < sizes.vocabulary for token in tokens):
        raise file.damaged(f"it does not have 2 to {MAX_TOKENS} tokens of its vocabulary")
    return origin, sizes, tokens


def _sizes(config: ModelConfig) -> Sizes:
    if config.layer_input_width or any(isinstance(part, Attention) and part.sharing for part in config.parts):
        raise UnsupportedError(
            f"this {config.architecture} model has per-layer embeddings or shared caches, so its layers cannot be "
            "recorded one by one; `jaxinfer doctor` without --save or --compare still checks every kernel"
        )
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
    _check_destination(path, sizes, len(ids))
    with _loaded(described.source, _recipe_name(quantize), **loading) as (decoder, origin):
        recorded = recording.record(decoder, np.array(ids, np.int32))
    write_recording(path, origin, sizes, recorded)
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
    there, sizes, saved = read_recording(path)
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
        result = recording.compare(decoder, saved)
    same_model = here.hash == there.hash
    origins = {"saved": there._asdict(), "here": here._asdict()}
    return result | origins | {"ok": result["ok"] and same_model, "same_model": same_model, "tokens": len(saved.tokens)}
