"""The bytes that a model takes at given sizes, by arithmetic alone."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import cache

from jaxinfer.config import ModelConfig
from jaxinfer.loaders.checkpoint import TensorInfo
from jaxinfer.ops.dispatch import Backend
from jaxinfer.quant.array import abstract_array
from jaxinfer.runtime.budget import DRIVER_RESERVE
from jaxinfer.runtime.memory_plan import Sizes

EMBEDDING = "token_embd.weight"
STREAM_PAGES = 256  # host pages of one slot that cross to the device together in prefill


def layer_of(name: str) -> int | None:
    return int(name.split(".")[1]) if name.startswith("blk.") else None


@cache
def tensor_bytes(info: TensorInfo, layout: str) -> int:
    if len(info.shape) == 1:
        return 4 * info.shape[0]
    planes = abstract_array(info.format, layout, 1, *info.shape).planes
    return sum(math.prod(plane.shape) * plane.dtype.itemsize for plane in planes)


class Footprint:
    def __init__(self, config: ModelConfig, tensors: Mapping[str, TensorInfo], backend: Backend, on_cpu: bool) -> None:
        self.config, self.on_cpu = config, on_cpu
        layout = backend.kernels.layout
        by_layer: Counter[int | None] = Counter()
        for name, info in tensors.items():
            by_layer[layer_of(name)] += tensor_bytes(info, layout)
        self.weights = by_layer.total()
        self.layers = [by_layer[layer] for layer in range(config.layers)]
        self.head = by_layer[None]
        # A tied table is also the output matrix, so it cannot leave the device.
        self.embedding = tensor_bytes(tensors[EMBEDDING], layout) if "output.weight" in tensors else 0
        self.host_layer_copies = 1 if layout in ("cpu", "gguf") else 2  # one layout to compute with, one to stream

    def device(self, sizes: Sizes) -> dict[str, int]:
        config, format = self.config, sizes.format
        return {
            "weights": self.weights - sum(self.layers[: sizes.host_layers]) - self.embedding * sizes.host_embedding,
            "cache": sizes.device_pages * format.page_bytes(config) + sizes.rows * format.tail_bytes(config),
            "scratch": self._activations(sizes) + self._staging(sizes),
            "logits": self._logits(sizes),
            "reserve": 0 if self.on_cpu else DRIVER_RESERVE,
        }

    def host(self, sizes: Sizes) -> dict[str, int]:
        layers = sum(self.layers[: sizes.host_layers]) * self.host_layer_copies
        return {
            "weights": layers + self.embedding * sizes.host_embedding,
            "cache": sizes.host_pages * sizes.format.page_bytes(self.config),
        }

    def read_per_token(self, sizes: Sizes) -> tuple[int, int]:
        """Bytes of weights that one decode step reads on the device, and on the host."""
        on_host = sum(self.layers[: sizes.host_layers]) * self.config.num_loops
        return sum(self.layers) * self.config.num_loops - on_host + self.head - self.embedding, on_host

    def _activations(self, sizes: Sizes) -> int:
        config = self.config
        attention = (3 * config.heads + 2 * config.kv_heads) * config.head_dim
        return 4 * sizes.chunk * ((3 + config.num_loops) * config.width + max(attention, 2 * config.ffn_width))

    def _staging(self, sizes: Sizes) -> int:
        """Two blocks of pages and two layers: one in use while the next arrives."""
        block = min(STREAM_PAGES, sizes.host_pages) * sizes.format.page_bytes(self.config) // self.config.kv_slots
        return 2 * (block + max(self.layers[: sizes.host_layers], default=0))

    def _logits(self, sizes: Sizes) -> int:
        return 4 * self.config.vocab_size * sizes.logit_rows * 4
