"""Merging by score, through the `sentencepiece` library, and the protobuf file that describes it."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxinfer.errors import ModelError, UnsupportedError, warn_once
from jaxinfer.sources.files import read_bytes
from jaxinfer.text.tokenizer.vocabulary import BYTE_TOKEN, MAX_TOKENS, TokenType, Vocabulary

# Field numbers in sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE, _BPE = 3, 2
_CHARACTER_MAP, _DUMMY_PREFIX = 2, 3
# A trainer with model_type BPE and byte_fallback; a normalizer that adds no prefix and keeps every space.
_PLAIN_BPE = b"\x12\x05\x18\x02\x98\x02\x01" + b"\x1a\x04\x18\x00\x20\x00"
_FLOAT, _LARGEST_FLOAT = struct.Struct("<f"), 3.4e38


@dataclass(frozen=True)
class Pieces:
    tokens: list[str]
    scores: list[float]
    types: list[int]
    dummy_prefix: bool


def read_model(path: Path) -> Pieces:
    """Parsed here because the library does not tell which pieces are user-defined."""
    tokens, scores, types = [], [], []
    settings: dict[int, dict[int, Any]] = {_TRAINER: {}, _NORMALIZER: {}}
    try:
        for number, value in _fields(read_bytes(path)):
            if number == _PIECES:
                token, score, kind = _read_piece(value)
                tokens.append(token)
                scores.append(score)
                types.append(kind)
            elif number in settings:
                settings[number].update(_fields(value))
        if not 0 < len(tokens) <= MAX_TOKENS or not settings[_TRAINER] or not set(types) <= set(TokenType):
            raise ValueError
    except (ValueError, LookupError, TypeError, AttributeError, struct.error):
        raise ModelError(
            f"{path} is not a whole SentencePiece model; download it again, or add the model's tokenizer.json"
        ) from None
    if settings[_TRAINER].get(_MODEL_TYPE) != _BPE or settings[_NORMALIZER].get(_CHARACTER_MAP):
        raise UnsupportedError(f"{path} is a Unigram or normalizing SentencePiece model; only plain BPE is supported")
    return Pieces(tokens, scores, types, bool(settings[_NORMALIZER].get(_DUMMY_PREFIX, True)))


def build_encoder(vocabulary: Vocabulary, name: str) -> Callable[[str], list[int]]:
    """An encoder of text that holds no added token. It adds no space prefix."""
    import sentencepiece

    tokens, scores = vocabulary.tokens, vocabulary.scores or [0.0] * len(vocabulary.tokens)
    byte_ids, normal = {}, {}
    for index, kind in enumerate(vocabulary.types):
        if kind == 1:
            normal[tokens[index]] = index
        elif kind == TokenType.BYTE and (match := BYTE_TOKEN.fullmatch(tokens[index])):
            byte_ids[int(match[1], 16)] = index

    # The library insists on an unknown piece, all 256 bytes and no duplicates, so it gets a numbering of its own.
    reserved = {"<unk>": TokenType.UNKNOWN} | {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    normal = {token: index for token, index in normal.items() if token and token not in reserved and "\0" not in token}
    pieces = [_piece(token, 0.0, kind) for token, kind in reserved.items()]
    pieces += [_piece(token, scores[index], 1) for token, index in normal.items()]
    our_ids = [-1, *(byte_ids.get(byte, -1) for byte in range(256)), *normal.values()]
    try:
        processor = sentencepiece.SentencePieceProcessor(model_proto=b"".join(pieces) + _PLAIN_BPE)
    except (RuntimeError, OSError, ValueError) as error:
        raise ModelError(f"the tokenizer of {name} is damaged ({error!s:.200}); download it again") from None

    def encode(text: str) -> list[int]:
        ids = [our_ids[piece] for piece in processor.encode(text)]
        if -1 not in ids:
            return ids
        warn_once(f"the vocabulary of {name} has no token for some bytes of this text; they are lost")
        return [known for token in ids if (known := token if token >= 0 else vocabulary.unk_id) is not None]

    return encode


def _read_piece(data: bytes) -> tuple[str, float, int]:
    # Nearly every piece is a short text, a score and at most a type; going straight to them halves the time to load.
    end = 2 + data[1]
    if data[0] == 0x0A and end < 130 and data[end : end + 1] == b"\x15" and data[end + 5 :] in (b"", b"\x18\x01"):
        return data[2:end].decode(), _FLOAT.unpack_from(data, end + 1)[0], 1
    piece = dict(_fields(data))
    return piece[_TEXT].decode(), _FLOAT.unpack(piece.get(_SCORE, bytes(4)))[0], piece.get(_TYPE, 1)


def _piece(token: str, score: float, kind: int) -> bytes:
    text = token.encode(errors="surrogateescape")
    score = max(-_LARGEST_FLOAT, min(score, _LARGEST_FLOAT))  # a GGUF may hold float64
    body = b"\x0a%b%b\x15%b\x18%c" % (_varint(len(text)), text, _FLOAT.pack(score), kind)
    return b"\x0a%b%b" % (_varint(len(body)), body)


def _varint(value: int) -> bytes:
    return b"%c" % value if value < 128 else b"%c" % (value & 127 | 128) + _varint(value >> 7)


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """A protobuf message's fields: integers as such, everything else as bytes."""
    at, end = 0, len(data)
    while at < end:
        key, at = _read_varint(data, at)
        wire_type = key & 7
        if wire_type == 0:
            number, at = _read_varint(data, at)
            yield key >> 3, number
            continue
        size, at = _read_varint(data, at) if wire_type == 2 else ({1: 8, 5: 4}[wire_type], at)
        if at + size > end:
            raise ValueError
        yield key >> 3, data[at : at + size]
        at += size


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    if data[at] < 128:
        return data[at], at + 1
    value = 0
    for count in range(10):
        value |= (data[at + count] & 127) << 7 * count
        if data[at + count] < 128:
            return value, at + count + 1
    raise ValueError
