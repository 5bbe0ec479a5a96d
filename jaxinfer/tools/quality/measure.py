"""Runs a model over a text once per cache format, all in step, and compares them."""

import io
import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxinfer.cache.pool import freed_pools
from jaxinfer.config import CACHE_FORMATS, PAGE_TOKENS, cache_format
from jaxinfer.errors import InputError, warn_once
from jaxinfer.loaders.assemble import load_model
from jaxinfer.loaders.open import describe
from jaxinfer.models.decoder import Decoder
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.tools.quality.scores import DEFAULT_TOKENS, DEFAULT_WINDOW, MAX_TOKENS, compare, cut_windows

CHARACTERS_PER_TOKEN = 32  # several times what any tokenizer averages, so the rest of a huge file can stay unread
CHUNK = 128  # positions whose logits exist at once
REFERENCE = "reference"
_append = jax.jit(Decoder.__call__, donate_argnames="cache")


def read_corpus(path: Path, tokens: int) -> str:
    """Enough text for `tokens` tokens, with every line ending turned into a newline. Pipes work too."""
    not_text = InputError(f"{path} is not text in UTF-8 or UTF-16; save it as UTF-8")
    try:
        with path.expanduser().open("rb") as file, io.TextIOWrapper(file, json.detect_encoding(file.peek(4))) as reader:
            text = reader.read(CHARACTERS_PER_TOKEN * tokens)
    except OSError as error:
        raise InputError(f"cannot read the text file {path}: {error.strerror}") from None
    except UnicodeError:
        raise not_text from None
    if "\0" in text:
        raise not_text
    if not text.strip():
        raise InputError(f"{path} is empty; give a text of a few thousand words")
    return text


def stream_logits(model: Decoder, kv_cache: str, context: int, window: np.ndarray) -> Iterator[np.ndarray]:
    """The logits of int32 `window` [T], as float32 [at most CHUNK, V] pieces."""
    cache = model.init_cache(batch=1, context=context, kv_cache=kv_cache)
    for start in range(0, len(window), CHUNK):
        chunk = window[start : start + CHUNK]
        padded = np.pad(chunk, (0, CHUNK - len(chunk)))
        logits, cache = _append(model, padded[None], cache, np.array([len(chunk)], np.int32))
        yield np.asarray(logits)[0, : len(chunk)]


def measure_quality(
    model: str,
    text: Path,
    *,
    kv_caches: Sequence[str] = (),
    reference: str | None = None,
    tokens: int | None = None,
    window: int | None = None,
    quantize: str | None = None,
    tokenizer: str | None = None,
    revision: str | None = None,
    backend: str = "auto",
    threads: int | None = None,
    progress: bool | None = None,
) -> dict[str, Any]:
    """The baseline is the f16 cache: of `reference` if there is one, else of the model itself."""
    tokens = DEFAULT_TOKENS if tokens is None else tokens
    if not 2 <= tokens <= MAX_TOKENS:
        raise InputError(f"tokens={tokens} must be from 2 to {MAX_TOKENS:,}")
    wanted = kv_caches or (() if reference else CACHE_FORMATS)
    formats = dict.fromkeys(map(cache_format, ["f16", *wanted]))
    corpus = read_corpus(text, tokens)

    # Everything is checked from the headers, before any weights are fetched or loaded.
    own = describe(model, quantize=quantize, revision=revision)
    other = describe(reference) if reference else own
    limit = min(own.config.context, other.config.context)
    window = min(DEFAULT_WINDOW, limit) if window is None else window
    if window > limit:
        raise InputError(f"window={window} is beyond the model's context of {limit} tokens")
    encoder = Tokenizer.load(tokenizer or own.source)
    ids = encoder.encode(corpus, add_bos=False)
    if max(ids, default=0) >= own.config.vocab_size:
        raise InputError(f"the tokenizer of {encoder.name} gives ids beyond the model's {own.config.vocab_size} tokens")
    if reference and (
        other.config.vocab_size != own.config.vocab_size
        or Tokenizer.load(tokenizer or other.source).encode(corpus, add_bos=False) != ids
    ):
        raise InputError(f"{reference} has another vocabulary than {model}; compare two copies of one model")
    bos = encoder.bos_id if encoder.vocabulary.add_bos else None
    windows = cut_windows(ids, tokens=tokens, window=window, bos=bos)
    total = sum(map(len, windows))
    if total < tokens - 1:
        warn_once(f"{text} holds only {total:,} of the {tokens:,} tokens asked for; short texts give noisy figures")

    load = partial(load_model, backend=backend, threads=threads, progress=progress)
    weights = load(model, quantize=quantize, revision=own.source.revision)
    settings = {REFERENCE: (load(reference, revision=other.source.revision), CACHE_FORMATS["f16"])} if reference else {}
    settings |= {format.name: (weights, format) for format in formats}
    runs = {
        name: partial(stream_logits, decoder, format.name, len(windows[0]))
        for name, (decoder, format) in settings.items()
    }
    hidden = None if progress is None else not progress
    with tqdm(total=total, desc="Scoring", unit="token", leave=False, disable=hidden) as bar:
        report = compare(runs, windows, bar.update)
    for setting, (decoder, format) in zip(report["settings"], settings.values(), strict=True):
        freed = sum(slots * format.slot_bytes(geometry) for geometry, slots in freed_pools(decoder.config).items())
        setting["bytes_per_token"] = format.bytes_per_token(decoder.config) - freed // PAGE_TOKENS
    return {"model": model, "quantize": quantize, REFERENCE: reference, "backend": str(weights.backend), **report}
