"""A model's hyperparameters, its cache's formats and the back ends' names. `--help` reads them without JAX."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

from jaxinfer.errors import InputError
from jaxinfer.layer_spec import Geometry, LayerSpec, PageGeometry, Part, RowGeometry

PAGE_TOKENS = 64
SINK_TOKENS = 4  # the first tokens draw much of the attention, so a quantized cache keeps them in f16

# The Pallas back ends, and the platform whose module in `backends` provides each.
PALLAS_PLATFORMS = {
    "gpu": "gpu",
    "mosaic": "gpu",
    "tpu": "tpu",
    "interpret": "gpu",
    "interpret-mosaic": "gpu",
    "interpret-tpu": "tpu",
}
BACKENDS = ("auto", "cpu", "xla", *PALLAS_PLATFORMS)


@dataclass(frozen=True)
class ModelConfig:
    """Everything that decides the maths, whichever file format it came from.

    `ffn_width`, the heads, RoPE and the window are as the file states them for the whole model. What runs is
    `layer_specs`, which a family builds from them and may vary from layer to layer.
    """

    architecture: str
    vocab_size: int
    width: int
    ffn_width: int
    layers: int  # layers with weights; a looped model runs them `num_loops` times
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_eps: float
    rope_frequencies: tuple[float, ...]  # radians per position for dimensions i and i + head_dim/2, scaling applied
    rope_magnitude: float = 1.0  # multiplies cos and sin (YaRN)
    sliding_window: int | None = None  # a query sees this many positions, its own included
    num_loops: int = 1
    norm_between_loops: bool = True
    embedding_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logit / cap)
    window_rope_theta: float | None = None  # where layers with a window have a RoPE of their own
    layer_input_width: int = 0  # of the embedding that each layer gets of the token
    layer_specs: tuple[LayerSpec, ...] = field(kw_only=True, repr=False)

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """The distinct parts of all layers."""
        return tuple(dict.fromkeys(part for spec in self.layer_specs for part in spec))

    @cached_property
    def storing_layers(self) -> int:
        """How many of the first layers a token passes if its logits are not wanted. Later ones only borrow a cache."""
        storing = [number for number, spec in enumerate(self.layer_specs) if any(part.geometries() for part in spec)]
        return storing[-1] + 1 if self.num_loops == 1 and not self.rows else self.layers

    @cached_property
    def slots_per_pass(self) -> Counter[Geometry]:
        """A slot is the state of one part in one pass."""
        return Counter(geometry for spec in self.layer_specs for part in spec for geometry in part.geometries())

    @cached_property
    def slots(self) -> list[list[int]]:
        """[layer][part]: its slot in the first pass, counting the parts whose state has the same geometry.

        Parts without state count those of their class.
        """
        counters: defaultdict[object, Iterator[int]] = defaultdict(count)
        return [[next(counters[part.state() or type(part)]) for part in spec] for spec in self.layer_specs]

    @cached_property
    def pools(self) -> dict[PageGeometry, int]:
        """Each page pool's geometry, and its slots over all passes."""
        return {key: n * self.num_loops for key, n in self.slots_per_pass.items() if isinstance(key, PageGeometry)}

    @cached_property
    def rows(self) -> dict[RowGeometry, int]:
        """The same for the state of a fixed size."""
        return {key: n * self.num_loops for key, n in self.slots_per_pass.items() if isinstance(key, RowGeometry)}

    @property
    def kv_slots(self) -> int:
        return sum(self.pools.values())


@dataclass(frozen=True)
class CacheFormat:
    """How a page stores its keys and values."""

    name: str
    key_bits: int
    value_bits: int

    @property
    def quantized(self) -> bool:
        return self.key_bits < 16

    @property
    def sink_pages(self) -> int:
        """Pages at the front of a page table that hold the exact first tokens."""
        return int(self.quantized)

    def pages_for(self, tokens: int) -> int:
        """Page-table entries that a sequence of `tokens` tokens needs."""
        return self.sink_pages + -(-tokens // PAGE_TOKENS)

    def slot_bytes(self, geometry: PageGeometry) -> int:
        """One page in one slot, scales included."""
        dim = stored_head_dim(geometry.head_dim)
        codes = PAGE_TOKENS * dim * (self.key_bits + self.value_bits) // 8
        ranges = 4 * (dim + PAGE_TOKENS) if self.quantized else 0
        return geometry.kv_heads * (codes + ranges)

    def page_bytes(self, config: ModelConfig) -> int:
        """One page over all pools and slots."""
        return sum(slots * self.slot_bytes(geometry) for geometry, slots in config.pools.items())

    def bytes_per_token(self, config: ModelConfig) -> int:
        return self.page_bytes(config) // PAGE_TOKENS

    def bytes_seen(self, config: ModelConfig, tokens: float) -> float:
        """What one query reads of the latest `tokens` tokens. A pool with a window gives it only that many."""
        seen = {geometry: slots * min(tokens, geometry.window or tokens) for geometry, slots in config.pools.items()}
        return sum(count * self.slot_bytes(geometry) for geometry, count in seen.items()) / PAGE_TOKENS

    def tail_bytes(self, config: ModelConfig) -> int:
        """The f16 page that each running sequence keeps beside its quantized ones."""
        return CACHE_FORMATS["f16"].page_bytes(config) if self.quantized else 0


CACHE_FORMATS = {
    "f16": CacheFormat("f16", 16, 16),
    "q8": CacheFormat("q8", 8, 8),
    "q4": CacheFormat("q4", 4, 4),
    "q3": CacheFormat("q3", 4, 2),
}
_LLAMA_CPP_NAMES = {"q8_0": "q8", "q4_0": "q4"}


def cache_format(name: str) -> CacheFormat:
    key = str(name).strip().lower()
    key = _LLAMA_CPP_NAMES.get(key, key)
    if key not in CACHE_FORMATS:
        raise InputError(f"kv_cache={name!r} is not a cache format; choose one of {', '.join(CACHE_FORMATS)}")
    return CACHE_FORMATS[key]


def stored_head_dim(head_dim: int) -> int:
    """The cache pads heads with zeros to whole vectors."""
    return -(-head_dim // 16) * 16
