"""Merging by rank, through the `tokenizers` library."""

import json
from collections.abc import Callable
from typing import Any

from jaxinfer.errors import ModelError, warn_once
from jaxinfer.text.tokenizer.splittings import DIGIT, DIGITS, GPT2, PUNCTUATION, SPLITTINGS
from jaxinfer.text.tokenizer.vocabulary import TokenType, Vocabulary

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_SHIFTED = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF_SYMBOL = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + n): byte for n, byte in enumerate(_SHIFTED)}
# A Split's behavior and invert. Granite 4's, the second, drops what lies between matches, where nothing does.
_KEEPS_MATCHES = {("Isolated", False), ("Removed", True)}


def steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer, pre-tokenizer or post-processor of tokenizer.json as a flat list."""
    if not component:
        return []
    for key in ("normalizers", "pretokenizers", "processors"):
        if key in component:
            return [step for part in component[key] for step in steps(part)]
    return [component]


def splitting_name(vocabulary: Vocabulary) -> str | None:
    """The `tokenizer.ggml.pre` that splits text in the same way, if there is one; at best, one that merges alike."""
    patterns = []
    for step in steps(vocabulary.pre_tokenizer):
        if step["type"] == "Split" and (step.get("behavior"), bool(step.get("invert"))) in _KEEPS_MATCHES:
            patterns.append(step["pattern"].get("Regex"))
        elif step["type"] == "Digits":
            patterns.append(DIGIT if step.get("individual_digits") else DIGITS)
        elif step["type"] == "Punctuation" and step.get("behavior") == "Contiguous":
            patterns.append(PUNCTUATION)
        elif step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
            patterns += [GPT2] if step.get("use_regex", True) else []
        else:
            return None
    names = [name for name, known in SPLITTINGS.items() if list(known.patterns) == patterns]
    return min(names, key=lambda name: SPLITTINGS[name].ignore_merges != vocabulary.ignore_merges, default=None)


def build_encoder(vocabulary: Vocabulary, name: str) -> Callable[[str], list[int]]:
    """An encoder of text that holds no added token."""
    import tokenizers

    ids = dict(zip(vocabulary.tokens, range(len(vocabulary.tokens)), strict=True))
    has_unknown = vocabulary.unk_id is not None and vocabulary.types[vocabulary.unk_id] == TokenType.UNKNOWN
    model = {
        "type": "BPE",
        "vocab": ids,
        "merges": vocabulary.merges,
        "ignore_merges": vocabulary.ignore_merges,
        "byte_fallback": not vocabulary.byte_level,
        "unk_token": vocabulary.tokens[vocabulary.unk_id or 0] if has_unknown and not vocabulary.byte_level else None,
    }
    pipeline = {"normalizer": vocabulary.normalizer, "pre_tokenizer": vocabulary.pre_tokenizer, "model": model}
    try:
        description = json.dumps({"version": "1.0", "added_tokens": [], **pipeline}, ensure_ascii=False)
        built: Any = tokenizers.Tokenizer.from_str(description.encode(errors="replace").decode())
        encoder = built.compile() if hasattr(built, "compile") else built  # tokenizers 1.0 added this step
    except Exception as error:  # tokenizers raises no narrower type
        raise ModelError(f"the tokenizer of {name} is damaged ({error!s:.200}); download it again") from None
    missing = {byte for symbol, byte in BYTE_OF_SYMBOL.items() if symbol not in ids and vocabulary.byte_level}

    def encode(text: str) -> list[int]:
        if missing and not missing.isdisjoint(text.encode()):
            warn_once(f"the vocabulary of {name} has no token for some bytes of this text; they are left out")
        return encoder.encode(text, add_special_tokens=False).ids

    return encode
