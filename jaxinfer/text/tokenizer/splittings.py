"""The pre-tokenizers that a GGUF can name: how a byte-level BPE cuts text into pieces before it merges each piece.

The patterns are spelt as in the models' tokenizer.json files, so that `convert` can find a folder's name among them.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Splitting:
    """What a value of `tokenizer.ggml.pre` stands for."""

    patterns: tuple[str, ...]  # applied in turn; each match, and each stretch between matches, is a piece
    ignore_merges: bool = False  # a piece that is a token is taken whole
    add_bos: bool = False  # unless the file says

    def pre_tokenizer(self) -> dict[str, Any]:
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in self.patterns
        ]
        to_symbols = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        return {"type": "Sequence", "pretokenizers": [*splits, to_symbols]}


DIGIT, DIGITS, _THREE_DIGITS = r"\p{N}", r"\p{N}+", r"\p{N}{1,3}"
PUNCTUATION = r"[\p{P}\$\+<=>\^~\|`]+"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

# Most later patterns are a choice of word, number, run of symbols and spaces.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_CASED_WORD_WITH_CONTRACTION = "|".join(f"{word}{_CONTRACTION}?" for word in _CASED_WORD.split("|"))
_SYMBOLS, _SYMBOLS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"


def _choice(word: str, number: str, symbols: str) -> str:
    return rf"{word}|{number}|{symbols}|\s*[\r\n]+|\s+(?!\S)|\s+"


_LLAMA3 = _choice(_WORD, _THREE_DIGITS, _SYMBOLS)
_QWEN2 = _choice(_WORD, DIGIT, _SYMBOLS)
_QWEN35 = _choice(rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_TEKKEN = _choice(_CASED_WORD, DIGIT, _SYMBOLS_AND_SLASHES)
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_GPT4O = _choice(_CASED_WORD_WITH_CONTRACTION, _THREE_DIGITS, _SYMBOLS_AND_SLASHES)
_BAILING = rf"'(?i:[sdmt]|ll|ve|re)|{_LEAD}\p{{L}}+|{DIGIT}|{_SYMBOLS}|\s*[\r\n]|\s+(?!\S)|\s+"
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"

_LINE_BREAK = "[\r\n]"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_DEEPSEEK_ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_PUNCTUATION = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK_WORD = (  # the letters that have a case
    "\\s?[A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943]+"
)
_DEEPSEEK_V3 = (
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
)

# `convert` writes the first name of each.
_BY_NAMES = {
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": Splitting(
        (_LLAMA3,), ignore_merges=True, add_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_LLAMA3,)),
    "glm4 glm5": Splitting((_LLAMA3,), ignore_merges=True),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2": Splitting((_QWEN2,)),
    "qwen35": Splitting((_QWEN35,)),
    "minicpm5": Splitting((_THREE_DIGITS, _choice(_WORD, DIGITS, _SYMBOLS)), ignore_merges=True),
    "seed-coder": Splitting((_choice(_WORD, r"\p{N}{1}", r" ?[^\s\p{L}\p{N}\r\n]+"),)),
    "ufakzeka": Splitting((_choice(rf"{_LEAD}\p{{L}}+", DIGIT, _SYMBOLS),)),
    "bailingmoe bailingmoe2 llada-moe": Splitting((_BAILING,)),
    "tekken pixtral": Splitting((_TEKKEN,), ignore_merges=True, add_bos=True),
    "tekken-num3": Splitting(
        (_choice(_CASED_WORD, _THOUSANDS, _SYMBOLS_AND_SLASHES),), ignore_merges=True, add_bos=True
    ),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Splitting((_GPT4O,)),
    "inkling2 granite-embed-multi-97m": Splitting((_GPT4O,), ignore_merges=True),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitting((DIGIT, GPT2)),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4": Splitting((GPT2,)),
    "falcon": Splitting((PUNCTUATION, GPT2, "[0-9][0-9][0-9]")),
    "bloom poro-chat gpt3-finnish": Splitting((_BLOOM,)),
    "viking": Splitting((_BLOOM, DIGIT)),
    "deepseek-coder": Splitting((_LINE_BREAK, r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, DIGIT)),
    "deepseek-llm": Splitting((_LINE_BREAK, _DEEPSEEK_WORD, _DEEPSEEK_PUNCTUATION, r"\s+$", _DEEPSEEK_ASIAN, DIGITS)),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": Splitting((_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3)),
    "default": Splitting((r"[\p{P}\$\+<=>\^~\|]+", GPT2, DIGITS, "[0-9][0-9][0-9]")),
}
SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names.split()}
