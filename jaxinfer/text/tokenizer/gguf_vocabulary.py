"""A vocabulary from the `tokenizer.*` keys of a GGUF, and back."""

from collections.abc import Callable
from functools import partial
from typing import Any, get_args, get_origin

from jaxinfer.errors import ModelError, UnsupportedError, warn_once
from jaxinfer.sources.layout import Source
from jaxinfer.text.tokenizer import bpe, folder_vocabulary
from jaxinfer.text.tokenizer.splittings import SPLITTINGS, Splitting
from jaxinfer.text.tokenizer.vocabulary import GEMMA4_MARKERS, MAX_TOKENS, SpacePrefix, TokenType, Vocabulary

_PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_END_ROLES = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_LLAMA3_TOKENS = 128256
_REMEDY = "pass tokenizer= (--tokenizer) with the model's Hugging Face folder or repository"


def exists(metadata: dict[str, Any]) -> bool:
    return metadata.get(f"{_PREFIX}model") not in (None, "none", "no_vocab") and bool(metadata.get(f"{_PREFIX}tokens"))


def read(metadata: dict[str, Any], name: str) -> Vocabulary | None:
    """None if the file has no vocabulary."""
    if not exists(metadata):
        return None
    get = partial(_checked_key, metadata, name)
    model, tokens = get("model", str), get("tokens", list[str])
    if model == "llama" and f"{_PREFIX}merges" in metadata and "<|turn>" in tokens:  # Ollama's name for Gemma 4's
        model = "gemma4"
    if model not in ("llama", "gpt2", "gemma4"):
        raise UnsupportedError(f"{name} has a tokenizer of the kind {model!r:.40}, which is not supported; {_REMEDY}")
    if len(tokens) > MAX_TOKENS:
        raise UnsupportedError(f"{name} has {len(tokens):,} tokens; the limit is {MAX_TOKENS:,}")

    def token_id(role: str, default: int | None = None) -> int | None:
        index = get(f"{role}_token_id", int, default if model == "llama" else None)
        return index if index is not None and 0 <= index < len(tokens) else None

    bos_id = token_id("bos", 1)
    own: dict[str, Any]
    if model == "llama":
        own = {
            "scores": get("scores", list[float], length=len(tokens)),
            "space_prefix": _space_prefix(get, None if bos_id is None else tokens[bos_id]),
            "add_bos": get("add_bos_token", bool, True),
        }
    elif (merges := get("merges", list[str])) is None:
        raise ModelError(f"{name} has a BPE vocabulary without merges; {_REMEDY}")
    elif model == "gemma4":  # SentencePiece's characters, merged by rank; its scores mean nothing
        own = {"merges": merges, "add_bos": True}
    else:
        splitting = _splitting(get("pre", str), len(tokens), name)
        own = {
            "merges": merges,
            "normalizer": {"type": "NFC"} if get("normalizer.nfc", bool, False) else None,
            "pre_tokenizer": splitting.pre_tokenizer(),
            "ignore_merges": splitting.ignore_merges,
            "add_bos": get("add_bos_token", bool, splitting.add_bos),
        }
    templates = {"default": metadata.get(_TEMPLATE), "tool_use": metadata.get(f"{_TEMPLATE}.tool_use")}
    return Vocabulary(
        byte_level=model == "gpt2",
        tokens=tokens,
        types=get("token_type", list[int], length=len(tokens)) or [TokenType.NORMAL] * len(tokens),
        bos_id=bos_id,
        eos_id=token_id("eos", 2),
        unk_id=token_id("unknown", 0),
        pad_id=token_id("padding"),
        appended_id=token_id("eos", 2) if metadata.get(f"{_PREFIX}add_eos_token") is True else None,
        end_ids={index for role in _END_ROLES if (index := token_id(role)) is not None},
        suppressed_ids={index for index in get("suppress_tokens", list[int], []) if 0 <= index < len(tokens)},
        templates={key: text for key, text in templates.items() if text and isinstance(text, str)},
        **own,
    )


def gguf_metadata(source: Source, vocab_size: int | None = None) -> dict[str, Any]:
    """The `tokenizer.*` keys for a GGUF of `source`, with as many tokens as the model has: llama.cpp insists on that.

    Without `vocab_size`, the number is read from config.json.
    """
    if source.folder is None:
        return {key: value for key, value in source.metadata.items() if key.startswith("tokenizer.")}
    vocabulary = folder_vocabulary.read(source.folder)
    if vocabulary is None:
        raise ModelError(f"{source.name} has neither tokenizer.json nor tokenizer.model, and a GGUF needs a vocabulary")
    tokens, types = list(vocabulary.tokens), list(vocabulary.types)
    for index, kind in enumerate(types):
        if kind == TokenType.USER_DEFINED:
            tokens[index] = vocabulary.spelling(index)  # llama.cpp matches and prints these as they are
        elif tokens[index] in GEMMA4_MARKERS:
            types[index] = TokenType.USER_DEFINED
    size = vocab_size or folder_vocabulary.model_vocabulary_size(source.folder) or len(tokens)
    if any(kind in (TokenType.NORMAL, TokenType.BYTE) for kind in types[size:]):
        size = len(tokens)  # only added tokens can be dropped, such as the image token of a text-only Gemma 3
    padding = range(len(tokens), size)
    keys: dict[str, Any] = {
        "tokens": tokens[:size] + [f"[PAD{index}]" for index in padding],
        "token_type": [int(kind) for kind in types[:size] + [TokenType.UNUSED] * len(padding)],
        "add_bos_token": vocabulary.add_bos,
    }
    keys |= (_byte_level_keys if vocabulary.byte_level else _character_keys)(vocabulary, source.name)
    if "scores" in keys:
        keys["scores"] = keys["scores"][:size] + [0.0] * len(padding)
    if vocabulary.suppressed_ids:
        keys["suppress_tokens"] = sorted(vocabulary.suppressed_ids)
    ids = {"bos": vocabulary.bos_id, "eos": vocabulary.eos_id, "unknown": vocabulary.unk_id}
    ids |= {"padding": vocabulary.pad_id} | dict(zip(("eot", "eom"), vocabulary.unusual_end_ids(), strict=False))
    keys |= {f"{role}_token_id": index for role, index in ids.items() if index is not None}
    templates = {
        _TEMPLATE + ("" if key == "default" else f".{key}"): text for key, text in vocabulary.templates.items()
    }
    return {_PREFIX + key: value for key, value in keys.items()} | templates


