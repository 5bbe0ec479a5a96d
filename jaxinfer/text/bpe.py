"""Merging by rank, through the `tokenizers` library, and the ways of splitting text that precede it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxinfer.errors import ModelError, warn_once
from jaxinfer.text.vocabulary import TokenType, Vocabulary

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_SHIFTED = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF_SYMBOL = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + n): byte for n, byte in enumerate(_SHIFTED)}

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|" + _SPACES
_DIGIT = r"\p{N}"


@dataclass(frozen=True)
class Splitting:
    """What a value of `tokenizer.ggml.pre` stands for."""

    patterns: tuple[str, ...]  # applied in turn
    ignore_merges: bool = False
    add_bos: bool = False

    def pre_tokenizer(self) -> dict[str, Any]:
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in self.patterns
        ]
        to_symbols = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        return {"type": "Sequence", "pretokenizers": [*splits, to_symbols]}


SPLITTINGS = {
    "llama-bpe": Splitting((_LLAMA3,), ignore_merges=True, add_bos=True),
    "qwen2": Splitting((_LLAMA3.replace("{1,3}", ""),)),
    "smollm": Splitting((_DIGIT, _GPT2)),
    "tekken": Splitting((_TEKKEN,), ignore_merges=True, add_bos=True),
    "gpt-2": Splitting((_GPT2,)),
    "default": Splitting((r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
}
SPLITTINGS |= {"llama3": SPLITTINGS["llama-bpe"], "llama-v3": SPLITTINGS["llama-bpe"]}
SPLITTINGS |= {"deepseek-r1-qwen": SPLITTINGS["qwen2"]}


def steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer, pre-tokenizer or post-processor of tokenizer.json as a flat list."""
    if not component:
        return []
    for key in ("normalizers", "pretokenizers", "processors"):
        if key in component:
            return [step for part in component[key] for step in steps(part)]
    return [component]


def splitting_name(pre_tokenizer: dict[str, Any] | None) -> str | None:
    """The `tokenizer.ggml.pre` that splits text in the same way, if there is one."""
    patterns = []
    for step in steps(pre_tokenizer):
        if step["type"] == "Split" and step.get("behavior") == "Isolated" and not step.get("invert"):
            patterns.append(step["pattern"].get("Regex"))
        elif step["type"] == "Digits" and step.get("individual_digits"):
            patterns.append(_DIGIT)
        elif step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
            patterns += [_GPT2] if step.get("use_regex", True) else []
        else:
            return None
    return next((name for name, known in SPLITTINGS.items() if list(known.patterns) == patterns), None)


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
