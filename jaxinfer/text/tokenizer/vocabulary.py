"""A tokenizer as plain data, whichever file it came from."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from gguf import TokenType  # SentencePiece has the same numbers

SpacePrefix = Literal["never", "first", "always"]  # "always": also after each added token

SPACE = "▁"
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
MAX_TOKENS = 1 << 20

# Files often name only one of the tokens that end a turn.
_TURN_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"}
_TURN_ENDS |= {"<|EOT|>", "<\uff5cend▁of▁sentence\uff5c>"}  # DeepSeek's, the second with full-width bars
# A code model ends the text that it fills in with one of these: Qwen's, StarCoder's and Granite's, Code Llama's.
_TURN_ENDS |= {"<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<|fim_repo|>", "<|file_separator|>"}
_TURN_ENDS |= {"<fim_pad>", "<fim-pad>", "<file_sep>", "<repo_name>", "<reponame>", "<fim-repo>", "<EOT>", "▁<EOT>"}
_TURN_ENDS |= {"<eos>", "<turn|>", "<|tool_response>"}  # Gemma 4 ends its calls by opening their result
# Gemma 4's folders call these special. Its GGUFs do not, so that llama.cpp prints them.
GEMMA4_MARKERS = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'}
GEMMA4_MARKERS |= {"<|tool_response>", "<tool_response|>"}
# In gpt-oss's harmony form, <|end|> closes a message and the turn goes on.
_HARMONY_ENDS = {"<|return|>", "<|call|>"}
HARMONY_MARKERS = {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", *_HARMONY_ENDS}
_PADDING = re.compile(r"\[PAD\d+\]")


@dataclass(kw_only=True, repr=False)
class Vocabulary:
    byte_level: bool  # GPT-2's byte symbols; otherwise SentencePiece's characters with byte fallback
    tokens: list[str]
    types: list[int]
    scores: list[float] | None = None  # merge priority by token, or
    merges: list[Any] | None = None  # by pair: "left right" or [left, right], in rank order
    normalizer: dict[str, Any] | None = None  # both as tokenizer.json writes them
    pre_tokenizer: dict[str, Any] | None = None
    ignore_merges: bool = False
    space_prefix: SpacePrefix = "never"
    add_bos: bool = False
    bos_id: int | None = None
    eos_id: int | None = None
    unk_id: int | None = None
    pad_id: int | None = None
    appended_id: int | None = None  # what its files ask to have after every text; only `embed` does that
    end_ids: set[int] = field(default_factory=set)  # every token that ends a turn
    suppressed_ids: set[int] = field(default_factory=set)  # never drawn, such as the markers of an image
    strips_left: set[int] = field(default_factory=set)  # added tokens that swallow the whitespace beside them
    strips_right: set[int] = field(default_factory=set)
    templates: dict[str, str] = field(default_factory=dict)  # "default", and sometimes "tool_use"

    def __post_init__(self) -> None:
        """Completes the end-of-turn set and mends the token types that converters are known to get wrong."""
        self.types = types = list(self.types)
        if self.eos_id is not None:
            self.end_ids.add(self.eos_id)
        ends, markers = self._usual_ends(), set()
        if self.is_gemma4:
            markers, self.add_bos = GEMMA4_MARKERS, True  # its first files ask for no BOS, but the model needs one
        if self.is_harmony:
            for marker_id in map(self.tokens.index, HARMONY_MARKERS):
                types[marker_id] = TokenType.CONTROL
            self.end_ids.discard(self.tokens.index("<|end|>"))
        for index, token in enumerate(self.tokens):
            if types[index] == TokenType.NORMAL and token not in _TURN_ENDS:
                continue  # Qwen has an ordinary token spelt "</s>"
            if token in ends:
                self.end_ids.add(index)
                types[index] = TokenType.CONTROL
            elif token in markers:
                types[index] = TokenType.CONTROL
            elif _PADDING.fullmatch(token) or not token:
                types[index] = TokenType.UNUSED
        for marker in (self.bos_id, self.eos_id):
            if marker is not None and types[marker] == TokenType.USER_DEFINED:
                types[marker] = TokenType.CONTROL

    @property
    def is_gemma4(self) -> bool:
        return not self.byte_level and self.merges is not None and "<|turn>" in self.tokens

    @property
    def is_harmony(self) -> bool:
        return all(marker in self.tokens for marker in HARMONY_MARKERS)

    def _usual_ends(self) -> set[str]:
        """To Gemma, whose texts end with <eos>, </s> is a tag of HTML."""
        ends = _TURN_ENDS if "<eos>" in self.tokens else _TURN_ENDS | {"</s>"}
        return (ends - {"<|end|>"}) | _HARMONY_ENDS if self.is_harmony else ends

    def spelling(self, token: int) -> str:
        """The text that stands for an added token."""
        text = self.tokens[token]
        return text.replace(SPACE, " ") if not self.byte_level and self.types[token] == TokenType.USER_DEFINED else text

    def spellings(self, *types: TokenType) -> dict[str, int]:
        return {self.spelling(index): index for index, kind in enumerate(self.types) if kind in types}

    def unusual_end_ids(self) -> list[int]:
        """The end-of-turn tokens that a reader would find neither as the EOS nor by their text."""
        usual = self._usual_ends()
        return sorted(index for index in self.end_ids - {self.eos_id} if self.tokens[index] not in usual)
