"""Ways to damage bytes, JSON values and GGUF files. Most keep the outer form, so that the damage gets past it."""

import json
import math
import struct
from random import Random
from typing import Any

from jaxinfer.sources.ggml_types import GGML_TYPES
from jaxinfer.sources.gguf_header import DEFAULT_ALIGNMENT, Header

INTEGERS = [-(1 << 63), -1, 0, 1, 2, 3, 63, 64, 255, 1 << 16, 1 << 20, (1 << 31) - 1, 1 << 31, 1 << 40, (1 << 63) - 1]
FLOATS = [-1.0, 0.0, 1e-40, 1e-29, 0.5, 1.0, 2.0, 1e29, 1e300, math.inf, -math.inf, math.nan]
TEXTS = ["", " ", "\0", "\udcff", "<s>", "<0x00>", "<|im_end|>", "a b", "▁", "{{", "{{ 1 // 0 }}", "../x", "x" * 5000]
TEXTS += ["llama", "gpt2", "yarn", "linear", "error", "q3", "xla", "host", "2001-02-30"]
_PATCHES = [struct.pack(code, n % (1 << bits)) for code, bits in (("<I", 32), ("<Q", 64)) for n in INTEGERS]
_PATCHES += [b"\x00\x7c", b"\xff\x7b", b"\n", b"\t", b'"', b"[" * 2000, b"9" * 5000]  # f16's infinity and its largest


def damage_bytes(data: bytes, draw: Random, start: int = 0, end: int | None = None) -> bytes:
    """Overwrites, inserts, removes, repeats or cuts, between `start` and `end`."""
    at = draw.randint(start, len(data) if end is None else end)
    patch = draw.choice([draw.randbytes(1), draw.choice(_PATCHES)])
    kinds = [(patch, len(patch)), (patch, 0), (b"", draw.randint(1, 200)), (data[at : at + 200], 0), (b"", len(data))]
    ((new, removed),) = draw.choices(kinds, [8, 1, 1, 1, 1])
    return data[:at] + new + data[at + removed :]


