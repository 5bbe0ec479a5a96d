import json
import random
import struct
import tracemalloc
from contextlib import suppress

import gguf
import pytest

from jaxinfer.errors import JaxinferError, ModelError, UnsupportedError
from jaxinfer.loaders.open import describe
from jaxinfer.sources import gguf_header
from jaxinfer.sources.gguf_header import parse_header, read_header
from jaxinfer.sources.layout import Source
from jaxinfer.sources.safetensors_header import read_safetensors_header
from tests.tiny_models import GOLDEN

SAMPLE = GOLDEN / "qwen3-q8_0.gguf"
PLACEHOLDERS = [
    (b"", "is empty"),
    (b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>", "is a web page"),
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
]


def parse(data):
    return parse_header(lambda offset, count: bytes(data[offset : offset + count]), len(data), "sample")


def string(text):
    return struct.pack("<Q", len(text)) + text


def header(keys=(), tensors=(), version=3):
    return b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys)) + b"".join([*keys, *tensors]) + bytes(256)


def tensor(name, dimensions, kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(dimensions)}QIQ", len(dimensions), *dimensions, kind, offset)


@pytest.mark.parametrize("first_read", [9, 1 << 20])
def test_the_gguf_packages_reader_agrees(monkeypatch, first_read):
    monkeypatch.setattr(gguf_header, "_FIRST_READ", first_read)
    ours, theirs = read_header(SAMPLE), gguf.GGUFReader(SAMPLE)
    assert ours.metadata == {k: field.contents() for k, field in theirs.fields.items() if not k.startswith("GGUF.")}
    assert [(name, t.type.ggml_type, t.shape, t.offset, t.nbytes) for name, t in ours.tensors.items()] == [
        (t.name, t.tensor_type, tuple(t.shape[::-1]), t.data_offset, t.n_bytes) for t in theirs.tensors
    ]


def test_version_2_other_alignments_and_bytes_that_are_not_text():
    keys = [string(b"general.alignment") + struct.pack("<II", 4, 128), string(b"k") + b"\x08\0\0\0" + string(b"a\xff")]
    parsed = parse(header(keys, [tensor(b"t", [4, 2])], version=2))
    assert parsed.metadata["k"].encode(errors="surrogateescape") == b"a\xff"
    assert (parsed.tensors["t"].shape, parsed.tensors["t"].offset) == ((2, 4), 128)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        *PLACEHOLDERS,
        (b"PK\3\4" + bytes(40), "not a GGUF file"),
        (b"tjgg" + bytes(40), "came before GGUF"),
        (b"GG", "cut off inside its header"),
        (SAMPLE.read_bytes()[:3000], "cut off inside its header"),
        (SAMPLE.read_bytes()[:-1000], "cut off: it has"),
        (header(version=1), "version 1"),
        (header(version=3 << 24), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0), "tensors, over the limit"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 1 << 60), "keys, over the limit"),
        (header([struct.pack("<Q", 1 << 40)]), "in a string, over the limit"),
        (header([string(b"k") + struct.pack("<IIQ", 9, 0, 1 << 40)]), "values in 'k', over the limit"),
        (header([string(b"k") + struct.pack("<IIQQ", 9, 8, 1, 1 << 62)]), "bytes, over the limit"),
        (header([string(b"k") + struct.pack("<II", 9, 9)]), "nests arrays"),
        (header([string(b"k") + struct.pack("<I", 77)]), "unknown type 77"),
        (header([string(b"k") + struct.pack("<IB", 0, 1)] * 2), "appears twice"),
        (header([string(b"general.alignment") + struct.pack("<II", 4, 0)]), "not a power of two"),
        (header(tensors=[tensor(b"t", [4])] * 2), "appears twice"),
        (header(tensors=[tensor(b"t", [1] * 5)]), "5 dimensions"),
        (header(tensors=[tensor(b"t", [1 << 63, 2])]), "claims the shape"),
        (header(tensors=[tensor(b"t", [100], kind=12)]), "claims the shape"),
        (header(tensors=[tensor(b"t", [4], kind=99)]), "unknown type 99"),
        (header(tensors=[tensor(b"t", [4], offset=4)]), "multiple of 32"),
        (header(tensors=[tensor(b"a", [16]), tensor(b"b", [4], offset=32)]), "overlap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_gguf_is_named_for_what_it_is(tmp_path, data, message):
    (tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises((ModelError, UnsupportedError), match=message):
        read_header(tmp_path / "m.gguf")


def safetensors(data_bytes=16, **entry):
    table = json.dumps({"t": {"dtype": "F32", "shape": [4], "data_offsets": [0, 16], **entry}}).encode()
    return string(table) + bytes(data_bytes)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        *PLACEHOLDERS,
        (b"GGUF" + bytes(40), "not a safetensors file"),
        (safetensors()[:3], "cut off inside its header"),
        (safetensors()[:30], "cut off inside its header"),
        (safetensors(15), "cut off: it has"),
        (struct.pack("<Q", 1 << 50) + b"{}", "over the limit"),
        (string(b'{"t":' + b"[" * 5000), "nests deeper"),
        (string(b'{"t": 1}'), "damaged"),
        (safetensors(dtype="F8_E4M3"), "type 'F8_E4M3'"),
        (safetensors(shape=[5]), "damaged"),
        (safetensors(shape=[-2, -2]), "damaged"),
        (safetensors(data_offsets=[-16, 0]), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_safetensors_file_is_named_for_what_it_is(tmp_path, data, message):
    (tmp_path / "m").write_bytes(data)
    with pytest.raises((ModelError, UnsupportedError), match=message):
        read_safetensors_header(tmp_path / "m")


def test_fuzzed_headers_raise_only_our_errors_in_bounded_memory():
    clean, rng = SAMPLE.read_bytes(), random.Random(0)
    end = read_header(SAMPLE).data_start
    regions = [(0, clean.index(b"tokenizer.")), (clean.index(b"token_embd.weight") - 200, end), (0, end)]
    patches = [struct.pack("<Q", n) for n in (0, 1, 1 << 31, 1 << 40, 2**64 - 1)] + [b"\xff" * 4, b"\0" * 4]
    opened = 0
    tracemalloc.start()
    try:
        for _ in range(300):
            data = bytearray(clean)
            for _ in range(rng.randint(1, 2)):
                at, patch = rng.randrange(*rng.choice(regions)), rng.choice([rng.randbytes(1), rng.choice(patches)])
                data[at : at + len(patch)] = patch
            with suppress(JaxinferError):
                parsed = parse(data)
                assert all(end - 32 <= t.offset <= len(data) - t.nbytes for t in parsed.tensors.values())
                describe(Source("sample", headers=(parsed,)))
                opened += 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0 < opened < 150
    assert peak < 16 << 20
