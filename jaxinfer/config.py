"""A model's hyperparameters, and the geometry of its cache."""

from dataclasses import dataclass

from jaxinfer.errors import InputError

PAGE_TOKENS = 64
SINK_TOKENS = 4  # the first tokens draw much of the attention, so a quantized cache keeps them in f16


@dataclass(frozen=True)
class ModelConfig:
    """Everything that decides the maths, whichever file format it came from."""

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

    @property
    def kv_slots(self) -> int:
        """Every pass of every layer has a cache of its own."""
        return self.layers * self.num_loops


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

    def page_bytes(self, config: ModelConfig) -> int:
        """One page over all slots and heads, scales included."""
        dim = stored_head_dim(config.head_dim)
        codes = PAGE_TOKENS * dim * (self.key_bits + self.value_bits) // 8
        ranges = 4 * (dim + PAGE_TOKENS) if self.quantized else 0
        return config.kv_slots * config.kv_heads * (codes + ranges)

    def bytes_per_token(self, config: ModelConfig) -> int:
        return self.page_bytes(config) // PAGE_TOKENS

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
