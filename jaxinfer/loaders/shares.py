"""Cuts a checkpoint into a share for each device. It cuts GGUF blocks, before repacking, so any layout can follow."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxinfer.config import ModelConfig
from jaxinfer.errors import InputError
from jaxinfer.loaders.checkpoint import TensorInfo
from jaxinfer.loaders.streaming import StreamingCheckpoint

ROWS, COLUMNS = 0, 1


class Cut(NamedTuple):
    """A device's part of one axis. What lies past the axis's end is zeros, so that all shares have one shape."""

    axis: int
    stride: int
    size: int
    block: int = 1  # the part starts at a multiple of this

    def of(self, device: int) -> slice:
        start = device * self.stride // self.block * self.block
        return slice(start, start + self.size)


def device_counts(config: ModelConfig) -> list[int]:
    """The numbers of devices that this model can be split over."""
    return [count for count in range(1, config.kv_heads + 1) if config.kv_heads % count == 0]


def check_count(config: ModelConfig, devices: int) -> None:
    if devices not in (counts := device_counts(config)):
        raise InputError(
            f"devices={devices} does not divide this model's {config.kv_heads} key and value heads; the counts that do "
            f"are {', '.join(map(str, counts))}. `replicas` puts whole copies on any number of devices"
        )


class Split:
    """Where a model is cut. `config` and `tensors` have the sizes of one share."""

    def __init__(self, config: ModelConfig, tensors: Mapping[str, TensorInfo], devices: int) -> None:
        check_count(config, devices)

        def block(role: str) -> int:
            return max(info.format.block_values for name, info in tensors.items() if name.endswith(f".{role}.weight"))

        queries, keys = (heads // devices * config.head_dim for heads in (config.heads, config.kv_heads))
        inner = _round_up(-(-config.ffn_width // devices), block("ffn_down"))
        words = -(-config.vocab_size // devices)
        # Heads cannot move to suit the blocks, so a block in which two devices' heads meet is on both.
        mixed = block("attn_output")
        covered = max(_round_up(device * queries % mixed + queries, mixed) for device in range(devices))
        rows = {"attn_q": queries, "attn_k": keys, "attn_v": keys, "ffn_gate": inner, "ffn_up": inner}
        rows |= {"token_embd": words, "output": words}
        self._cuts = {role: Cut(ROWS, size, size) for role, size in rows.items()}
        self._cuts |= {"attn_output": Cut(COLUMNS, queries, covered, mixed), "ffn_down": Cut(COLUMNS, inner, inner)}
        self.devices = devices
        self.config = replace(
            config, heads=config.heads // devices, kv_heads=config.kv_heads // devices, ffn_width=inner
        )
        self.tensors = {name: self._shared(info, self.cut(name)) for name, info in tensors.items()}

    def cut(self, name: str) -> Cut | None:
        """A bias has its matrix's cut. None: every device has the whole tensor."""
        return self._cuts.get(name.split(".")[-2])

    @staticmethod
    def _shared(info: TensorInfo, cut: Cut | None) -> TensorInfo:
        shape = tuple(cut.size if cut and axis == cut.axis else size for axis, size in enumerate(info.shape))
        return replace(info, shape=shape)


class Share:
    """One device's part as a `Checkpoint`. It reads only its own rows, and quantizes only its own columns."""

    def __init__(self, whole: StreamingCheckpoint, split: Split, device: int) -> None:
        self._whole, self._split, self._device = whole, split, device
        self.config, self.tensors = whole.config, split.tensors

    def read(self, name: str) -> Iterator[np.ndarray]:
        cut, info = self._split.cut(name), self.tensors[name]
        if cut is None:
            yield from self._whole.read(name)
        elif len(info.shape) == 1:
            (row,) = self._whole.read(name)
            # Products over cut columns are added up, so their bias is on one device alone.
            own = cut.of(self._device) if cut.axis == ROWS else slice(0 if self._device else None)
            yield _padded(row.view(np.float32)[:, own], 1, info.shape[0]).view(np.uint8)
        else:
            yield from self._matrix(name, cut, info)

    def _matrix(self, name: str, cut: Cut, info: TensorInfo) -> Iterator[np.ndarray]:
        rows, columns = (cut.of(self._device) if axis == cut.axis else slice(None) for axis in (ROWS, COLUMNS))
        stored = [
            range(size)[part] for size, part in zip(self._whole.tensors[name].shape, (rows, columns), strict=True)
        ]
        row_bytes = info.format.row_bytes(info.shape[1])
        if not all(stored):
            yield np.zeros((info.shape[0], row_bytes), np.uint8)
            return
        left, blank = len(stored[ROWS]), info.shape[0] - len(stored[ROWS])
        for chunk in self._whole.read(name, rows, columns):
            left -= len(chunk)
            yield _padded(chunk, len(chunk) + (0 if left else blank), row_bytes)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _padded(array: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Zero bytes are zero weights in every format."""
    if array.shape == (rows, columns):
        return np.ascontiguousarray(array)
    return np.pad(array, ((0, rows - array.shape[0]), (0, columns - array.shape[1])))
