"""How the GPU kernels cut up their work."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from jaxinfer.quant.formats import F32, Q8_0, Format

DECODE_TOKENS = 32  # up to here a call is bound by memory, and spreads its sums over programs to fill the card
MOST_SPLIT_TILES = 2048  # in a matmul that spreads its sums over programs; each has a counter
MAX_HEAD_DIM = {"triton": 512, "mosaic": 256}  # beyond these, attention's sums do not fit a program's registers
_SHORTEST_PART = 4  # steps; a shorter sum would end before its loads had filled the pipeline


class Tile(NamedTuple):
    """One matmul program's share. No field changes a result: each output sums its products in the same order."""

    rows: int  # of the weight
    tokens: int
    warps: int
    stages: int  # steps whose loads are in flight or in use at once


class AttentionTile(NamedTuple):
    """One attention program's share. No field changes a result."""

    queries: int  # at most; a query is one head of one token
    warps: int
    stages: int


class SpillFix(NamedTuple):
    """Other warps for a decode step's attention that a card's compiler would make spill."""

    cache: str
    head_dim: int
    warps: int


# A tile of 128 rows makes a whole block of the next matmul's operand, which saves a launch.
_DECODE, _BATCH, _PREFILL = Tile(128, 8, 4, 3), Tile(128, 16, 4, 3), Tile(128, 64, 8, 3)
_SMALL_PREFILL = Tile(128, 32, 4, 3)  # for experts that would not fill a prefill tile
_DECODE_ATTENTION, _PREFILL_ATTENTION = AttentionTile(16, 4, 5), AttentionTile(32, 4, 3)


@dataclass(frozen=True)
class Tuning:
    """Everything about the kernels that depends on the card. It is static under `jax.jit`."""

    cores: int = 30  # streaming multiprocessors
    decode: Tile = _DECODE  # for up to 8 tokens
    batch: Tile = _BATCH  # for up to `DECODE_TOKENS`
    prefill: Tile = _PREFILL
    decode_attention: AttentionTile = _DECODE_ATTENTION
    prefill_attention: AttentionTile = _PREFILL_ATTENTION
    spill_fix: SpillFix | None = None
    loops_over_widest_heads: bool = True  # over attention's tasks, for heads beyond 256; whichever spills nothing
    # These two decide how sums are split, so they are part of the result.
    rows_per_core: int = 256  # a matmul splits its sums until each core has this many rows of them
    lanes: int = 16  # the parts into which attention splits a context
    prepare_warps: int = 4  # for heads of up to 128; it orders the sums that quantize a page
    interpret: bool = False
    device: str | None = None  # the real card, if there is one, on which the kernels are checked before use
    lowering: str = "triton"  # or "mosaic", whose kernels have one size of tile

    def part_steps(self, rows: int, steps: int) -> int:
        """The steps in each part of a matmul's sums."""
        splits = -(-self.rows_per_core * self.cores // rows)
        return min(max(-(-steps // splits), _SHORTEST_PART), steps)

    def mosaic_splits(self, tiles: int, steps: int) -> int:
        """The parts of a sum in Mosaic GPU's programs, which load only one step ahead, so each core needs three."""
        fitting = [n for n in range(1, 9) if steps % n == 0 and (n == 1 or steps // n >= 4)]
        return next((n for n in fitting if tiles * n >= 3 * self.cores), fitting[-1])

    def attention_tile(self, tokens: int) -> AttentionTile:
        return self.decode_attention if tokens <= DECODE_TOKENS else self.prefill_attention

    def attention_warps(self, tokens: int, cache: str, head_dim: int, usual: int) -> int:
        fix = self.spill_fix
        return fix.warps if fix and tokens <= DECODE_TOKENS and (cache, head_dim) == fix[:2] else usual

    def tile(self, tokens: int, formats: set[Format]) -> Tile:
        tile = self.decode if tokens <= 8 else self.batch if tokens <= DECODE_TOKENS else self.prefill
        if all(format.quantized for format in formats):
            return tile if tokens <= DECODE_TOKENS else _within_registers(tile, formats)
        # Float weights take 2 to 7 times the shared memory, and F32's three products would spill with more tokens.
        most_tokens, stages = (8, 2) if F32 in formats else (32, min(tile.stages, 3))
        return Tile(min(tile.rows, 64), min(tile.tokens, most_tokens), min(tile.warps, 4), stages)

    def gated_tile(self, tile: Tile, rows: int, steps: int) -> Tile:
        """Where a gate is so small that its sums are split, a program holds three totals, and so takes fewer tokens."""
        return tile._replace(tokens=min(tile.tokens, 32)) if self.part_steps(rows, steps) < steps else tile

    def expert_tile(self, tokens: int, mean: float, formats: set[Format]) -> Tile:
        """For experts that get `mean` of a step's tokens. An empty place in a tile costs as much as a token."""
        wanted = min(tokens, math.ceil(2 * mean))  # routing is uneven, and a second tile reads the weights again
        if wanted <= self.batch.tokens or tokens <= DECODE_TOKENS:
            return self.tile(wanted, formats)
        tile = self.tile(tokens, formats)
        is_too_large = tile.tokens > max(mean, _SMALL_PREFILL.tokens)
        return _SMALL_PREFILL if is_too_large else tile


def sums_in_halves(format: Format) -> bool:
    """Whether Triton sums a step's products as two f16 sums of 64.

    Scales times a codebook's levels can make a row of equal weights far larger than the usual one. Its sum's roundings
    all go one way, and over a whole step they would pass the kernels' bound on the error.
    """
    return bool(format.codebook and format.scales)


def _within_registers(tile: Tile, formats: set[Format]) -> Tile:
    """A prefill tile with fewer tokens, for the formats that would spill."""
    if any(format.grid for format in formats):  # a thread also holds the addresses of its entries
        return tile._replace(tokens=max(tile.tokens // 2, 8))
    if tile.tokens > 32 and any(map(sums_in_halves, formats)):  # Triton then gives every warp all of the tokens
        return tile._replace(tokens=32, warps=max(tile.warps // 2, 1))
    return tile


def gated_expert_tile(tile: Tile, rows: int, formats: set[Format]) -> Tile:
    """For experts' gate and up. Four warps would spill 8-bit codes if an expert's rows end inside a tile."""
    return tile._replace(warps=8) if tile == _SMALL_PREFILL and rows % tile.rows and Q8_0 in formats else tile


def tuning_for(capability: int, cores: int, lowering: str = "triton") -> Tuning:
    """The table. `capability` is 86 for sm_86."""
    if lowering == "mosaic" or capability < 80:  # XLA refuses Triton kernels for older cards
        return Tuning(cores, lowering="mosaic")
    if capability // 10 in (9, 10, 11):
        # Four warps with 16 tokens or more would get these cards' warp-group instructions, which sum in another order.
        tiles = _DECODE, Tile(64, 16, 2, 3), Tile(64, 32, 2, 3)
        attention = AttentionTile(8, 4, 5), AttentionTile(16, 2, 3)
        return Tuning(cores, *tiles, *attention, SpillFix("q8", 128, 2), lanes=32, prepare_warps=8)
    if capability == 80:
        return Tuning(cores, loops_over_widest_heads=False, lanes=32, prepare_warps=8)
    if capability in (86, 89):
        return Tuning(cores, spill_fix=SpillFix("q8", 256, 2), prepare_warps=8)
    return Tuning(cores)
