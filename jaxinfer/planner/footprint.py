"""The bytes that a model takes at given sizes, by arithmetic alone."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import cache

from jaxinfer.backends.dispatch import Backend
from jaxinfer.cache.pool import abstract_state
from jaxinfer.config import CACHE_FORMATS, CacheFormat, ModelConfig
from jaxinfer.loaders.checkpoint import TensorInfo
from jaxinfer.loaders.held import held_tensors
from jaxinfer.loaders.shares import Split
from jaxinfer.models.parts.attention import Attention
from jaxinfer.pallas.tiles import DECODE_TOKENS
from jaxinfer.planner.budget import reserve_for
from jaxinfer.planner.memory_plan import Sizes
from jaxinfer.quant.array import abstract_array
from jaxinfer.quant.tpu_layout import retiled_bytes
from jaxinfer.sharding import SHORT_STEP

EMBEDDING = "token_embd.weight"
STREAM_PAGES = 256  # host pages of one slot that cross to the device together in prefill
# These follow the compiler's figures, and scripts/check/memory.py holds them to those.
LOGIT_COPIES, CPU_LOGIT_COPIES = 6, 2  # arrays of the logits' size that sampling needs at once
DECODE_SPLITS = 33  # the partial attention results that a GPU keeps in a decode step


def layer_of(name: str) -> int | None:
    return int(name.split(".")[1]) if name.startswith("blk.") else None


@cache
def tensor_bytes(info: TensorInfo, layout: str) -> int:
    if len(info.shape) == 1:
        return 4 * info.shape[0]
    planes = abstract_array(info.format, layout, 1, *info.shape).planes
    return sum(math.prod(plane.shape) * plane.dtype.itemsize for plane in planes)


def _held_bytes(config: ModelConfig, tensors: Mapping[str, TensorInfo], backend: Backend) -> tuple[int, list[int], int]:
    """Of all weights, of each layer, and of an embedding that can leave the device."""
    sizes = {name: tensor_bytes(info, backend.kernels.layout) for name, info in held_tensors(tensors, backend).items()}
    by_layer: Counter[int | None] = Counter()
    for name, size in sizes.items():
        by_layer[layer_of(name)] += size
    embedding = sizes[EMBEDDING] if "output.weight" in sizes else 0  # a tied table is also the output matrix
    return by_layer.total(), [by_layer[layer] for layer in range(config.layers)], embedding


class Footprint:
    """For a model that is split over several `devices`, every figure and `config` are one device's."""

    def __init__(
        self, config: ModelConfig, tensors: Mapping[str, TensorInfo], backend: Backend, on_cpu: bool, devices: int = 1
    ) -> None:
        if devices > 1:
            split = Split(config, tensors, devices)
            config, tensors = split.config, split.tensors
        self.config, self.on_cpu, self.devices = config, on_cpu, devices
        self._attention = [part for part in config.parts if isinstance(part, Attention)]
        self._row_bytes = sum(4 * slots * math.prod(geometry.shape) for geometry, slots in config.rows.items())
        layout = self._layout = backend.kernels.layout
        self.weights, self.layers, self.embedding = _held_bytes(config, tensors, backend)
        self.head = self.weights - sum(self.layers)
        # The host computes with its own types and layout. Unless the device reads those, it keeps a copy to stream.
        self._streams_a_copy = layout not in ("cpu", "gguf")
        host = backend if on_cpu and not self._streams_a_copy else Backend("cpu")
        _, self._host_layers, self._host_embedding = _held_bytes(config, tensors, host)

    def device(self, sizes: Sizes) -> dict[str, int]:
        format = sizes.format
        per_sequence = format.tail_bytes(self.config) + self._row_bytes + self._retiled(format, 0, 1)
        return {
            "weights": self.weights - sum(self.layers[: sizes.host_layers]) - self.embedding * sizes.host_embedding,
            "cache": sizes.device_pages * self.device_page_bytes(format) + sizes.rows * per_sequence,
            "scratch": self._scratch(sizes),
            "logits": self._logits(sizes),
            "reserve": 0 if self.on_cpu else reserve_for(self.devices),
        }

    def device_page_bytes(self, format: CacheFormat) -> int:
        return format.page_bytes(self.config) + self._retiled(format, 1, 0)

    def _retiled(self, format: CacheFormat, pages: int, sequences: int) -> int:
        return (
            retiled_bytes(abstract_state(self.config, format, pages, sequences).pools) if self._layout == "tpu" else 0
        )

    def host(self, sizes: Sizes) -> dict[str, int]:
        own, copies = (sum(layers[: sizes.host_layers]) for layers in (self._host_layers, self.layers))
        return {
            "weights": own + copies * self._streams_a_copy + self._host_embedding * sizes.host_embedding,
            "cache": sizes.host_pages * sizes.format.page_bytes(self.config),
        }

    def read_per_token(self, sizes: Sizes) -> tuple[int, int]:
        """Bytes of weights that one decode step reads on the device, and on the host."""
        on_device = sum(self.layers[sizes.host_layers :]) * self.config.num_loops + self.head - self.embedding
        return on_device, sum(self._host_layers[: sizes.host_layers]) * self.config.num_loops

    def _activations(self, sizes: Sizes, tokens: int) -> int:
        """The stream's copies, and what the largest part holds."""
        config = self.config
        largest = max(part.activations() for part in config.parts)
        if not self.on_cpu:  # attention keeps two partial results as well
            largest = max(largest, *(part.activations() + 2 * part.heads * part.head_dim for part in self._attention))
        floats = (3 + config.num_loops) * config.width + largest
        if sizes.host_pages or sizes.host_layers:  # separate programs cannot reuse the buffers of q, k and v
            floats += max((part.heads + 2 * part.kv_heads) * part.head_dim for part in self._attention)
        if self.devices > 1:  # the partial sums that `add_up` gathers
            floats += config.width * (2 if tokens > SHORT_STEP and tokens % self.devices == 0 else self.devices)
        return 4 * tokens * floats

    def _scratch(self, sizes: Sizes) -> int:
        """Prefill and sampling take turns, so this is what the larger of them needs beside the logits' account."""
        config = self.config
        split_tokens = 0 if self.on_cpu else min(sizes.logit_rows, DECODE_TOKENS)
        splits = 4 * DECODE_SPLITS * split_tokens * max(part.heads * part.head_dim for part in self._attention)
        decode = self._activations(sizes, sizes.logit_rows) + splits + 4 * sizes.chunk * config.width
        prefill = self._activations(sizes, sizes.chunk) + self._staging(sizes)
        tables = 4 * sizes.logit_rows * sizes.table_pages * (1 + -(-sizes.host_pages // STREAM_PAGES))
        return max(decode, prefill - self._logits(sizes)) + tables + self._sampling_settings(sizes)

    def _staging(self, sizes: Sizes) -> int:
        """Two blocks of pages and two layers: one in use while the next arrives."""
        format, pages = sizes.format, min(STREAM_PAGES, sizes.host_pages)
        tail = CACHE_FORMATS["f16"].slot_bytes if pages and format.quantized else lambda geometry: 0
        block = max(pages * format.slot_bytes(geometry) + tail(geometry) for geometry in self.config.pools)
        return 2 * (block + max(self.layers[: sizes.host_layers], default=0))

    def _logits(self, sizes: Sizes) -> int:
        return 4 * sizes.logit_rows * self.config.vocab_size * (CPU_LOGIT_COPIES if self.on_cpu else LOGIT_COPIES)

    def _sampling_settings(self, sizes: Sizes) -> int:
        """Each row's history and token mask: blank ones for each size of batch, and a step's own."""
        if self.on_cpu:  # what is never written takes no memory there
            return 0
        return 3 * sizes.logit_rows * (4 * sizes.tokens_in(sizes.table_pages) + self.config.vocab_size // 8)
