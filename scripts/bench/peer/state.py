"""Gives a llama.cpp sequence a cache of random values, where a real prefill would take up to an hour.

A one-token state is stretched to the depth wanted. Its layout, little-endian, for a context of one sequence:
a header (magic, sequence, streams, cells); per cell (position, 1, sequence); (values transposed, layers, two
rotation sizes); then each layer's keys and each layer's values, as a 12-byte description and the rows.
"""

import ctypes
import io
import struct
import tempfile
from collections.abc import Iterator

import gguf
import numpy as np

from peer import PeerContext, lc

_DISTINCT_ROWS = 1024


def _stretch(one_token: bytes, depth: int) -> Iterator[bytes]:
    source = io.BytesIO(one_token)
    magic, sequence, streams, cells = struct.unpack("<4I", source.read(16))
    cell = struct.unpack("<3I", source.read(12))
    if (streams, cells, cell) != (1, 1, (0, 1, 0)):
        raise RuntimeError("this llama.cpp saves sequences in an unknown layout")
    yield struct.pack("<4I", magic, sequence, streams, depth)
    yield np.array([(position, 1, 0) for position in range(depth)], "<u4").tobytes()
    yield (geometry := source.read(16))
    transposed, layers = struct.unpack_from("<2I", geometry)

    noise: dict[tuple[int, int], bytes] = {}
    for index in range(2 * layers):
        yield (description := source.read(12))
        if transposed and index >= layers:
            kind, value_bytes, row_values = struct.unpack("<i2I", description)
            row_bytes = value_bytes * row_values
        else:
            kind, row_bytes = struct.unpack("<iQ", description)
        source.seek(row_bytes, io.SEEK_CUR)
        if (kind, row_bytes) not in noise:
            noise[kind, row_bytes] = _random_rows(gguf.GGMLQuantizationType(kind), row_bytes, depth)
        yield noise[kind, row_bytes]
    if source.tell() != len(one_token):
        raise RuntimeError("this llama.cpp saves sequences in an unknown layout")


def _random_rows(kind: gguf.GGMLQuantizationType, row_bytes: int, count: int) -> bytes:
    shape = gguf.quant_shape_from_byte_shape((_DISTINCT_ROWS, row_bytes), kind)
    rows = gguf.quantize(np.random.default_rng(0).standard_normal(shape, np.float32), kind)
    return rows[np.arange(count) % _DISTINCT_ROWS].tobytes()


def fill_randomly(context: PeerContext, depth: int) -> None:
    context.clear()
    context.prefill([0])
    one_token = (ctypes.c_uint8 * lc.llama_state_seq_get_size(context.handle, 0))()
    lc.llama_state_seq_get_data(context.handle, one_token, len(one_token), 0)
    context.clear()
    with tempfile.TemporaryFile() as file:  # gigabytes, which need not fit in memory beside the cache itself
        file.writelines(_stretch(bytes(one_token), depth))
        file.flush()
        state = np.memmap(file, np.uint8, "r")
        pointer = state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        if lc.llama_state_seq_set_data(context.handle, pointer, len(state), 0) != len(state):
            raise RuntimeError("llama.cpp refused the synthetic cache")
