"""Text to token ids and back."""

import operator
import os
import re
import threading
from collections.abc import Callable, Iterable
from functools import cached_property

from jaxinfer.errors import InputError, ModelError
from jaxinfer.sources.resolve import Source, resolve
from jaxinfer.text.tokenizer import bpe, folder_vocabulary, gguf_vocabulary, sentencepiece
from jaxinfer.text.tokenizer.vocabulary import BYTE_TOKEN, SPACE, TokenType, Vocabulary

NO_TOKENIZER = (
    "{} has no tokenizer, so it takes token ids only; for text, pass tokenizer= (--tokenizer) with a folder or "
    "repository that has tokenizer.json or tokenizer.model"
)


def require_tokenizer(source: Source) -> None:
    """A quick check that reads no vocabulary."""
    if not (folder_vocabulary.exists(source.folder) if source.folder else gguf_vocabulary.exists(source.metadata)):
        raise ModelError(NO_TOKENIZER.format(source.name))


class Tokenizer:
    """A model's tokenizer. The public calls are `load`, `encode` and `decode`; the rest serves the engine."""

    def __init__(self, vocabulary: Vocabulary | None, name: str) -> None:
        """Without a vocabulary, token ids decode to nothing and text is refused."""
        self.name = name
        self.vocabulary = vocabulary or Vocabulary(byte_level=False, tokens=[], types=[])
        self.vocab_size = len(self.vocabulary.tokens)
        self.bos_id = self.vocabulary.bos_id
        self.eos_ids = frozenset(self.vocabulary.end_ids)
        self._encoder: Callable[[str], list[int]] | None = None
        self._building = threading.Lock()

    @classmethod
    def load(cls, model: str | os.PathLike[str] | Source, *, revision: str | None = None) -> "Tokenizer":
        """Reads the tokenizer of a GGUF file, a Hugging Face folder or a hub model. No weights are read or fetched."""
        source = resolve(model, revision=revision, weights=False)
        if source.folder is None:
            return cls(gguf_vocabulary.read(source.metadata, source.name), source.name)
        return cls(folder_vocabulary.read(source.folder), source.name)

    def encode(self, text: str, *, add_bos: bool | None = None, special: bool = False) -> list[int]:
        """The token ids of `text`.

        `add_bos=None` does as the model expects; a BOS that the text already starts with is not doubled. With
        `special=True` the text of a control token, such as `<|im_end|>`, becomes that token; otherwise it stays text.
        """
        if not isinstance(text, str):
            raise InputError(f"encode takes one string, not {type(text).__name__}")
        if add_bos and self.bos_id is None:
            raise InputError(f"add_bos=True, but {self.name} has no BOS token")
        return self.encode_parts(self.controls.split(text) if special else [text], add_bos)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of a whole sequence, without its control tokens. Incomplete characters become U+FFFD."""
        try:
            tokens = [operator.index(token) for token in ids]
        except TypeError:
            raise InputError(f"decode takes a flat sequence of integer token ids, not {ids!r:.80}") from None
        if tokens and min(tokens) < 0:
            raise InputError(f"token ids cannot be negative: {min(tokens)}")
        data = b"".join(self.token_bytes(token) for token in tokens if not self.is_control(token))
        return (data if self.vocabulary.space_prefix == "never" else data.removeprefix(b" ")).decode(errors="replace")

    def is_control(self, token: int) -> bool:
        return token < self.vocab_size and self.vocabulary.types[token] in (TokenType.CONTROL, TokenType.UNKNOWN)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to the text. A control token gives its spelling, and a padding id nothing."""
        vocabulary = self.vocabulary
        if token >= self.vocab_size or (kind := vocabulary.types[token]) == TokenType.UNUSED:
            return b""
        text = vocabulary.tokens[token]
        if kind == TokenType.BYTE and (match := BYTE_TOKEN.fullmatch(text)):
            return bytes.fromhex(match[1])
        if kind != TokenType.NORMAL:
            text = vocabulary.spelling(token)
        elif not vocabulary.byte_level:
            text = text.replace(SPACE, " ")
        elif bpe.BYTE_OF_SYMBOL.keys() >= set(text):
            return bytes(map(bpe.BYTE_OF_SYMBOL.__getitem__, text))
        return text.encode(errors="surrogateescape")

    @cached_property
    def controls(self) -> "AddedTokens":
        return AddedTokens(self.vocabulary, self.vocabulary.spellings(TokenType.CONTROL, TokenType.UNKNOWN))

    @cached_property
    def user_defined(self) -> "AddedTokens":
        """Tokens such as `<think>`, which match in any text and show in decoded text."""
        return AddedTokens(self.vocabulary, self.vocabulary.spellings(TokenType.USER_DEFINED))

    def prepare(self) -> Callable[[str], list[int]]:
        """Builds the encoder, which the first `encode` would otherwise wait for. Any thread may call it."""
        with self._building:
            if self._encoder is None:
                backend = sentencepiece if self.vocabulary.merges is None else bpe
                self._encoder = backend.build_encoder(self.vocabulary, self.name)
            return self._encoder

    def encode_parts(
        self,
        parts: Iterable[str | int],
        add_bos: bool | None,
        *,
        whole: bool = True,
        added: "AddedTokens | None" = None,
    ) -> list[int]:
        """Encodes text that is already cut at its control tokens. `whole=False`: it continues another text.

        `added` are the tokens that match within the text; by default, all the user-defined ones.
        """
        if not self.vocab_size:
            raise ModelError(NO_TOKENIZER.format(self.name))
        ids: list[int] = []
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
                continue
            check_encodable(part)
            if part and whole and not ids and self._prefixes_start(part):
                part = " " + part
            for piece in (added or self.user_defined).split(part):
                ids += [piece] if isinstance(piece, int) else self._encode_plain(piece, after_added=bool(ids))
        wants_bos = self.vocabulary.add_bos if add_bos is None else add_bos
        return [self.bos_id, *ids] if wants_bos and self.bos_id is not None and ids[:1] != [self.bos_id] else ids

    def marker_ids(self, marker: str) -> list[int]:
        """The ids of markup in the middle of a text, with its control tokens."""
        return self.encode_parts(self.controls.split(marker), add_bos=False, whole=False)

    def _prefixes_start(self, text: str) -> bool:
        scheme = self.vocabulary.space_prefix
        return scheme == "first" or (scheme == "always" and not self.user_defined.pattern.match(text))

    def _encode_plain(self, text: str, after_added: bool) -> list[int]:
        if self.vocabulary.byte_level:
            return self.prepare()(text)
        scheme = self.vocabulary.space_prefix
        # Llama 2's and Mistral's first templates leave the space before [INST] to the tokenizer, whatever its scheme.
        wants_space = scheme == "always" or (scheme == "first" and text.startswith("[INST]"))
        if after_added and wants_space and not text.startswith(" "):
            text = " " + text
        return self.prepare()(text.replace(" ", SPACE))

    def __reduce__(self) -> tuple[type, tuple[Vocabulary, str]]:
        return type(self), (self.vocabulary, self.name)

    def __repr__(self) -> str:
        return f"Tokenizer({self.name!r}, {self.vocab_size} tokens)"


