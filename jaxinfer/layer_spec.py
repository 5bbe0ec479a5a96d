"""What the parts of a layer declare. The loader, the memory plan and the split over devices derive from this."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

ROWS, COLUMNS = 0, 1  # a matrix's axes: its outputs and its inputs


class Tensor(NamedTuple):
    """One tensor of a checkpoint."""

    hf_name: str  # Hugging Face's name, without `model.layers.N.`
    shape: tuple[int, ...]
    split: int | None = None  # the axis that devices divide; for a bias, its matrix's. None: each has all of it
    rope_head: int | None = None  # the head size, if its rows are queries or keys, which some GGUFs reorder
    file_shape: tuple[int, ...] | None = None  # where a GGUF has other axes, as for filters and experts


def vector(role: str, hf_name: str, size: int) -> dict[str, Tensor]:
    return {f"{role}.weight": Tensor(hf_name, (size,))}


def norm(role: str, hf_name: str, size: int) -> dict[str, Tensor]:
    """Its role ends in `_norm`."""
    return vector(role, f"{hf_name}.weight", size)


def filters(role: str, hf_name: str, channels: int, taps: int) -> dict[str, Tensor]:
    return {f"{role}.weight": Tensor(f"{hf_name}.weight", (channels * taps,), file_shape=(channels, taps))}


def matrix(
    role: str, hf_name: str, shape: tuple[int, int], split: int | None, bias: bool = False, rope_head: int | None = None
) -> dict[str, Tensor]:
    shapes = {"weight": shape, "bias": shape[:1]} if bias else {"weight": shape}
    return {f"{role}.{kind}": Tensor(f"{hf_name}.{kind}", size, split, rope_head) for kind, size in shapes.items()}


@dataclass(frozen=True)
class PageGeometry:
    """State that grows with a sequence: keys and values in pages. Parts with equal geometry share a pool."""

    kv_heads: int
    head_dim: int
    window: int | None = None  # a query sees this many positions, its own included


@dataclass(frozen=True)
class RowGeometry:
    """State of a fixed size: one float32 array for each sequence, which starts as zeros."""

    shape: tuple[int, ...]
    name: str = ""  # keeps apart arrays of one shape that different kinds of part own


Geometry = PageGeometry | RowGeometry


class Part(ABC):
    """A mixer or a feed-forward network, as a frozen dataclass of its settings. It holds no arrays."""

    @abstractmethod
    def tensors(self, width: int) -> dict[str, Tensor]:
        """By GGUF's name without `blk.N.`, for a residual stream of this width."""

    def state(self) -> Geometry | tuple[RowGeometry, ...] | None:
        """What it keeps between steps, in each pass. Several rows have the same slot."""
        return None

    def geometries(self) -> tuple[Geometry, ...]:
        state = self.state() or ()
        return state if isinstance(state, tuple) else (state,)

    def share(self, devices: int, block: int) -> Self:
        """The part with one device's sizes, by default all of it. Columns are quantized in runs of `block`."""
        return self

    @abstractmethod
    def activations(self, width: int) -> int:
        """The most floats that it holds for one token, beside the stream."""

    def prepare(self, run: Any) -> None:  # noqa: B027 (most parts have nothing to prepare)
        """Asks the `Executor` for work that all layers have in common, once a step."""

    @abstractmethod
    def __call__(self, x: Any, weights: Any, slot: Any, run: Any) -> Any:
        """Adds its output to the stream x [T, D], given its `Weights`, its slot in the state and an `Executor`."""


@dataclass(frozen=True)
class LayerSpec:
    """A layer's `Part`s, in the order in which they run."""

    mixer: Any  # the part that looks at other tokens
    ffn: Any
    closing: Any = None  # most families have none

    def __iter__(self) -> Iterator[Any]:
        return (part for part in (self.mixer, self.ffn, self.closing) if part is not None)

    def changed(self, mixer: Mapping[str, Any] | None = None, ffn: Mapping[str, Any] | None = None) -> "LayerSpec":
        """With some of each part's settings replaced."""
        return replace(self, mixer=replace(self.mixer, **mixer or {}), ffn=replace(self.ffn, **ffn or {}))
