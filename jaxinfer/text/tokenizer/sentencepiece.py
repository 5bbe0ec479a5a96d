"""Merging by score, through the `sentencepiece` library, and the protobuf file that describes it."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxinfer.errors import ModelError, UnsupportedError, warn_once
from jaxinfer.sources.files import read_bytes
from jaxinfer.text.tokenizer.vocabulary import BYTE_TOKEN, MAX_TOKENS, TokenType, Vocabulary

_LARGEST_FLOAT = 3.4e38
_UNUSABLE = re.compile("[\0\ud800-\udfff]")  # the library refuses NUL, and no text matches bytes that are not UTF-8


def _schema() -> Any:
    from sentencepiece import sentencepiece_model_pb2  # only these tokenizers pay for the import

    return sentencepiece_model_pb2


def read_model(path: Path) -> tuple[dict[str, Any], bool]:
    """Fields of a `Vocabulary`, and whether it puts a space before a text.

    It is read as a protobuf, because the library's processor does not tell which pieces are user-defined.
    """
    from google.protobuf.message import DecodeError

    proto = _schema()
    damaged = ModelError(
        f"{path} is not a whole SentencePiece model; download it again, or add the model's tokenizer.json"
    )
    try:
        model = proto.ModelProto.FromString(read_bytes(path))
    except (DecodeError, UnicodeDecodeError):
        raise damaged from None
    pieces = list(model.pieces)
    tokens = [piece.piece for piece in pieces]
    all_text = all(token and isinstance(token, str) for token in tokens)  # invalid UTF-8 arrives as bytes
    if not 0 < len(tokens) <= MAX_TOKENS or not all_text or not model.HasField("trainer_spec"):
        raise damaged
    if model.trainer_spec.model_type != proto.TrainerSpec.BPE or model.normalizer_spec.precompiled_charsmap:
        raise UnsupportedError(f"{path} is a Unigram or normalizing SentencePiece model; only plain BPE is supported")
    scores, types = [piece.score for piece in pieces], [piece.type for piece in pieces]
    return {"tokens": tokens, "scores": scores, "types": types}, model.normalizer_spec.add_dummy_prefix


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
    normal = {text: id for text, id in normal.items() if text and text not in reserved and not _UNUSABLE.search(text)}
    model = _schema().ModelProto(
        trainer_spec={"model_type": "BPE", "byte_fallback": True},
        normalizer_spec={"add_dummy_prefix": False, "remove_extra_whitespaces": False},
    )
    for token, kind in reserved.items():
        model.pieces.add(piece=token, type=kind)
    for token, index in normal.items():  # a GGUF may hold float64 scores
        model.pieces.add(piece=token, score=max(-_LARGEST_FLOAT, min(scores[index], _LARGEST_FLOAT)))
    our_ids = [-1, *(byte_ids.get(byte, -1) for byte in range(256)), *normal.values()]
    try:
        processor = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
    except (RuntimeError, OSError, ValueError) as error:
        raise ModelError(f"the tokenizer of {name} is damaged ({error!s:.200}); download it again") from None

    def encode(text: str) -> list[int]:
        ids = [our_ids[piece] for piece in processor.encode(text)]
        if -1 not in ids:
            return ids
        warn_once(f"the vocabulary of {name} has no token for some bytes of this text; they are lost")
        return [known for token in ids if (known := token if token >= 0 else vocabulary.unk_id) is not None]

    return encode
