"""Cuts a checkpoint into a share for each device. It cuts GGUF blocks, before repacking, so any layout can follow."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxinfer.config import ModelConfig
from jaxinfer.errors import InputError, UnsupportedError
from jaxinfer.layer_spec import COLUMNS, ROWS, LayerSpec, Part
from jaxinfer.loaders.checkpoint import TensorInfo
from jaxinfer.loaders.streaming import StreamingCheckpoint
from jaxinfer.models.spec import declared_tensors, role_of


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
    heads = math.gcd(*(geometry.kv_heads for geometry in config.pools))
    return [count for count in range(1, heads + 1) if heads % count == 0]


def check_count(config: ModelConfig, devices: int) -> None:
    if config.rows and devices > 1:
        raise UnsupportedError(
            f"{config.architecture} has recurrent layers, which are not split over devices; use replicas= instead"
        )
    if devices not in (counts := device_counts(config)):
        raise InputError(
            f"devices={devices} does not divide this model's {config.kv_heads} key and value heads; the counts that do "
            f"are {', '.join(map(str, counts))}. `replicas` puts whole copies on any number of devices"
        )


class Split:
    """Where a model is cut. The `tensors` and the parts in `config` have the sizes of one share."""

    def __init__(self, config: ModelConfig, tensors: Mapping[str, TensorInfo], devices: int) -> None:
        check_count(config, devices)

        whole = declared_tensors(config)
        # Layers may differ in format, so a role's columns are cut to suit the longest block that any of them has.
        blocks: dict[str, int] = {}
        for name, info in tensors.items():
            if whole[name].split == COLUMNS:
                blocks[role_of(name)] = max(blocks.get(role_of(name), 1), info.format.block_values)

        def share(part: Part) -> Part:
            return part.share(devices, max(blocks.get(role_of(name), 1) for name in part.tensors(config.width)))

        layers = tuple(LayerSpec(*map(share, spec)) for spec in config.layer_specs)
        self.config, self.devices = replace(config, layer_specs=layers), devices
        own = declared_tensors(replace(self.config, vocab_size=-(-config.vocab_size // devices)))
        self.cuts: dict[str, Cut] = {}  # a bias has its matrix's; every device has all of a tensor without one
        for name in tensors:
            if (axis := own[name].split) is not None:
                stride, block = own[name.replace(".bias", ".weight")].shape[axis], blocks.get(role_of(name), 1)
                # Heads cannot move to suit the blocks, so a block in which two devices' heads meet is on both.
                size = max(_round_up(device * stride % block + stride, block) for device in range(devices))
                self.cuts[name] = Cut(axis, stride, size, block)
        self.tensors = {name: self._shared(info, self.cuts.get(name)) for name, info in tensors.items()}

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
        cut, info = self._split.cuts.get(name), self.tensors[name]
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