def overwrite(data: bytes, draw: Random, start: int) -> bytes:
    """Fills a run after `start` with noise, NaN, infinity or the largest float, and keeps the length."""
    at = draw.randrange(start, len(data))
    size = min(draw.choice([2, 64, 4096, len(data)]), len(data) - at)
    fill = draw.choice([draw.randbytes(size), b"\xff", b"\0", b"\x7c", b"\x7b", b"\x7f"])
    return data[:at] + (fill * -(-size // len(fill)))[:size] + data[at + size :]


def odd_scalar(like: Any, draw: Random) -> Any:
    """Mostly of the type of `like`, which passes more checks."""
    if type(like) is int and draw.random() < 0.3:
        return draw.choice([like - 1, like + 1, 2 * like, like // 2])
    same = {int: INTEGERS, float: FLOATS, str: TEXTS, bool: [True, False]}
    return draw.choice(same.get(type(like), INTEGERS) if draw.random() < 0.7 else draw.choice([*same.values()]))


def damage_value(value: Any, draw: Random) -> Any:
    """A copy of a JSON value in which one part is changed, removed or repeated."""
    if not isinstance(value, dict | list) or not value or draw.random() < 0.08:
        other = [None, [], {}, [value], {"type": value}, 10**400]
        return odd_scalar(value, draw) if draw.random() < 0.75 else draw.choice(other)
    copy: Any = value.copy()
    key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (chance := draw.random()) < 0.1:
        del copy[key]
    elif chance < 0.2 and isinstance(value, dict):
        copy[draw.choice(TEXTS)] = copy.pop(key)
    elif chance < 0.2:
        copy[key] = draw.choice(value)
    else:
        copy[key] = damage_value(value[key], draw)
    return copy


def damage_json(data: bytes, draw: Random) -> bytes:
    if draw.random() < 0.15:
        return damage_bytes(data, draw)
    value = json.loads(data)
    for _ in range(draw.choice([1, 1, 2])):
        value = damage_value(value, draw)
    return json.dumps(value).encode()


def damage_gguf(header: Header, data: bytes, draw: Random) -> bytes:
    """A well-formed file whose keys or tensor table say something else."""
    keys, family = dict(header.metadata), header.metadata["general.architecture"]
    table = {
        name: [list(t.shape[::-1]), t.type.ggml_type, t.offset - header.data_start]
        for name, t in header.tensors.items()
    }
    for _ in range(draw.choice([1, 1, 2])):
        if (chance := draw.random()) < 0.3:
            key, like = draw.choice(list(_OPTIONAL_KEYS.items()))
            keys[key.replace("*", family)] = odd_scalar(like, draw)
        elif chance < 0.35:
            del keys[draw.choice(list(keys))]
        elif chance < 0.85:
            key = draw.choice([key for key in keys for _ in range(4 if isinstance(keys[key], list) else 1)])
            keys[key] = _damage_key(keys[key], draw)
        else:
            entry, field = draw.choice(list(table.values())), draw.randrange(3)
            sizes = [n for n in INTEGERS if n >= 0]
            shapes = [entry[0][::-1], [*entry[0], 1], [*entry[0][1:], draw.choice(sizes)]]
            entry[field] = draw.choice([shapes, list(GGML_TYPES), sizes][field])
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(table), len(keys))]
    parts += [_packed(key)[1] + struct.pack("<I", _packed(v)[0]) + _packed(v)[1] for key, v in keys.items()]
    for name, (shape, kind, offset) in table.items():
        parts += [_packed(name)[1], struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)]
    front = b"".join(parts)
    return front + bytes(-len(front) % DEFAULT_ALIGNMENT) + data[header.data_start :]


_OPTIONAL_KEYS = {
    **dict.fromkeys(("*.attention.sliding_window", "*.num_loops", "*.vocab_size", "split.count", "split.no"), 2),
    **{f"*.rope.scaling.{name}": 2.0 for name in ("factor", "attn_factor", "yarn_beta_fast", "yarn_beta_slow")},
    **{f"general.sampling.{name}": 0.5 for name in ("temp", "top_k", "top_p", "min_p", "typical_p", "penalty_repeat")},
    **{f"tokenizer.ggml.{role}_token_id": 5 for role in ("bos", "eos", "eot", "unknown", "padding")},
    **dict.fromkeys(("*.rope.scaling.type", "tokenizer.chat_template", "tokenizer.ggml.pre", "general.name"), ""),
    **dict.fromkeys(("tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_space_prefix"), True),
}


def _damage_key(value: Any, draw: Random) -> Any:
    """A GGUF array holds one type."""
    if not isinstance(value, list) or not value:
        return odd_scalar(value, draw) if draw.random() < 0.9 else [value] * draw.randrange(3)
    at, new = draw.randrange(len(value)), odd_scalar(value[0], draw)
    if type(new) is not type(value[0]):
        return draw.choice([new, [new] * len(value), value[:at]])
    count = draw.choice([1, 1, len(value) - at])
    return [*value[:at], *[draw.choice([new, draw.choice(value)])] * count, *value[at + count :]]


def _packed(value: Any) -> tuple[int, bytes]:
    """GGUF's type and bytes. The `gguf` package's writer refuses much of what is wanted here."""
    if isinstance(value, list):
        items = list(map(_packed, value))
        return 9, struct.pack("<IQ", items[0][0] if items else 8, len(items)) + b"".join(data for _, data in items)
    if isinstance(value, str):
        text = value.encode(errors="surrogateescape")
        return 8, struct.pack("<Q", len(text)) + text
    if type(value) is int:
        return 11, struct.pack("<Q", value % (1 << 64))
    return (7, struct.pack("?", value)) if type(value) is bool else (12, struct.pack("<d", value))
