"""Writes the formats of `quant/formats.py` as C++, for `formats.h`. The build runs it with the header's path."""

import runpy
import sys
from pathlib import Path
from typing import Any


def _bits(parts: tuple[Any, ...], index: int) -> str:
    return "{" + ", ".join(map(str, parts[index] if index < len(parts) else (0, 0, 1))) + "}"


def _declaration(format: Any) -> str:
    if not format.quantized:
        return f"using {format.name} = FloatFormat<{format.ggml_type}, {format.block_bytes}>;\n"
    scales, grid = format.scales, format.grid
    scale_parts = scales.bits if scales else ()
    scale_kind = "k" + (scales.kind if scales else "none").title().replace("-", "").replace(" ", "")
    return f"""struct {format.name}Description {{
  static constexpr int type = {format.ggml_type}, values = {format.block_values}, group = {format.group};
  static constexpr int plain_bytes = {format.plain_bytes}, held_bytes = {format.held_bytes};
  static constexpr int code_count = {format.code_count}, grid_values = {grid.values if grid else 0};
  static constexpr Bits low = {_bits(format.codes, 0)}, high = {_bits(format.codes, 1)};
  static constexpr Bits signs = {_bits((grid.signs,) if grid else (), 0)};
  static constexpr int offset = {format.offset}, largest_level = {format.largest_level};
  static constexpr bool has_codebook = {int(bool(format.codebook))}, has_minimums = {int(format.has_minimums)};
  static constexpr int8_t codebook[16] = {{{", ".join(map(str, format.codebook))}}};
  static constexpr Scales scales = Scales::{scale_kind};
  static constexpr Bits scale_low = {_bits(scale_parts, 0)}, scale_high = {_bits(scale_parts, 1)};
  static constexpr int scale_bytes = {format.scale_bytes}, scale_offset = {scales.offset if scales else 0};
  static constexpr int factors = {format.factor_count}, factors_at = {format.factors_at};
  static constexpr bool bfloat_factors = {int(format.factor_type == "bfloat16")};
  static constexpr float unit = {float(format.unit)};
}};
using {format.name} = PackedFormat<{format.name}Description>;
"""


if __name__ == "__main__":
    # Importing the package would need JAX, which a build does not have.
    formats = runpy.run_path(str(Path(__file__).parents[2] / "quant" / "formats.py"))["FORMATS"]
    every_format = f"using EveryFormat = FormatList<{', '.join(formats)}>;\n"
    Path(sys.argv[1]).write_text("".join(map(_declaration, formats.values())) + every_format)
