"""The bytes that a model takes at given sizes, by arithmetic alone."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from jaxinfer.backends.dispatch import Backend
from jaxinfer.cache.pool import abstract_state, freed_pools
from jaxinfer.config import CACHE_FORMATS, PAGE_TOKENS, CacheFormat, ModelConfig
from jaxinfer.loaders.checkpoint import TensorInfo
from jaxinfer.loaders.drafts import DraftCheckpoint
from jaxinfer.loaders.held import held_tensors
from jaxinfer.loaders.shares import Split
from jaxinfer.models.parts.attention import Attention
from jaxinfer.models.parts.experts import EXPERT_ROLES, Experts, mixture_of
from jaxinfer.models.spec import ADAPTER_TENSOR, LAYER_TABLE, role_of
from jaxinfer.pallas.tiles import DECODE_TOKENS
from jaxinfer.planner.budget import reserve_for
from jaxinfer.planner.memory_plan import Sizes
from jaxinfer.quant.array import abstract_array
from jaxinfer.quant.tpu_layout import retiled_bytes
from jaxinfer.sharding import SHORT_STEP

EMBEDDING = "token_embd.weight"
# Up to this many tokens, the host's arithmetic costs less than moving its weights or pages would.
HOST_TOKENS = 16
STREAM_PAGES = 256  # host pages of one slot that cross to the device together in prefill
STREAM_EXPERT_BYTES = 128 << 20  # of experts that do
# These follow the compiler's figures, and scripts/check/memory.py holds them to those.
LOGIT_COPIES, CPU_LOGIT_COPIES = 6, 2  # arrays of the logits' size that sampling needs at once
DECODE_SPLITS = 33  # the partial attention results that a GPU keeps in a decode step


def layer_of(name: str) -> int | None:
    return int(name.split(".")[1]) if name.startswith("blk.") else None


def is_expert(name: str) -> bool:
    return role_of(name) in EXPERT_ROLES


def streams_experts(backend: Backend) -> bool:
    """A TPU has other weight types than the CPU, and a host with the cores to compute a prefill."""
    return backend.kernels.layout != "tpu"


def is_worth_streaming(part: Experts, tokens: int) -> bool:
    """Whether a step gives each expert so many tokens that the weights had better go to the device."""
    return tokens * part.used > HOST_TOKENS * part.experts


def experts_per_piece(experts: int, layer_bytes: int) -> int:
    """How many of a layer's experts cross to the device together. All pieces have one shape."""
    fitting = max(1, experts * STREAM_EXPERT_BYTES // layer_bytes)
    return max(count for count in range(1, min(fitting, experts) + 1) if experts % count == 0)


@cache
def tensor_bytes(info: TensorInfo, layout: str) -> int:
    if len(info.shape) == 1:
        return 4 * info.shape[0]
    planes = abstract_array(info.format, layout, 1, *info.shape).planes
    return sum(math.prod(plane.shape) * plane.dtype.itemsize for plane in planes)


class _Held(NamedTuple):
    """Bytes of weights."""

    total: int
    layers: list[int]  # without their experts
    experts: list[int]  # by layer
    embedding: int  # if it can leave the device


def _held_bytes(config: ModelConfig, tensors: Mapping[str, TensorInfo], backend: Backend) -> _Held:
    sizes = {name: tensor_bytes(info, backend.kernels.layout) for name, info in held_tensors(tensors, backend).items()}
    counts: Counter[tuple[int | None, bool]] = Counter()
    for name, size in sizes.items():
        counts[layer_of(name), is_expert(name)] += size
    layers, experts = ([counts[layer, kind] for layer in range(config.layers)] for kind in (False, True))
    embedding = sizes[EMBEDDING] if "output.weight" in sizes else 0  # a tied table is also the output matrix
    return _Held(counts.total(), layers, experts, embedding)


class Footprint:
    """For a model that is split over several `devices`, every figure and `config` are one device's."""

    def __init__(
        self,
        config: ModelConfig,
        tensors: Mapping[str, TensorInfo],
        backend: Backend,
        on_cpu: bool,
        devices: int = 1,
        draft: DraftCheckpoint | None = None,
    ) -> None:
        """A trained `draft` counts too."""
        self.left_in_file = tensors[LAYER_TABLE].nbytes if LAYER_TABLE in tensors else 0
        tensors = {name: info for name, info in tensors.items() if name != LAYER_TABLE}
        if devices > 1:
            split = Split(config, tensors, devices)
            config, tensors = split.config, split.tensors
        self.config, self.on_cpu, self.devices = config, on_cpu, devices
        self._attention = [part for part in config.parts if isinstance(part, Attention)]
        self.row_bytes = sum(4 * slots * math.prod(geometry.shape) for geometry, slots in config.rows.items())
        self._freed = freed_pools(config)
        widest = max((geometry.window or 1 for geometry in self._freed), default=1)
        self.window_reach = math.ceil((widest - 1) / PAGE_TOKENS)  # the pages before its own that a query can see
        layout = self._layout = backend.kernels.layout
        self.weights, self.layers, self.experts, self.embedding = _held_bytes(config, tensors, backend)
        self.head = self.weights - sum(self.layers) - sum(self.experts)
        self.adapters = sum(info.nbytes for name, info in tensors.items() if name.endswith(ADAPTER_TENSOR))
        self.mixture = mixture_of(config)
        self.streams_experts = streams_experts(backend)
        # The host computes with its own types and layout. Unless the device reads those, it keeps a copy to stream.
        self._streams_a_copy = layout not in ("cpu", "gguf")
        host = backend if on_cpu and not self._streams_a_copy else Backend("cpu")
        self._on_host = _held_bytes(config, tensors, host)
        self.draft, self.draft_weights = draft, 0
        if draft:
            held = held_tensors(draft.tensors, backend).values()
            self.draft_weights = sum(tensor_bytes(info, layout) for info in held)
            self.row_bytes += 4 * config.width * draft.drafter.keeps_stream

    @property
    def can_move_embedding(self) -> bool:
        return self.embedding > 0 and not (self.on_cpu or self.devices > 1 or self.draft)

    def device(self, sizes: Sizes) -> dict[str, int]:
        moved = sum(self.layers[: sizes.host_layers]) + sum(self.experts[: sizes.host_experts])
        return {
            "weights": self.weights + self.draft_weights - moved - self.embedding * sizes.host_embedding,
            "cache": self._cache(sizes.format, sizes.device_pages, sizes.tails, sizes.window_pages or 0),
            "scratch": self._scratch(sizes),
            "logits": self._logits(sizes),
            "reserve": 0 if self.on_cpu else reserve_for(self.devices),
        }

    def page_bytes(self, format: CacheFormat) -> int:
        """One page of the pools that grow with a sequence."""
        drafts = format.page_bytes(self.draft.config) if self.draft else 0
        return format.page_bytes(self.config) - self.window_page_bytes(format) + drafts

    def window_page_bytes(self, format: CacheFormat) -> int:
        """One page of the others."""
        return sum(slots * format.slot_bytes(geometry) for geometry, slots in self._freed.items())

    def device_page_bytes(self, format: CacheFormat) -> int:
        return self._cache(format, 1, 0, 0)

    def snapshot_pages(self, sizes: Sizes) -> int:
        """The most window pages that a snapshot holds."""
        return min(sizes.table_pages, sizes.format.sink_pages + self.window_reach) if self._freed else 0

    def snapshot_bytes(self, sizes: Sizes) -> int:
        """What a sequence holds whatever its length. A row of recurrent state comes with a tail."""
        return self._cache(sizes.format, 0, int(self.row_bytes > 0), self.snapshot_pages(sizes))

    def _cache(self, format: CacheFormat, pages: int, tails: int, window_pages: int) -> int:
        total = pages * self.page_bytes(format) + window_pages * self.window_page_bytes(format)
        configs = [self.config, self.draft.config] if self.draft else [self.config]
        total += tails * (sum(map(format.tail_bytes, configs)) + self.row_bytes)
        for config in configs if self._layout == "tpu" else ():
            total += retiled_bytes(abstract_state(config, format, pages, tails, window_pages).pools)
        return total

    def host(self, sizes: Sizes) -> dict[str, int]:
        own, copies = (sum(layers[: sizes.host_layers]) for layers in (self._on_host.layers, self.layers))
        own += sum(self._on_host.experts[: sizes.host_experts])
        return {
            "weights": own + copies * self._streams_a_copy + self._on_host.embedding * sizes.host_embedding,
            "cache": sizes.host_pages * self.page_bytes(sizes.format),
        }

    def read_per_token(self, sizes: Sizes) -> tuple[int, int]:
        """Bytes of weights and recurrent state that one decode step moves on the device, and on the host."""
        active = self.mixture.used / self.mixture.experts if self.mixture else 0
        on_device = sum(self.layers[sizes.host_layers :]) + round(active * sum(self.experts[sizes.host_experts :]))
        on_host = sum(self._on_host.layers[: sizes.host_layers])
        on_host += round(active * sum(self._on_host.experts[: sizes.host_experts]))
        loops = self.config.num_loops
        return on_device * loops + self.head - self.embedding + 2 * self.row_bytes, on_host * loops

    def _activations(self, sizes: Sizes, tokens: int) -> int:
        """The stream's copies, and what the largest part holds."""
        config = self.config
        largest = max(part.activations(config.width) for part in config.parts)
        if not self.on_cpu:  # attention keeps two partial results as well
            attending = (part.activations(config.width) + 2 * part.heads * part.head_dim for part in self._attention)
            largest = max(largest, *attending)
        floats = (3 + config.num_loops) * config.width + largest
        floats += 3 * config.layers * config.layer_input_width  # the table's rows, the projection and their sum
        if self.adapters:  # their input, and their updates or the products before a gate
            floats += config.width + largest
        if self.draft:  # the taps with their spare place, and then the same side by side; or the head's two halves
            floats += (2 * len(self.draft.drafter.taps) + 2) * config.width
        if sizes.host_pages or sizes.host_layers or sizes.host_experts:  # separate programs cannot reuse q, k and v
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
        tables = (
            4 * sizes.logit_rows * sizes.table_pages * (1 + bool(sizes.window) + -(-sizes.host_pages // STREAM_PAGES))
        )
        largest = max(decode, max(prefill, self._guessing(sizes)) - self._logits(sizes))
        return largest + tables + self._sampling_settings(sizes)

    def _guessing(self, sizes: Sizes) -> int:
        """A run of the draft: its logits, what its largest part holds, and attention outside the whole pages."""
        if not self.draft:
            return 0
        config, drafter = self.draft.config, self.draft.drafter
        rows, queries = drafter.rows(sizes.logit_rows), config.heads * config.head_dim
        floats = 3 * config.vocab_size + max(part.activations(config.width) for part in config.parts)
        floats += 4 * config.heads * PAGE_TOKENS + (4 if self.on_cpu else DECODE_SPLITS) * queries
        keys = config.kv_heads * config.head_dim * (8 * PAGE_TOKENS + 2 * config.layers * drafter.width)
        return 4 * rows * (drafter.width * floats + keys)

    def _staging(self, sizes: Sizes) -> int:
        """Two blocks of pages and two layers: one in use while the next arrives."""
        format, pages = sizes.format, min(STREAM_PAGES, sizes.host_pages)
        tail = CACHE_FORMATS["f16"].slot_bytes if pages and format.quantized else lambda geometry: 0
        spilling = self.config.pools.keys() - self._freed.keys()
        block = max(pages * format.slot_bytes(geometry) + tail(geometry) for geometry in spilling)
        return 2 * (block + max(self.layers[: sizes.host_layers], default=0)) + self._expert_staging(sizes)

    def _expert_staging(self, sizes: Sizes) -> int:
        """Two pieces as they arrive, one in the device's layout, and half of one for its padding and the change."""
        part = self.mixture
        if not (part and sizes.host_experts and self.streams_experts and is_worth_streaming(part, sizes.chunk)):
            return 0
        experts, layers = part.experts, set(self._on_host.experts[: sizes.host_experts])
        return 7 * max(size // experts * experts_per_piece(experts, size) for size in layers) // 2

    def _logits(self, sizes: Sizes) -> int:
        return 4 * sizes.logit_rows * self.config.vocab_size * (CPU_LOGIT_COPIES if self.on_cpu else LOGIT_COPIES)

    def _sampling_settings(self, sizes: Sizes) -> int:
        """Each row's history and token mask: blank ones for each size of batch, and a step's own."""
        if self.on_cpu:  # what is never written takes no memory there
            return 0
        return 3 * sizes.logit_rows * (4 * sizes.tokens_in(sizes.table_pages) + self.config.vocab_size // 8)
