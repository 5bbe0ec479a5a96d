"""How the GPU kernels cut up their work."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxinfer.quant.formats import F32, Format

DECODE_TOKENS = 32  # up to here a call is bound by memory, and spreads its sums over programs to fill the card
MAX_HEAD_DIM = 128  # beyond it attention's sums do not fit a program's registers
_CONSUMER_CORES = 64


class Tile(NamedTuple):
    """One matmul program's share. No field changes a result: each output sums its products in the same order."""

    rows: int  # of the weight
    tokens: int
    warps: int
    stages: int  # steps whose loads are in flight or in use at once


_DECODE, _PREFILL = Tile(64, 16, 4, 5), Tile(128, 64, 8, 3)


@dataclass(frozen=True)
class Tuning:
    """Everything about the kernels that depends on the card. It is static under `jax.jit`."""

    cores: int = 30  # streaming multiprocessors; decides where sums are split, so it is part of the result
    decode: Tile = _DECODE
    prefill: Tile = _PREFILL
    attention_warps: int = 4
    interpret: bool = False
    device: str | None = None  # the real card, if there is one, on which the kernels are checked before use
    lowering: str = "triton"  # or "mosaic", whose kernels have one size of tile

    @property
    def lanes(self) -> int:
        """The parts into which attention splits a context."""
        return 16 if self.cores <= _CONSUMER_CORES else 32

    def query_rows(self, queries: int) -> int:
        """The size of attention's tiles, when a sequence has this many queries for each KV head."""
        return min(max(1 << (queries - 1).bit_length(), 8), 8 * self.attention_warps)

    def splits(self, rows: int, steps: int) -> int:
        """The parts into which a matmul splits its sums: enough for a program and a half on each core."""
        splits = 1
        while rows // 64 * splits < 1.5 * self.cores and steps % (2 * splits) == 0 and steps // splits >= 8:
            splits *= 2
        return splits

    def mosaic_splits(self, tiles: int, steps: int) -> int:
        """The same for Mosaic GPU's programs, which load only one step ahead, so that each core needs three."""
        fitting = [n for n in range(1, 9) if steps % n == 0 and (n == 1 or steps // n >= 4)]
        return next((n for n in fitting if tiles * n >= 3 * self.cores), fitting[-1])

    def tile(self, tokens: int, formats: set[Format]) -> Tile:
        if tokens <= DECODE_TOKENS:
            tile = self.decode._replace(tokens=8 if tokens <= 8 else self.decode.tokens)
        else:
            tile = self.prefill
        if all(format.quantized for format in formats):
            return tile
        # Float weights take 2 to 7 times the shared memory.
        stages = 2 if F32 in formats else min(tile.stages, 3)
        return Tile(min(tile.rows, 64), min(tile.tokens, 32), min(tile.warps, 4), stages)


def tuning_for(capability: int, cores: int, lowering: str = "triton") -> Tuning:
    """The table. `capability` is 86 for sm_86."""
    if lowering == "mosaic" or capability < 80:  # XLA refuses Triton kernels for older cards
        return Tuning(cores, lowering="mosaic")
    if capability // 10 in (9, 10, 11):
        # Four warps would get these cards' warp-group instructions for prefill only, and those sum in another order.
        return Tuning(cores, Tile(32, 16, 2, 5), Tile(32, 64, 2, 2), attention_warps=2)
    if capability == 80:  # with five stages, ptxas spills a register to fit one more program on a core
        return Tuning(cores, _DECODE._replace(stages=6))
    return Tuning(cores)
