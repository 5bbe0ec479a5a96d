"""The weight formats that have kernels, each described once. Layouts, the reference and the kernels derive from this.

A quantized format cuts a row into blocks, and a block into groups. Each weight is stored as a code, and is

    unit * first factor * its group's scale * the code's level  -  second factor * its group's minimum

Without scales a block is one group, whose scale is 1 and whose minimum is -1. The second factor exists only with
minimums. The C++ build runs this file, so it imports nothing but the standard library.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple


class Bits(NamedTuple):
    """Where a block keeps some bits of each of a list of integers. Several `Bits` give the low bits first."""

    at: int  # the first byte
    width: int  # bits of each integer
    run: int  # in each run of this many bytes, every byte's lowest field comes first, then every byte's next field


class Scales(NamedTuple):
    """The groups' scales, as the bytes that layouts hold.

    - "signed": an int8 for each group.
    - "nibble pairs": a byte for each group, with the scale in its low half and the minimum in its high half.
    - "six-bit pairs": the scales and minimums of eight groups in 12 bytes.
    """

    kind: Literal["signed", "nibble pairs", "six-bit pairs"]
    bits: tuple[Bits, ...]
    offset: int = 0  # subtracted from what `bits` holds


class Grid(NamedTuple):
    """A table whose entries hold the magnitudes of several weights. A block stores an entry's index for them all.

    A weight's code is then its magnitude's place in the codebook, plus 8 if its sign bit is set.
    """

    values: int  # in an entry
    signs: Bits


@dataclass(frozen=True, repr=False)
class Format:
    name: str
    ggml_type: int
    block_values: int
    block_bytes: int  # in a file
    _: KW_ONLY
    codes: tuple[Bits, ...] = ()  # with a grid, its indices; codes of 8 bits are otherwise signed
    offset: int = 0  # a code's level is the code less this,
    codebook: tuple[int, ...] = ()  # or its entry here, which has one for every code
    grid: Grid | None = None
    group: int = 32  # weights that share a scale
    scales: Scales | None = None
    has_minimums: bool = False
    factors_at: int = 0
    factor_type: Literal["float16", "bfloat16"] = "float16"
    unit: float = 1
    # Set if `Bits` cannot describe the file's blocks. The places above are then those of `plain_blocks`.
    rewritten: bool = False

    def __repr__(self) -> str:
        return self.name

    @property
    def quantized(self) -> bool:
        return self.block_values > 1

    def row_bytes(self, columns: int) -> int:
        """In a file."""
        return columns // self.block_values * self.block_bytes

    @property
    def code_bits(self) -> tuple[int, ...]:
        return tuple(bits.width for bits in self.codes)

    @property
    def code_count(self) -> int:
        """Codes, or indices into the grid, in a block."""
        return self.block_values // (self.grid.values if self.grid else 1)

    @property
    def factor_count(self) -> int:
        return 1 + self.has_minimums

    @property
    def scale_bytes(self) -> int:
        if self.scales is None:
            return 0
        return 12 if self.scales.kind == "six-bit pairs" else self.block_values // self.group

    @property
    def largest_level(self) -> int:
        if self.codebook:
            return max(map(abs, self.codebook))
        return 128 if self.code_bits == (8,) else max(self.offset, 2 ** sum(self.code_bits) - 1 - self.offset)

    @property
    def held_bytes(self) -> int:
        """A block's size in memory, where its scales are as `Scales` describes them. A layout may add padding."""
        if not self.quantized:
            return self.block_bytes
        sign_bytes = self.block_values // 8 if self.grid else 0
        return 2 * self.factor_count + self.scale_bytes + self.code_count * sum(self.code_bits) // 8 + sign_bytes

    @property
    def plain_bytes(self) -> int:
        """The size of the block that the places above refer to."""
        return self.held_bytes if self.rewritten else self.block_bytes


def _signed(*magnitudes: int) -> tuple[int, ...]:
    """A codebook in which bit 3 of a code is the sign."""
    padded = magnitudes + (0,) * (8 - len(magnitudes))
    return *padded, *(-magnitude for magnitude in padded)


def _scale_bytes_at(at: int) -> Scales:
    return Scales("signed", (Bits(at, 8, 1),))


_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_SIX_BIT_PAIRS = Scales("six-bit pairs", (Bits(4, 8, 1),))

F32 = Format("F32", 0, 1, 4)
F16 = Format("F16", 1, 1, 2)
BF16 = Format("BF16", 30, 1, 2)

