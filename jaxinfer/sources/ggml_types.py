"""Every tensor type that a GGUF file can name, with its block geometry."""

from dataclasses import dataclass

from gguf.constants import GGML_QUANT_SIZES


@dataclass(frozen=True)
class GgmlType:
    name: str
    id: int
    block_values: int
    block_bytes: int

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_values * self.block_bytes


# Types newer than the `gguf` package are listed so that they can be refused by name.
GGML_TYPES = {42: GgmlType("Q2_0", 42, 64, 18), 43: GgmlType("F8_E4M3", 43, 1, 1)} | {
    int(kind): GgmlType(kind.name, int(kind), *geometry) for kind, geometry in GGML_QUANT_SIZES.items()
}
GGML_TYPES_BY_NAME = {kind.name: kind for kind in GGML_TYPES.values()}