def _byte_level_keys(vocabulary: Vocabulary, name: str) -> dict[str, Any]:
    pre, normalizers = bpe.splitting_name(vocabulary), [step["type"] for step in bpe.steps(vocabulary.normalizer)]
    if pre is None or normalizers not in ([], ["NFC"]):
        raise UnsupportedError(f"{name} splits or normalizes text in a way that has no name in GGUF here")
    if vocabulary.is_harmony and SPLITTINGS[pre].patterns == SPLITTINGS["gpt-4o"].patterns:
        pre = "gpt-4o"  # the name that every reader of gpt-oss knows; its merges reach every token anyway
    elif SPLITTINGS[pre].ignore_merges != vocabulary.ignore_merges:
        warn_once(f"a GGUF cannot keep the ignore_merges of {name}, so rare words may get other tokens")
    keys = {"model": "gpt2", "pre": pre, "merges": _written_merges(vocabulary)}
    return keys | ({"normalizer.nfc": True} if normalizers else {})


def _character_keys(vocabulary: Vocabulary, name: str) -> dict[str, Any]:
    if vocabulary.normalizer or vocabulary.pre_tokenizer:
        raise UnsupportedError(f"{name} splits or normalizes text, which a SentencePiece GGUF cannot")
    if vocabulary.is_gemma4 and vocabulary.space_prefix == "never":
        return {"model": "gemma4", "merges": _written_merges(vocabulary), "add_space_prefix": False}
    return {
        "model": "llama",
        "pre": "default",
        "scores": vocabulary.scores or _scores_from_merges(vocabulary),
        "add_space_prefix": vocabulary.space_prefix != "never",
        "metaspace.prepend_scheme": vocabulary.space_prefix,
    }


def _written_merges(vocabulary: Vocabulary) -> list[str]:
    return [merge if isinstance(merge, str) else " ".join(merge) for merge in vocabulary.merges or []]


def _scores_from_merges(vocabulary: Vocabulary) -> list[float]:
    merges = vocabulary.merges or []
    first_rank: dict[str, int] = {}
    for rank, merge in enumerate(merges):
        first_rank.setdefault(merge.replace(" ", "", 1) if isinstance(merge, str) else "".join(merge), rank)
    return [-float(first_rank.get(token, len(merges))) for token in vocabulary.tokens]


def _space_prefix(get: Callable[..., Any], bos: str | None) -> SpacePrefix:
    scheme = get("metaspace.prepend_scheme", str)
    if not get("add_space_prefix", bool, True):
        return "never"
    if scheme in ("first", "always"):
        return scheme
    # Most files do not say. Llama 2 and Mistral start each turn with a space; a model whose BOS is a turn marker,
    # such as Nanbeige, was trained with the role's name directly after it.
    return "always" if bos == "<s>" else "first"


def _splitting(pre: str | None, token_count: int, name: str) -> Splitting:
    if pre in (None, "", "default") and token_count == _LLAMA3_TOKENS:
        return SPLITTINGS["llama-bpe"]
    if not pre:
        warn_once(f"{name} does not say how its tokenizer splits text, so a generic rule is used; better, {_REMEDY}")
        return SPLITTINGS["default"]
    if pre not in SPLITTINGS:
        raise UnsupportedError(f"{name} has the unknown pre-tokenizer {pre!r:.40}; {_REMEDY}")
    return SPLITTINGS[pre]


def _checked_key(
    metadata: dict[str, Any], name: str, key: str, kind: type, default: Any = None, length: int | None = None
) -> Any:
    """A `tokenizer.ggml.*` key of a kind such as `int` or `list[str]`."""
    if (value := metadata.get(_PREFIX + key)) is None:
        return default
    fits = isinstance(value, get_origin(kind) or kind)
    if fits and isinstance(value, list) and value:
        fits = isinstance(value[0], get_args(kind)) and length in (None, len(value))
    if not fits:
        raise ModelError(f"{name} is damaged: {_PREFIX}{key} has the wrong type or length; download it again")
    return value
