"""Text to token ids and back, in the fields of both llama.cpp's and vLLM's servers, and Anthropic's count."""

from collections.abc import Mapping
from typing import Any

from jaxinfer.engine.requests import Prompts
from jaxinfer.errors import InputError, ModelError
from jaxinfer.protocol.anthropic import messages_call
from jaxinfer.protocol.calls import chat_call
from jaxinfer.protocol.fields import Json, required, stated, typed, unknown_fields
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.tokenizer import NO_TOKENIZER, Tokenizer

MAX_SPELT_TOKENS = 1 << 20  # their text can be a hundred times the size of the request
_TEXT_FIELDS = {"model", "content", "prompt", "add_special", "add_special_tokens", "parse_special", "with_pieces"}


def tokenize(
    body: Json, prompts: Prompts, defaults: SamplingParams, template_args: Mapping[str, Any]
) -> tuple[Json, list[str]]:
    """The reply, and the fields that were ignored."""
    body = stated(body)
    if len(body.keys() & {"content", "prompt", "messages"}) != 1:
        raise InputError('give one of content, prompt and messages, such as {"content": "Hello"}')
    if "messages" in body:
        call = chat_call(body | {"with_pieces": None}, defaults, template_args)
        ids, ignored = call.chat_ids(prompts), call.ignored
    else:
        # llama.cpp's `content` gets no BOS unless it asks, and vLLM's `prompt` does.
        text = required(body, "prompt" if "prompt" in body else "content", str, "the request")
        add_special = typed(body, "add_special", bool, typed(body, "add_special_tokens", bool, "prompt" in body))
        ignored, special = unknown_fields(body, _TEXT_FIELDS), typed(body, "parse_special", bool, True)
        ids = prompts.tokenizer.encode(text, add_bos=None if add_special else False, special=special)
    tokens = _with_pieces(ids, prompts.tokenizer) if typed(body, "with_pieces", bool, False) else ids
    return {"tokens": tokens, "count": len(ids), "max_model_len": prompts.context}, ignored


def detokenize(body: Json, prompts: Prompts) -> tuple[Json, list[str]]:
    """The reply, and the fields that were ignored. Unlike `decode`, it spells out control tokens."""
    ids, tokenizer = required(body, "tokens", list, "the request"), prompts.tokenizer
    if not tokenizer.vocab_size:
        raise ModelError(NO_TOKENIZER.format(tokenizer.name))
    if not all(type(token) is int for token in ids):
        raise InputError(f"tokens must be a flat list of integer token ids, not {ids!r:.60}")
    data = b"".join(_spelt(prompts.token_ids(ids) if ids else [], tokenizer))
    text = (data if tokenizer.vocabulary.space_prefix == "never" else data.removeprefix(b" ")).decode(errors="replace")
    return {"content": text, "prompt": text}, unknown_fields(stated(body), {"model", "tokens"})


def count_tokens(
    body: Json, prompts: Prompts, defaults: SamplingParams, template_args: Mapping[str, Any]
) -> tuple[Json, list[str]]:
    """For a request of Anthropic's: the reply, and the fields that were ignored."""
    call = messages_call(body, defaults, template_args)
    return {"input_tokens": len(call.chat_ids(prompts))}, call.ignored


def _with_pieces(ids: list[int], tokenizer: Tokenizer) -> list[Json]:
    def piece(data: bytes) -> str | list[int]:
        try:
            return data.decode()
        except UnicodeDecodeError:
            return list(data)

    return [{"id": token, "piece": piece(data)} for token, data in zip(ids, _spelt(ids, tokenizer), strict=True)]


def _spelt(ids: list[int], tokenizer: Tokenizer) -> list[bytes]:
    if len(ids) > MAX_SPELT_TOKENS:
        raise InputError(f"there are {len(ids):,} tokens to spell, and the limit is {MAX_SPELT_TOKENS:,}; send fewer")
    return list(map(tokenizer.token_bytes, ids))
