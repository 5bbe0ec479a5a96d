"""The outcome of planning: what `llm.plan` shows, and the sizes that the runtime allocates."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxinfer.config import PAGE_TOKENS, CacheFormat
from jaxinfer.scheduling.room import Room
from jaxinfer.scheduling.sequences import PageStore
from jaxinfer.scheduling.snapshots import SnapshotStore
from jaxinfer.sources.files import format_bytes


@dataclass(frozen=True)
class Sizes:
    """What the scheduler and the runners work to. Not part of the public interface."""

    format: CacheFormat
    rows: int  # sequences that run at once, each with a tail in a quantized pool
    chunk: int  # the most tokens in one step
    logit_rows: int  # the most rows of logits that exist at once
    table_pages: int  # entries in the longest page table
    device_pages: int
    host_pages: int = 0
    idle_pages: int = 0  # the most pages kept only for the prefix cache
    pages_stay_on_host: bool = False  # the device has only the pages that are being written
    host_layers: int = 0  # the first layers
    host_embedding: bool = False
    host_experts: int = 0  # the first layers, whose experts are in RAM; at least the `host_layers`
    recurrent: Room | None = None  # rows of recurrent state, each with a tail
    window: Room | None = None  # pages of the pools that free them behind their window. They never leave the device
    window_reach: int = 0  # the pages before its own that a query sees in those pools
    snapshots: int = 0  # that those rows and pages have room for beside a full batch
    named_adapters: bool = False  # each row of a batch says which it has

    @property
    def tails(self) -> int:
        return self.recurrent.total if self.recurrent else self.rows

    @property
    def window_pages(self) -> int | None:
        return self.window.total if self.window else None

    @property
    def pages(self) -> int:
        """The one pool that the scheduler sees."""
        return self.host_pages + (0 if self.pages_stay_on_host else self.device_pages)

    @property
    def batch_pages(self) -> int:
        """The most pages that several sequences may hold together. One that needs more runs alone."""
        return self.pages if self.pages_stay_on_host else self.device_pages

    @property
    def always_uses_host(self) -> bool:
        return bool(self.host_embedding or self.host_layers or self.pages_stay_on_host)

    @property
    def offloads(self) -> bool:
        return self.always_uses_host or self.host_pages > 0 or self.host_experts > 0

    def tokens_in(self, pages: int) -> int:
        return max(0, pages - self.format.sink_pages) * PAGE_TOKENS

    def new_store(self, sharing: bool) -> PageStore:
        """An empty cache of these sizes, for a scheduler."""
        pages = self.format, self.pages, self.batch_pages, self.idle_pages, sharing
        if self.recurrent or self.window:
            return SnapshotStore(*pages, self.recurrent, self.window, self.window_reach)
        return PageStore(*pages)


@dataclass(frozen=True)
class Plan:
    """Where a model's memory goes. Bytes are for a full cache; a CPU takes them only as the cache fills.

    With several devices, bytes are those of each device, and `max_batch` and `host` those of each replica.
    """

    kv_cache: str
    kv_placement: str
    max_context: int  # the longest sequence
    device_context: int  # the longest whose cache is wholly on the device
    max_batch: int
    device_layers: int
    kv_bytes_per_token: int
    memory: int  # the device's budget
    device: Mapping[str, int]  # bytes of weights, cache, scratch, logits and reserve
    host: Mapping[str, int]  # bytes of weights and cache that are kept off the device
    sizes: Sizes = field(repr=False)  # for the engine and the tools
    devices: int = 1  # that each replica is split over
    replicas: int = 1
    state_bytes: int = 0  # what a sequence holds whatever its length: recurrent state, and full windows
    snapshots: int = 0  # how many more of those the cache has room for beside a full batch
    left_in_file: int = 0  # bytes of per-layer embeddings, whose rows are read as tokens need them
    host_expert_layers: int = 0  # the first layers, whose experts are in RAM
    # With a draft: its bytes of `weights` and `cache`, which `device` includes, and how many tokens `max_context` and
    # `device_context` have lost to it, as `context_cost` and `device_context_cost`.
    draft: Mapping[str, int] | None = None
    lora_bytes: int = 0  # of adapters, which the weights include

    @property
    def device_bytes(self) -> int:
        return sum(self.device.values())

    @property
    def host_bytes(self) -> int:
        return sum(self.host.values())

    def as_dict(self) -> dict[str, Any]:
        """The plan as JSON types."""
        public = {name: value for name, value in vars(self).items() if name != "sizes"}
        return public | {"device_bytes": self.device_bytes, "host_bytes": self.host_bytes}

    def __str__(self) -> str:
        sizes = self.sizes
        text = (
            f"{self.kv_cache} cache, context {self.max_context:,}, batches of up to {self.max_batch}; "
            f"at most {format_bytes(self.device_bytes)} of {format_bytes(self.memory)}"
        )
        if self.devices * self.replicas > 1:
            counts = {"devices": self.devices, "replicas": self.replicas}
            text += " on each of " + " in each of ".join(
                f"{count} {name}" for name, count in counts.items() if count > 1
            )
        beyond = f" beyond {self.device_context:,} tokens" if self.device_context else ""
        layers = sizes.host_layers + self.device_layers
        moved = (
            ["the embedding"] * sizes.host_embedding
            + [f"{sizes.host_layers} of {layers} layers"] * bool(sizes.host_layers)
            + [f"the experts of {sizes.host_experts} of {layers} layers"] * (sizes.host_experts > sizes.host_layers)
            + [f"the cache{beyond}"] * bool(sizes.host_pages)
        )
        if moved:
            text += f"; on the host, at most {format_bytes(self.host_bytes)}: {', '.join(moved)}"
        if self.lora_bytes:
            text += f"; {format_bytes(self.lora_bytes)} of the weights are adapters"
        return f"{text}; {_draft_cost(self.draft)}" if self.draft else text


def _draft_cost(draft: Mapping[str, int]) -> str:
    in_all, on_device = draft["context_cost"], draft["device_context_cost"]
    cost = f"{in_all:,} tokens of context" if in_all else "no context"
    return (
        f"the draft's weights ({format_bytes(draft['weights'])}) and cache ({format_bytes(draft['cache'])}) cost {cost}"
        + f" ({on_device:,} tokens on the device)" * (on_device != in_all)
    )
