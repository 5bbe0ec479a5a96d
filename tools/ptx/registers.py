"""Gives each operand of a kernel its place in a warp's register file."""

from collections.abc import Mapping, Sequence

from tools.ptx.parser import Kernel, Operand, Register, UnknownInstruction
from tools.ptx.translate import Flow
from tools.ptx.translate.opcode import DISCARD, Translation

# As in runtime/machine.h.
_SPECIAL = "%tid.x", "%tid.y", "%tid.z", "%ctaid.x", "%ctaid.y", "%ctaid.z", "%laneid"


class RegisterFile:
    """The special registers, then the constants, then the kernel's own.

    PTX names a new register for every value. Those that live within one basic block take turns at the same places,
    which keeps the file in the processor's cache.
    """

    def __init__(self, kernel: Kernel, code: Sequence[tuple[Flow, Translation]], symbols: Mapping[str, int]) -> None:
        self.constants: list[int] = []  # 32 bits each
        self._places: dict[Operand, int] = {name: place for place, name in enumerate(_SPECIAL)}
        for instruction, (_, translation) in zip(kernel.code, code, strict=True):
            for source in translation.sources:
                if isinstance(source, int | str) and source not in self._places:
                    if isinstance(source, str) and source not in symbols:
                        raise UnknownInstruction(f"unknown operand `{source}` in line {instruction.line}")
                    value = symbols[source] if isinstance(source, str) else source
                    self._places[source] = len(_SPECIAL) + len(self.constants)
                    self.constants += [value & 0xFFFFFFFF, value >> 32 & 0xFFFFFFFF]
        self._places[DISCARD] = len(_SPECIAL) + len(self.constants)
        self.size = self._places[DISCARD] + 2
        self._place_registers(kernel, code)

    def __getitem__(self, operand: Operand) -> int:
        return self._places[operand]

    def _place_registers(self, kernel: Kernel, code: Sequence[tuple[Flow, Translation]]) -> None:
        last_uses = _last_uses_of_temporaries(kernel, code)
        free: dict[int, list[int]] = {1: [], 2: []}
        for index, (instruction, (_, translation)) in enumerate(zip(kernel.code, code, strict=True)):
            operands = [instruction.guard, *translation.sources, *translation.results]
            registers = {x: 2 if x.bits == 64 else 1 for x in operands if isinstance(x, Register)}
            for register, width in registers.items():
                if register in self._places:
                    continue
                if register in last_uses and free[width]:
                    self._places[register] = free[width].pop()
                else:
                    self._places[register], self.size = self.size, self.size + width
            for register, width in registers.items():
                if last_uses.get(register) == index:
                    free[width].append(self._places[register])
        self.size += 1  # a 32-bit register may be read as a 64-bit address


def _last_uses_of_temporaries(kernel: Kernel, code: Sequence[tuple[Flow, Translation]]) -> dict[Register, int]:
    """A temporary occurs in one basic block only, which begins by setting it in all lanes."""
    block, starts = 0, set(kernel.labels.values())
    homes: dict[Register, int | None] = {}
    last_uses = {}
    for index, (instruction, (flow, translation)) in enumerate(zip(kernel.code, code, strict=True)):
        block += index in starts
        uses = [(operand, False) for operand in (instruction.guard, *translation.sources)]
        for register, is_set in uses + [(result, instruction.guard is None) for result in translation.results]:
            if isinstance(register, Register):
                if homes.setdefault(register, block if is_set else None) != block:
                    homes[register] = None
                last_uses[register] = index
        block += flow == Flow.BRANCH
    return {register: index for register, index in last_uses.items() if homes[register] is not None}