class AddedTokens:
    """Tokens, by their spelling, that are cut out of a text whole, longest first."""

    def __init__(self, vocabulary: Vocabulary, ids: dict[str, int]) -> None:
        self.vocabulary, self.ids = vocabulary, ids
        # Grouped by their first character, or every space of a text would try all of Gemma 3's 6,000.
        endings: dict[str, list[str]] = {}
        for spelling in sorted(self.ids, key=len, reverse=True):
            endings.setdefault(spelling[:1], []).append(re.escape(spelling[1:]))
        spellings = "|".join(f"{re.escape(first)}(?:{'|'.join(rest)})" for first, rest in endings.items())
        self.pattern = re.compile(f"({spellings or '(?!)'})")

    def split(self, text: str) -> list[str | int]:
        """Token ids, and the non-empty texts between them."""
        pieces = self.pattern.split(text)
        parts: list[str | int] = list(pieces)
        for at in range(1, len(pieces), 2):
            parts[at] = token = self.ids[pieces[at]]
            if token in self.vocabulary.strips_left:
                parts[at - 1] = str(parts[at - 1]).rstrip()
            if token in self.vocabulary.strips_right:
                parts[at + 1] = pieces[at + 1].lstrip()
        return [part for part in parts if part != ""]


def check_encodable(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"the text is not valid Unicode: it has the lone surrogate {text[error.start]!a} after "
            f"{text[max(0, error.start - 20) : error.start]!r}; check the encoding that it was read with"
        ) from None
