"""An opcode taken apart, and what it is translated to."""

from typing import NamedTuple

from tools.ptx.parser import Operand

# The C++ type for each of PTX's. Untyped bits are unsigned.
TYPES = {
    **{f"{kind}{bits}": f"{'S' if kind == 's' else 'U'}{bits}" for kind in "bus" for bits in (8, 16, 32, 64)},
    "f16": "F16",
    "bf16": "BF16",
    "tf32": "TF32",
    "f32": "F32",
    "f64": "F64",
    "pred": "Pred",
    "f16x2": "F16x2",
    "bf16x2": "BF16x2",
    "f32x2": "F32x2",
    "s16x2": "S16x2",
    "u16x2": "U16x2",
    "s4": "SmallIntegers<s8, 4>",
    "u4": "SmallIntegers<u8, 4>",
}
DISCARD = "_"


class Translation(NamedTuple):
    statement: str  # C++ that executes the instruction for a warp, given `step`
    results: list[Operand]  # they come first in `step`
    sources: list[Operand]


class Opcode:
    """A translator takes each modifier that it understands. One that is left over makes the instruction unknown."""

    def __init__(self, text: str) -> None:
        self.name, *parts = text.split(".")
        self.types = [part for part in parts if part in TYPES]
        self.modifiers = [part for part in parts if part not in TYPES]

    def take(self, *choices: str) -> str:
        """The first modifier that is among `choices`, or "" if none is."""
        found = next((modifier for modifier in self.modifiers if modifier in choices), "")
        if found:
            self.modifiers.remove(found)
        return found


def is_float(type: str) -> bool:
    return "f" in type


def bits(type: str) -> int:
    size, _, count = type.lstrip("bfstu").partition("x")
    return int(size) * int(count or 1)


def raw(type: str) -> str:
    """The type in which a value is moved unchanged."""
    return f"b{bits(type)}" if is_float(type) else type


def listed(operand: Operand) -> list[Operand]:
    return operand if isinstance(operand, list) else [operand]


def single(operand: Operand) -> Operand:
    """Triton puts braces around lone registers too."""
    (only,) = listed(operand)
    return only
