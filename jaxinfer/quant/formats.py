"""The weight formats that have kernels, and their block geometry."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    name: str
    ggml_type: int
    block_values: int
    block_bytes: int

    @property
    def quantized(self) -> bool:
        return self.block_values > 1

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_values * self.block_bytes


F32 = Format("F32", 0, 1, 4)
F16 = Format("F16", 1, 1, 2)
BF16 = Format("BF16", 30, 1, 2)
Q4_0 = Format("Q4_0", 2, 32, 18)
Q5_0 = Format("Q5_0", 6, 32, 22)
Q8_0 = Format("Q8_0", 8, 32, 34)
Q4_K = Format("Q4_K", 12, 256, 144)
Q5_K = Format("Q5_K", 13, 256, 176)
Q6_K = Format("Q6_K", 14, 256, 210)

FORMATS = {f.name: f for f in (F32, F16, BF16, Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K)}