# fmt: off
Q4_0 = Format("Q4_0", 2, 32, 18, codes=(Bits(2, 4, 16),), offset=8)
Q4_1 = Format("Q4_1", 3, 32, 20, codes=(Bits(4, 4, 16),), has_minimums=True)
Q5_0 = Format("Q5_0", 6, 32, 22, codes=(Bits(6, 4, 16), Bits(2, 1, 1)), offset=16)
Q5_1 = Format("Q5_1", 7, 32, 24, codes=(Bits(8, 4, 16), Bits(4, 1, 1)), has_minimums=True)
Q8_0 = Format("Q8_0", 8, 32, 34, codes=(Bits(2, 8, 1),))
IQ4_NL = Format("IQ4_NL", 20, 32, 18, codes=(Bits(2, 4, 16),), codebook=_NON_LINEAR)
MXFP4 = Format(
    "MXFP4", 39, 32, 17, codes=(Bits(2, 4, 16),), codebook=_signed(0, 1, 2, 3, 4, 6, 8, 12),
    factor_type="bfloat16", rewritten=True,
)

Q2_K = Format(
    "Q2_K", 10, 256, 84, codes=(Bits(16, 2, 32),),
    group=16, scales=Scales("nibble pairs", (Bits(0, 8, 1),)), has_minimums=True, factors_at=80,
)
Q3_K = Format(
    "Q3_K", 11, 256, 110, codes=(Bits(32, 2, 32), Bits(0, 1, 32)), offset=4,
    group=16, scales=Scales("signed", (Bits(96, 4, 8), Bits(104, 2, 4)), offset=32), factors_at=108,
)
Q4_K = Format("Q4_K", 12, 256, 144, codes=(Bits(16, 4, 32),), scales=_SIX_BIT_PAIRS, has_minimums=True)
Q5_K = Format("Q5_K", 13, 256, 176, codes=(Bits(48, 4, 32), Bits(16, 1, 32)), scales=_SIX_BIT_PAIRS, has_minimums=True)
Q6_K = Format(
    "Q6_K", 14, 256, 210, codes=(Bits(0, 4, 64), Bits(128, 2, 32)), offset=32,
    group=16, scales=_scale_bytes_at(192), factors_at=208,
)
IQ4_XS = Format(
    "IQ4_XS", 23, 256, 136, codes=(Bits(8, 4, 16),), codebook=_NON_LINEAR,
    scales=Scales("signed", (Bits(4, 4, 1), Bits(2, 2, 1)), offset=32),
)

# IQ3_S has a grid in files, but is large enough to be held as plain codes, which are quicker to read.
IQ3_S = Format(
    "IQ3_S", 21, 256, 110, codes=(Bits(10, 4, 16),), codebook=_signed(1, 3, 5, 7, 9, 11, 13, 15),
    scales=_scale_bytes_at(2), rewritten=True,
)
IQ3_XXS = Format(
    "IQ3_XXS", 18, 256, 98, codes=(Bits(42, 8, 1),), grid=Grid(4, Bits(10, 1, 1)),
    codebook=_signed(4, 12, 20, 28, 36, 44, 52, 62), scales=_scale_bytes_at(2), unit=1 / 4, rewritten=True,
)
IQ2_S = Format(
    "IQ2_S", 22, 256, 82, codes=(Bits(50, 8, 1), Bits(82, 2, 1)), grid=Grid(8, Bits(18, 1, 1)),
    codebook=_signed(8, 25, 43), group=16, scales=_scale_bytes_at(2), unit=1 / 8, rewritten=True,
)
IQ2_XS = Format(
    "IQ2_XS", 17, 256, 74, codes=(Bits(50, 8, 1), Bits(82, 1, 1)), grid=Grid(8, Bits(18, 1, 1)),
    codebook=_signed(8, 25, 43), group=16, scales=_scale_bytes_at(2), unit=1 / 8, rewritten=True,
)
IQ2_XXS = Format(
    "IQ2_XXS", 16, 256, 66, codes=(Bits(42, 8, 1),), grid=Grid(8, Bits(10, 1, 1)),
    codebook=_signed(8, 25, 43), scales=_scale_bytes_at(2), unit=1 / 8, rewritten=True,
)

FORMATS = {
    format.name: format
    for format in (
        F32, F16, BF16, Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K,
        Q4_1, Q5_1, Q2_K, Q3_K, IQ4_NL, IQ4_XS, MXFP4, IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS,
    )
}
# fmt: on
